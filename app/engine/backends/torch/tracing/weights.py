"""A model's constants and all that is derived from them alone, shared by every plan and shape."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import torch

from litesplit.engine.graph import Tensor
from litesplit.engine.ops.context import Value
from litesplit.engine.ops.torch_dtypes import to_torch
from litesplit.engine.tflite.constants import decode


@dataclass(eq=False)
class Weights:
    device: torch.device
    # Off only to measure what fusion gains.
    fuses: bool = True
    remembered: dict[Hashable, list[Value]] = field(default_factory=dict)

    def remember(self, key: Hashable, make: Callable[[], list[Value]]) -> list[Value]:
        if key not in self.remembered:
            self.remembered[key] = [value if value.permanent else replace(value, permanent=True) for value in make()]
        return self.remembered[key]

    def constant(self, tensor: Tensor) -> Value:
        key = (id(tensor.data), tensor.dtype, tensor.shape, tensor.sparsity)
        return self.remember(key, lambda: [Value(to_torch(decode(tensor)))])[0]

    def placed(self, value: Value) -> torch.Tensor:
        """On the device, where it then stays."""
        value.on_device = self.copied(value)
        return value.on_device

    def copied(self, value: Value) -> torch.Tensor:
        """On the device for as long as the caller holds it, such as float weights that a kernel takes packed."""
        return value.tensor.to(self.device) if value.on_device is None else value.on_device
