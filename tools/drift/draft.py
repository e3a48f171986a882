"""A graph under construction, with the random choices that recipes make."""

import random
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.engine.tflite.dtypes import Array, DType, Shape
from litesplit.engine.tflite.graph import Graph, Quantization

T = TypeVar("T")
_QUANTIZED = ("int8", "uint8", "int16", "int4", "int2")
_LENGTHS = (1, 1, 2, 3, 4, 4, 5, 6, 8)


class Unfit(Exception):
    """The recipe cannot be applied to this tensor."""


def require(condition: object) -> None:
    if not condition:
        raise Unfit


def pack_custom_options(*values: int) -> bytes:
    """Custom options as raw 32-bit words, the form that MediaPipe's operators read."""
    return struct.pack(f"<{len(values)}i", *values)


class Draft(GraphBuilder):
    def __init__(self, seed: str, plain: bool) -> None:
        super().__init__()
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(self.random.getrandbits(64))
        self.plain = plain
        # The values of the graph's inputs, by tensor.
        self.values: dict[int, Array] = {}
        # The subgraphs that nodes call, from number 1 on.
        self.called: list[Graph] = []

    def pick(self, *choices: T) -> T:
        return self.random.choice(choices)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def oddly(self, probability: float) -> bool:
        """Whether to make a choice that converters seldom make. A plain draft never does."""
        return not self.plain and self.chance(probability)

    def between(self, low: int, high: int) -> int:
        return self.random.randint(low, high)

    def lengths(self, rank: int) -> Shape:
        shape = [self.pick(*_LENGTHS) for _ in range(rank)]
        if rank > 1 and self.chance(0.5):
            shape[0] = 1
        return tuple(shape)

    def broadcastable(self, shape: Shape) -> Shape:
        """A shape that broadcasts against this one, of the same rank, a lower or a higher one."""
        if self.chance(0.3):
            return shape
        mixed = tuple(1 if self.chance(0.4) else self.pick(1, 1, 3) if length == 1 else length for length in shape)
        return self.pick(mixed, mixed[self.between(0, len(shape)) :], (self.pick(1, 1, 2), *mixed), shape[-1:])

    def axis(self, rank: int) -> int:
        require(rank)
        return self.between(-rank, rank - 1)

    def activation(self) -> int:
        return self.pick(4, 5) if self.oddly(0.06) else self.pick(0, 0, 0, 1, 2, 3)

    def shape(self, tensor: int) -> Shape:
        return self.tensors[tensor].shape

    def dtype(self, tensor: int) -> str:
        return self.tensors[tensor].dtype.value

    def scale(self, dtype: str) -> Quantization | None:
        return affine(1 / 64, 128 * (dtype == "uint8")) if dtype in _QUANTIZED else None

    def draw(self, shape: Sequence[int], dtype: str) -> Array:
        kind = DType(dtype)
        if kind is DType.BOOL:
            return np.asarray(self.numbers.random(shape) < 0.5)
        if kind.numpy.kind in "iu":
            return np.asarray(self.numbers.integers(1, min(2 ** (kind.bits - 1), 8), shape), kind.numpy)
        return np.asarray(self.numbers.uniform(-2, 2, shape)).astype(kind.numpy)

    def holding(self, values: Any, dtype: str, constant: bool, **fields: Any) -> int:
        """A constant with these values, or an input that is fed them."""
        array = np.asarray(values, DType(dtype).numpy)
        if constant and dtype == "float32" and self.chance(0.15):
            return self.op("DEQUANTIZE", self.constant(array, "float16"), dtype="float32", version=3)
        if constant and dtype == "float32" and self.oddly(0.04):
            stored = self.constant(array * 32, "int8", quantization=affine(1 / 32))
            return self.op("DEQUANTIZE", stored, dtype="float32", version=2)
        if constant:
            return self.constant(array, dtype, **fields)
        tensor = self.input(array.shape, dtype, **fields)
        self.values[tensor] = array
        return tensor

    def operand(self, shape: Sequence[int], dtype: str = "float32", constant: float = 0.5, **fields: Any) -> int:
        """A tensor of random values, which is a constant with this probability."""
        fields.setdefault("quantization", self.scale(dtype))
        return self.holding(self.draw(shape, dtype), dtype, self.chance(constant), **fields)

    def like(self, tensor: int, shape: Sequence[int] | None = None, constant: float = 0.5) -> int:
        shape = self.shape(tensor) if shape is None else shape
        return self.operand(shape, self.dtype(tensor), constant, quantization=self.tensors[tensor].quantization)

    def integers(self, values: Any, runtime: float = 0.05) -> int:
        """Axes, sizes or indices: mostly an int32 constant."""
        constant = not (self.chance(runtime) if runtime > 0.1 else self.oddly(runtime))
        return self.holding(values, "int64" if self.oddly(0.07) else "int32", constant)

    def result(self, source: int, shape: Sequence[int]) -> int:
        return self.tensor(shape, self.dtype(source), quantization=self.tensors[source].quantization)

    def emit(self, op: str, inputs: Sequence[int], source: int, shape: Sequence[int], **options: Any) -> int:
        """Add a node whose one output has the type of `source`, and return that output."""
        output = self.result(source, shape)
        self.node(op, inputs, [output], **options)
        return output

    def requantize(self, tensor: int, quantization: Quantization) -> None:
        if self.tensors[tensor].quantization:
            self.tensors[tensor] = replace(self.tensors[tensor], quantization=quantization)
