"""A model's constants and all that is derived from them alone, shared by every plan and shape."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import torch

from litesplit.engine.runtime.ops.context import Value
from litesplit.engine.runtime.ops.torch_dtypes import to_torch
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.graph import Tensor


@dataclass(eq=False)
class Weights:
    device: torch.device
    # Off only to measure what fusion gains.
    fuses: bool = True
    cache: dict[Hashable, list[Value]] = field(default_factory=dict)

    def cached(self, key: Hashable, make: Callable[[], list[Value]]) -> list[Value]:
        if key not in self.cache:
            self.cache[key] = [value if value.is_static else replace(value, is_static=True) for value in make()]
        return self.cache[key]

    def constant(self, tensor: Tensor) -> Value:
        key = (id(tensor.data), tensor.dtype, tensor.shape, tensor.sparsity)
        return self.cached(key, lambda: [Value(to_torch(decode(tensor)))])[0]

    def keep_on_device(self, value: Value) -> torch.Tensor:
        """The value on the device, where it then stays."""
        value.on_device = self.copy_to_device(value)
        return value.on_device

    def copy_to_device(self, value: Value) -> torch.Tensor:
        """The value on the device, without caching the copy. A kernel may need these weights only in packed form."""
        return value.tensor.to(self.device) if value.on_device is None else value.on_device
