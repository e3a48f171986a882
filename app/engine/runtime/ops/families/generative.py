"""The custom operators of LiteRT's generative models. Their options are FlexBuffers."""

from typing import Any

import numpy as np
import torch

from litesplit.engine.runtime.ops.context import Op, Refused, Value, require
from litesplit.engine.runtime.ops.registry import Half, lowers
from litesplit.engine.tflite.custom_operators import ATTENTION, HADAMARD, flexbuffer_options
from litesplit.engine.tflite.dtypes import DType

# A larger rotation is applied as products with matrices of at most this size.
_LARGEST_MATRIX = 128


def _options(op: Op) -> dict[str, Any]:
    if (options := flexbuffer_options(op.node)) is None:
        raise Refused("its options are not a FlexBuffer map")
    return options


@lowers(ATTENTION, on={DType.FLOAT32}, half=Half.WIDENS)
def attention(op: Op) -> Value:
    """Attention over (batch, position, head, channel), where several query heads may share one of the keys'."""
    options = _options(op)
    scale, cap = options.get("scale"), options.get("logit_cap")
    require(all(isinstance(value, float | None) for value in (scale, cap)), f"its options are {options}")
    require(all(operand.dtype is DType.FLOAT32 for operand in op.inputs), "an operand is not float32")
    op.check(all(len(op[position].shape) == 4 for position in range(3)), "an operand is not of rank 4")
    heads, key_heads = op[0].shape[2], op[1].shape[2]
    op.check(key_heads and heads % key_heads == 0, f"{heads} query heads cannot share {key_heads} key heads")
    factor = op[0].shape[3] ** -0.5 if scale is None else scale

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        query, key, value = (x.transpose(1, 2).unflatten(1, (key_heads, -1)) for x in (query * factor, key, value))
        logits = (query @ key.mT).flatten(1, 2)
        logits = logits if cap is None else (logits / cap).tanh() * cap
        weights = (logits if mask is None else logits + mask).softmax(-1)
        return torch.matmul(weights.unflatten(1, (key_heads, -1)), value).flatten(1, 2).transpose(1, 2)

    return op.apply(attend, op[0], op[1], op[2], op.optional(3))


@lowers(HADAMARD, on={DType.FLOAT32}, half=Half.ALWAYS)
def hadamard_rotation(op: Op) -> Value:
    """The orthonormal Walsh-Hadamard transform of each run of `hadamard_size` channels."""
    size = _options(op).get("hadamard_size")
    require(isinstance(size, int) and size > 0 and size.bit_count() == 1, f"hadamard_size is {size!r}")
    assert isinstance(size, int)
    shape = op[0].shape
    require(len(shape) in (2, 3) and shape[-1] % size == 0, f"its input is {list(shape)}, for runs of {size}")
    result = op[0].value
    done = 1
    while done < size:
        order = min(size // done, _LARGEST_MATRIX)
        common_bits = np.arange(order, dtype=np.uint8)[:, None, None] & np.arange(order, dtype=np.uint8)[:, None]
        signs = 1 - 2.0 * (np.unpackbits(common_bits, axis=-1).sum(-1) % 2)
        matrix = op.apply(lambda m, dtype=result.tensor.dtype: m.to(dtype), op.constant(signs / np.sqrt(order)))
        runs = (op[0].value.tensor.numel() // (order * done), order, done)
        result = op.apply(lambda x, m, runs=runs: (x.reshape(runs).mT @ m).mT.reshape(shape), result, matrix)
        done *= order
    return result
