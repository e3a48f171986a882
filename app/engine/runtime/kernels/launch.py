"""A kernel with its epilogue, as an operator of torch's, so that `vmap`, tracing and CUDA graphs all take it."""

import hashlib
import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from litesplit.engine.runtime.kernels.epilogue import EpilogueStep, Limits
from litesplit.engine.runtime.kernels.spec import KernelSpec, Tile
from litesplit.engine.tflite.dtypes import Shape

OPERATOR = "litesplit::launch"
# Kernels index in 32 bits, and their last tile reaches past the end.
MAX_ELEMENTS = 1 << 30
_ALIGNMENT = 16
torch.library.define(OPERATOR, "(Tensor[] tensors, str key, int rows, int[] shape, ScalarType dtype) -> Tensor")


@dataclass(frozen=True, slots=True)
class Epilogue:
    """All that follows a kernel's own result, as one constant."""

    steps: tuple[EpilogueStep, ...]
    # For the kernel's result, and then for each step's.
    limits: tuple[Limits, ...]
    # Whether the store clamps to the range of its type, which is cheaper than any other clamp.
    saturates: bool


@dataclass(frozen=True)
class Launch:
    """All that is compiled, apart from the tile. Its tensors are the kernel's own, and then the epilogue's operands."""

    kernel: KernelSpec
    steps: tuple[EpilogueStep, ...]
    own_tensors: int
    dtypes: tuple[torch.dtype, ...]
    # Which tensors differ from row to row.
    per_row: tuple[bool, ...]
    shape: Shape
    dtype: torch.dtype

    @cached_property
    def epilogue(self) -> Epilogue:
        *limits, (lowest, highest) = self.kernel.limits, *(step.function.limits for step in self.steps)
        saturates = lowest is not None and self.dtype in (torch.int8, torch.uint8)
        if saturates:
            lowest = None if lowest == torch.iinfo(self.dtype).min else lowest
            highest = None if highest == torch.iinfo(self.dtype).max else highest
        return Epilogue(self.steps, (*limits, (lowest, highest)), saturates)

    def compile(self, tile: Tile) -> Any:
        """Compile for the current GPU, without running."""
        from triton.runtime.jit import MockTensor

        tensors = [MockTensor(dtype) for dtype in (self.dtype, *self.dtypes)]
        return self._call(tile, 1, *tensors, warmup=True)

    def run(self, tile: Tile, rows: int, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Run on contiguous tensors. The result has a leading axis of `rows`."""
        output = tensors[0].new_empty((rows, *self.shape), dtype=self.dtype)
        # A pointer of another alignment would get a binary of its own, which nothing has checked.
        aligned = (tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor for tensor in tensors)
        with _interpreting() if output.is_cpu else nullcontext():
            self._call(tile, rows, output, *aligned, warmup=False)
        return output

    def _call(self, tile: Tile, rows: int, output: Any, *tensors: Any, warmup: bool) -> Any:
        module, name = self.kernel.function
        return getattr(importlib.import_module(f"{__package__}.source.{module}"), name).run(
            output,
            tensors[: self.own_tensors],
            tensors[self.own_tensors :],
            rows,
            self.kernel,
            self.epilogue,
            tile,
            grid=self.kernel.grid(tile, rows),
            warmup=warmup,
            num_warps=tile.warps,
            num_stages=tile.stages,
            # A fused multiply-add rounds differently from LiteRT, and can change a quantised result.
            enable_fp_fusion=False,
        )


@contextmanager
def _interpreting() -> Iterator[None]:
    """Silence Triton's interpreter on masked lanes, and skip its overflow checks, which take half its time."""
    from triton.runtime.interpreter import interpreter_builder as builder

    options, builder.options = builder.options, replace(builder.options, sanitize_overflow=False)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        builder.options = options


@dataclass(eq=False)
class TiledLaunch:
    """A function of one row's tensors. Under `vmap` the rows become an axis of the kernel."""

    launch: Launch
    tile: Tile
    key: str

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        launch = self.launch
        rows: torch.Tensor = torch.ops.litesplit.launch(
            [tensor.contiguous() for tensor in tensors], self.key, 1, launch.shape, launch.dtype
        )
        return rows[0]


# A torch operator takes no objects, so it gets a key. Keys are the same in every process, as compiled code holds them.
_TILED: WeakValueDictionary[str, TiledLaunch] = WeakValueDictionary()


def tiled(launch: Launch, tile: Tile) -> TiledLaunch:
    key = hashlib.sha256(repr((launch, tile)).encode()).hexdigest()[:32]
    return _TILED.setdefault(key, TiledLaunch(launch, tile, key))


@torch.library.impl(OPERATOR, ("cpu", "cuda"))
def _run(tensors: list[torch.Tensor], key: str, rows: int, *_: Any) -> torch.Tensor:
    return _TILED[key].launch.run(_TILED[key].tile, rows, tensors)


def _output(tensors: list[torch.Tensor], _: str, rows: int, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    return tensors[0].new_empty((rows, *shape), dtype=dtype)


def _mapped(info: Any, axes: Any, tensors: list[torch.Tensor], key: str, _: int, *output: Any) -> tuple[Any, int]:
    rows = info.batch_size
    stacked = [
        (x.expand(rows, *x.shape) if axis is None else x.movedim(axis, 0)).contiguous() if per_row else x
        for x, axis, per_row in zip(tensors, axes[0], _TILED[key].launch.per_row, strict=True)
    ]
    return torch.ops.litesplit.launch(stacked, key, rows, *output)[:, None], 0


torch.library.register_fake(OPERATOR, _output)
torch.library.register_vmap(OPERATOR, _mapped)
