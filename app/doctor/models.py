"""Small models with random weights, which between them use every family of kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from litesplit.engine.graph import Model
from litesplit.engine.precision import Precision
from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.engine.tflite.reader import read_model
from litesplit.engine.tflite.schema import Activation
from litesplit.engine.tflite.writer import write_model

_CHANNELS = 24
_IMAGE = 1, 9, 7, _CHANNELS
_STRIDES: dict[str, Any] = {"stride_h": 1, "stride_w": 1}


class _Network(GraphBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.rng = np.random.default_rng(0)

    def codes(self, shape: tuple[int, ...] = _IMAGE, dtype: str = "int8") -> int:
        return self.input(shape, dtype, quantization=affine(0.05, 3))

    def quantized(self, op: str, *inputs: int, scale: float = 0.6, zero: int = 5, **options: Any) -> int:
        return self.op(op, *inputs, quantization=affine(scale, zero), **options)

    def integer_weights(self, *shape: int, dtype: str = "int8", axis: int = 0) -> tuple[int, int]:
        """Add random quantised weights and their bias."""
        is_unsigned, channels = dtype == "uint8", shape[axis]
        scales = self.rng.uniform(0.005, 0.02, 1 if is_unsigned else channels)
        codes = self.rng.integers(-127, 128, shape) + 128 * is_unsigned
        weights = self.constant(codes, dtype, quantization=affine(scales, 120 * is_unsigned, axis))
        return weights, self.constant(self.rng.integers(-999, 999, channels), "int32", quantization=affine(scales / 20))

    def floats(self, *shape: int) -> int:
        return self.constant(self.rng.uniform(-0.5, 0.5, shape))


def _convolutions(net: _Network) -> int:
    x = net.codes()
    y = net.quantized("CONV_2D", x, *net.integer_weights(_CHANNELS, 3, 3, _CHANNELS), **_STRIDES)
    return net.quantized("ADD", x, y, fused_activation_function=Activation.RELU)


def _unsigned_convolution(net: _Network) -> int:
    weights = net.integer_weights(40, 1, 1, _CHANNELS // 2, dtype="uint8")
    return net.quantized("CONV_2D", net.codes(dtype="uint8"), *weights, zero=128, stride_h=2, stride_w=1)


def _depthwise(net: _Network) -> int:
    weights = net.integer_weights(1, 3, 3, _CHANNELS, axis=3)
    return net.quantized("DEPTHWISE_CONV_2D", net.codes(), *weights, scale=0.2, depth_multiplier=1, **_STRIDES)


def _transposed(net: _Network) -> int:
    (weights, bias), size = net.integer_weights(10, 3, 3, _CHANNELS), net.constant([1, 18, 14, 10], "int32")
    return net.quantized("TRANSPOSE_CONV", size, weights, net.codes(), bias, dtype="int8", stride_h=2, stride_w=2)


def _classifier(net: _Network) -> int:
    logits = net.quantized("FULLY_CONNECTED", net.codes((5, 70)), *net.integer_weights(11, 70))
    return net.quantized("SOFTMAX", logits, scale=2**-8, zero=-128, beta=0.1)


def _matmul(net: _Network) -> int:
    return net.quantized("BATCH_MATMUL", net.codes((2, 9, 40)), net.codes((2, 40, 11)), scale=2)


def _elementwise(net: _Network) -> int:
    x = net.quantized("QUANTIZE", net.input(_IMAGE), dtype="int8", scale=0.005, zero=-100)
    product = net.quantized("MUL", net.quantized("SUB", net.codes(), x, scale=0.06), x, scale=0.05)
    return net.op("DEQUANTIZE", net.quantized("LOGISTIC", product, scale=2**-8, zero=-128), dtype="float32")


def _pools(net: _Network) -> int:
    window = {"filter_height": 3, "filter_width": 2, **_STRIDES}
    pooled = net.op("AVERAGE_POOL_2D", net.op("MAX_POOL_2D", net.codes(), **window), **window)
    return net.quantized("MEAN", pooled, net.constant([1, 2], "int32"), scale=0.04)


def _resizes(net: _Network) -> int:
    x, size = net.codes(), net.constant([13, 11], "int32")
    return net.op(
        "CONCATENATION", net.op("RESIZE_BILINEAR", x, size), net.op("RESIZE_NEAREST_NEIGHBOR", x, size), axis=3
    )


def _separable(net: _Network) -> int:
    x, bias = net.input(_IMAGE), net.floats(_CHANNELS)
    y = net.op("DEPTHWISE_CONV_2D", x, net.floats(1, 3, 3, _CHANNELS), bias, depth_multiplier=1, **_STRIDES)
    return net.op(
        "RELU", net.op("ADD", x, net.op("CONV_2D", y, net.floats(_CHANNELS, 1, 1, _CHANNELS), bias, **_STRIDES))
    )


def _weight_only(net: _Network) -> int:
    x = net.input((5, 64))
    for dtype, limit in ("int8", 128), ("int4", 8):
        scales = affine(net.rng.uniform(0.1, 0.2, 64) / limit)
        codes = net.constant(net.rng.integers(-limit, limit, (64, 64)), dtype, quantization=scales)
        x = net.op("FULLY_CONNECTED", x, net.op("DEQUANTIZE", codes, dtype="float32"), net.floats(64))
    return x


class Sample(NamedTuple):
    build: Callable[[_Network], int]
    precision: Precision = Precision.EXACT
    # The relative error that still agrees with LiteRT's reference kernels.
    tolerance: float = 0

    def model(self) -> Model:
        net = _Network()
        return read_model(write_model(Model((net.graph(self.build(net)),))))


INTEGER, FLOAT = Sample(_convolutions), Sample(_separable, tolerance=1e-5)
SAMPLES = {
    "int8 convolution with a residual": INTEGER,
    "uint8 grouped convolution": Sample(_unsigned_convolution),
    "int8 depthwise convolution": Sample(_depthwise),
    "int8 transposed convolution": Sample(_transposed),
    "int8 fully connected and softmax": Sample(_classifier),
    "int8 batch matmul": Sample(_matmul),
    "int8 elementwise": Sample(_elementwise),
    "int8 pooling and mean": Sample(_pools),
    "int8 resize and concatenation": Sample(_resizes),
    "float32 depthwise and pointwise": FLOAT,
    "TF32 depthwise and pointwise": Sample(_separable, Precision.FAST, 5e-3),
    "fp16 depthwise and pointwise": Sample(_separable, Precision.FP16, 5e-3),
    "int8 and int4 weights": Sample(_weight_only, tolerance=1e-5),
}
