"""Inputs whose values are computed on the device that reads them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Self

import torch

from litesplit.engine.runtime.ops.torch_dtypes import to_torch
from litesplit.engine.tflite.dtypes import Array, Shape


class DeferredRows(ABC):
    """Stands for an input's array in a `Batch`. A slice of its rows stays deferred, and any other read computes it."""

    shape: Shape
    nbytes: int

    @abstractmethod
    def rows(self, start: int, stop: int) -> Self: ...

    @classmethod
    @abstractmethod
    def computed(cls, pieces: Sequence[Self], device: torch.device) -> torch.Tensor:
        """The rows of all pieces, which are for one input of one model."""

    def __getitem__(self, key: slice | tuple[int, Any]) -> "Self | Array":
        if isinstance(key, slice):
            return self.rows(*key.indices(self.shape[0])[:2])
        return self.rows(key[0], key[0] + 1).__array__()[0]  # type: ignore[no-any-return]

    def __array__(self, dtype: None = None, copy: bool | None = None) -> Array:
        return self.computed([self], torch.device("cpu")).numpy()


def on_device(pieces: Sequence[Array | DeferredRows], device: torch.device) -> list[torch.Tensor]:
    """The pieces' rows in order. Deferred ones that follow each other are computed as one."""
    tensors = []
    for kind, group in groupby(pieces, type):
        alike: list[Any] = list(group)
        if issubclass(kind, DeferredRows):
            tensors.append(kind.computed(alike, device))
        else:
            tensors += [to_torch(array).to(device) for array in alike]
    return tensors
