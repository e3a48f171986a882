"""`functional.linear` as one product with its bias, also under `vmap`, and on oneDNN where that is faster.

torch's own batching rule multiplies and then adds. On a CPU it goes to MKL, which on AMD's processors takes twice as
long as oneDNN.
"""

from typing import Any

import torch
from torch._C._functorch import is_batchedtensor
from torch.nn import functional

_HAS_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
# Below these, calling an operator of our own and repacking the weights cost more than they save.
_MIN_ROWS, _MIN_PRODUCTS = 32, 1 << 22
# An operator of our own so that it can have a batching rule. `custom_op` would import all of the compiler.
_NAME = "litesplit::linear"
torch.library.define(_NAME, "(Tensor x, Tensor weights, Tensor? bias) -> Tensor")


def linear(x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    is_plain = weights.dim() == 2 and x.shape[-1:] == weights.shape[1:]
    if is_plain and (bias is None or bias.shape == weights.shape[:1]):
        is_mapped = [tensor is not None and is_batchedtensor(tensor) for tensor in (x, weights, bias)]
        if is_mapped == [True, False, False] or (not any(is_mapped) and _suits_onednn(x, weights)):
            result: torch.Tensor = torch.ops.litesplit.linear(x, weights, bias)
            return result
    return functional.linear(x, weights, bias)


def _suits_onednn(x: torch.Tensor, weights: torch.Tensor) -> bool:
    if x.requires_grad or weights.requires_grad:
        return False
    is_large = x.numel() >= _MIN_ROWS * x.shape[-1] and x.numel() * len(weights) >= _MIN_PRODUCTS
    return is_large and _HAS_ONEDNN and x.is_cpu and x.dtype is torch.float32


@torch.library.impl(_NAME, "cpu")
def _on_onednn(x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    bias = bias if bias is None else bias.contiguous()
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(
        x.contiguous(), weights.contiguous(), bias, "none", [], ""
    )
    return result


def _fake(x: torch.Tensor, weights: torch.Tensor, _: torch.Tensor | None) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], len(weights))


def _batching_rule(_: Any, axes: tuple[int, ...], x: torch.Tensor, *layer: Any) -> tuple[torch.Tensor, int]:
    """Multiply all rows as one matrix. torch's own rule does not if the tensor is not contiguous."""
    rows = x.movedim(axes[0], 0)
    product = linear(rows.flatten(0, -2), *layer)
    return torch.unflatten(product, 0, rows.shape[:-1]), 0


torch.library.register_fake(_NAME, _fake)
torch.library.register_vmap(_NAME, _batching_rule)
