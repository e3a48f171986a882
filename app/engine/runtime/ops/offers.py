"""Helpers for lowerings that offer one of our own kernels in place of their torch steps."""

import torch

from litesplit.engine.runtime.kernels.epilogue import Real
from litesplit.engine.runtime.kernels.spec import Sliding
from litesplit.engine.runtime.ops.common import ACTIVATION_RANGES, Window
from litesplit.engine.runtime.ops.context import KernelOption, Op, Operand, Value, value_of
from litesplit.engine.runtime.ops.torch_dtypes import BYTES, bounds
from litesplit.engine.tflite.dtypes import Shape
from litesplit.engine.tflite.graph import Tensor

KERNEL_FLOATS = frozenset({torch.float32, torch.float16})
# LiteRT shifts an int32 to the left. On a GPU, a longer shift than this is undefined.
MAX_LEFT_SHIFT = 30


def are_bytes(*tensors: Tensor) -> bool:
    """Whether all the tensors are 8-bit, with zero points within their type's range."""
    return all(tensor.dtype in BYTES and _has_zero_point_in_range(tensor) for tensor in tensors)


def _has_zero_point_in_range(tensor: Tensor) -> bool:
    lowest, highest = bounds(tensor.dtype)
    return not tensor.quantization or all(lowest <= zero <= highest for zero in tensor.quantization.zero_point)


def activated(op: Op, name: str = "") -> Real:
    """The float operator of that name, followed by the node's fused activation."""
    lowest, highest = ACTIVATION_RANGES.get(op.options.get("fused_activation_function", 0), (None, None))
    return Real(name, lowest, highest)


def offer_real(op: Op, result: Value, function: Real, *operands: Operand | Value) -> Value:
    """Offer a float elementwise function for `result`, if our kernels take its types, and return `result`."""

    def describe() -> KernelOption | None:
        dtypes = {value_of(operand).tensor.dtype for operand in (result, *operands)}
        return KernelOption(function, operands) if dtypes <= KERNEL_FLOATS else None

    return op.offer(result, describe)


def sliding(window: Window, shape: Shape) -> Sliding:
    """The window over an input of this shape, as a kernel's spec holds it."""
    numbers = *window.positions, *window.extent, *window.strides, *window.dilations, *window.before
    return Sliding(*shape[1:], *numbers)
