"""`functional.linear`, which on a CPU would go to MKL. On AMD's processors that takes twice as long as oneDNN."""

from typing import Any

import torch
from torch.nn import functional

_HAS_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
# Below these, calling an operator of our own and repacking the weights cost more than they save.
_FEWEST_ROWS, _FEWEST_PRODUCTS = 32, 1 << 22
# An operator of our own for the sake of its batching rule. `custom_op` would import all of the compiler.
_NAME = "litesplit::linear"
torch.library.define(_NAME, "(Tensor x, Tensor weights, Tensor? bias) -> Tensor")


def linear(x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    is_plain = _HAS_ONEDNN and x.is_cpu and x.dtype is torch.float32 and weights.dim() == 2
    is_large = is_plain and x.numel() >= _FEWEST_ROWS * x.shape[-1] and x.numel() * len(weights) >= _FEWEST_PRODUCTS
    if not is_large or x.shape[-1] != weights.shape[1] or (bias is not None and bias.shape != weights.shape[:1]):
        return functional.linear(x, weights, bias)
    result: torch.Tensor = torch.ops.litesplit.linear(x, weights, bias)
    return result


@torch.library.impl(_NAME, "cpu")
def _on_onednn(x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    bias = bias if bias is None else bias.contiguous()
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(
        x.contiguous(), weights.contiguous(), bias, "none", [], ""
    )
    return result


def _shape(x: torch.Tensor, weights: torch.Tensor, _: torch.Tensor | None) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], len(weights))


def _rows(info: Any, axes: tuple[int | None, ...], *args: Any) -> tuple[torch.Tensor, int]:
    if axes[0] is not None and axes[1:] == (None, None):
        return torch.ops.litesplit.linear(args[0].movedim(axes[0], 0), *args[1:]), 0
    rows = (
        [x if axis is None else x.select(axis, row) for x, axis in zip(args, axes, strict=True)]
        for row in range(info.batch_size)
    )
    return torch.stack([torch.ops.litesplit.linear(*row) for row in rows]), 0


torch.library.register_fake(_NAME, _shape)
torch.library.register_vmap(_NAME, _rows)
