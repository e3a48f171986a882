"""Small models with random weights, which between them use every family of kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from flatbuffers import flexbuffers

from litesplit.engine.options import Precision
from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.engine.tflite.custom_operators import DETECTION
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.reader import read_model
from litesplit.engine.tflite.schema import Activation
from litesplit.engine.tflite.writer import write_model

_CHANNELS = 24
_IMAGE = 1, 9, 7, _CHANNELS
# The schema's code for that type.
_INT32 = 2
_STRIDES: dict[str, Any] = {"stride_h": 1, "stride_w": 1}


class _Codes(NamedTuple):
    """A kind of quantised activations."""

    dtype: str
    zero: int
    channels: int


# The zero points that converters give, first those after a ReLU. Triton loads whole vectors, and so compiles other
# code, where the channels are a multiple of 16.
_CODES = (
    _Codes("int8", -128, 32),
    _Codes("uint8", 0, 19),
    _Codes("uint8", 128, 16),
    _Codes("int8", -5, 24),
    _Codes("int8", 3, 7),
)


class _Network(GraphBuilder):
    """A graph builder with random weights. Every window is padded, as SAME is the default."""

    def __init__(self) -> None:
        super().__init__()
        self.rng = np.random.default_rng(0)
        # What the next layers are built with.
        self.kind = _CODES[0]

    @property
    def image(self) -> tuple[int, ...]:
        return *_IMAGE[:-1], self.kind.channels

    @property
    def lowest(self) -> int:
        return int(np.iinfo(self.kind.dtype).min)

    def codes(self, *shape: int) -> int:
        return self.input(shape or self.image, self.kind.dtype, quantization=affine(0.05, self.kind.zero))

    def quantized(self, op: str, *inputs: int, scale: float = 0.6, zero: int | None = None, **options: Any) -> int:
        return self.op(op, *inputs, quantization=affine(scale, self.kind.zero if zero is None else zero), **options)

    def integer_weights(self, *shape: int, axis: int = 0) -> tuple[int, int]:
        """Add random quantised weights and their bias."""
        is_unsigned = self.kind.dtype == "uint8"
        channels = shape[axis]
        scales = self.rng.uniform(0.005, 0.02, 1 if is_unsigned else channels)
        codes = self.rng.integers(-127, 128, shape) + 128 * is_unsigned
        weights = self.constant(codes, self.kind.dtype, quantization=affine(scales, 120 * is_unsigned, axis))
        return weights, self.constant(self.rng.integers(-999, 999, channels), "int32", quantization=affine(scales / 20))

    def floats(self, *shape: int) -> int:
        return self.constant(self.rng.uniform(-0.5, 0.5, shape))


def _convolutions(net: _Network) -> int:
    x = net.codes()
    channels = net.kind.channels
    y = net.quantized("CONV_2D", x, *net.integer_weights(channels, 3, 3, channels), **_STRIDES)
    return net.quantized("ADD", x, y, fused_activation_function=Activation.RELU)


def _grouped(net: _Network) -> int:
    x = net.codes(*_IMAGE[:-1], 2 * net.kind.channels)
    return net.quantized("CONV_2D", x, *net.integer_weights(40, 1, 1, net.kind.channels), stride_h=2, stride_w=1)


def _depthwise(net: _Network) -> int:
    weights = net.integer_weights(1, 3, 3, net.kind.channels, axis=3)
    return net.quantized("DEPTHWISE_CONV_2D", net.codes(), *weights, scale=0.2, depth_multiplier=1, **_STRIDES)


def _transposed(net: _Network) -> int:
    weights, bias = net.integer_weights(10, 3, 3, net.kind.channels)
    size = net.constant([1, 18, 14, 10], "int32")
    x = net.codes()
    return net.quantized("TRANSPOSE_CONV", size, weights, x, bias, dtype=net.kind.dtype, stride_h=2, stride_w=2)


def _classifier(net: _Network) -> int:
    depth = 3 * net.kind.channels
    logits = net.quantized("FULLY_CONNECTED", net.codes(5, depth), *net.integer_weights(11, depth))
    return net.quantized("SOFTMAX", logits, scale=2**-8, zero=net.lowest, beta=0.1)


def _matmul(net: _Network) -> int:
    depth = net.kind.channels
    return net.quantized("BATCH_MATMUL", net.codes(2, 9, depth), net.codes(2, depth, 11), scale=2)


def _elementwise(net: _Network) -> int:
    x = net.quantized("QUANTIZE", net.input(net.image), dtype=net.kind.dtype, scale=0.005)
    product = net.quantized("MUL", net.quantized("SUB", net.codes(), x, scale=0.06), x, scale=0.05)
    return net.op("DEQUANTIZE", net.quantized("LOGISTIC", product, scale=2**-8, zero=net.lowest), dtype="float32")


def _pools(net: _Network) -> int:
    window = {"filter_height": 3, "filter_width": 2, **_STRIDES}
    pooled = net.op("AVERAGE_POOL_2D", net.op("MAX_POOL_2D", net.codes(), **window), **window)
    return net.quantized("MEAN", pooled, net.constant([1, 2], "int32"), scale=0.04)


def _resizes(net: _Network) -> int:
    x = net.codes()
    size = net.constant([13, 11], "int32")
    return net.op(
        "CONCATENATION", net.op("RESIZE_BILINEAR", x, size), net.op("RESIZE_NEAREST_NEIGHBOR", x, size), axis=3
    )


def _lookup(net: _Network) -> int:
    places = net.op("ARG_MAX", net.codes(6, 2, 5), net.constant(2, "int32"), dtype="int32", output_type=_INT32)
    return net.op("GATHER_ND", net.codes(5, 7, net.kind.channels), places)


def _detector(net: _Network) -> int:
    anchors = net.constant(net.rng.uniform(0.1, 0.6, (40, 4)))
    outputs = [net.tensor() for _ in range(4)]
    counts = {"max_detections": 5, "max_classes_per_detection": 1, "num_classes": 2}
    reals = {"nms_score_threshold": 0.25, "nms_iou_threshold": 0.25} | {f"{axis}_scale": 8.0 for axis in "yxhw"}
    inputs = net.input((1, 40, 4)), net.input((1, 40, 3)), anchors
    net.node(DETECTION, inputs, outputs, custom_options=bytes(flexbuffers.Dumps(counts | reals)))
    return outputs[0]


def _separable(net: _Network) -> int:
    x = net.input(_IMAGE)
    bias = net.floats(_CHANNELS)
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


class TrialModel(NamedTuple):
    build: Callable[[_Network], int]
    precision: Precision = Precision.EXACT
    # The relative error that still agrees with LiteRT's reference kernels.
    tolerance: float = 0
    # The model has a branch for each. A float model needs only one.
    kinds: tuple[_Codes, ...] = _CODES[:1]

    def model(self) -> TfliteModel:
        net = _Network()
        outputs = []
        for net.kind in self.kinds:
            outputs.append(self.build(net))
        return read_model(write_model(TfliteModel((net.graph(*outputs),))))


_SIGNED = tuple(kind for kind in _CODES if kind.dtype == "int8")
INTEGER = TrialModel(_convolutions)
FLOAT = TrialModel(_separable, tolerance=1e-5)
SAMPLES = {
    "8-bit convolution with a residual": TrialModel(_convolutions, kinds=_CODES),
    "8-bit grouped convolution": TrialModel(_grouped, kinds=_CODES),
    "8-bit depthwise convolution": TrialModel(_depthwise, kinds=_CODES),
    "8-bit transposed convolution": TrialModel(_transposed, kinds=_CODES),
    "8-bit fully connected and softmax": TrialModel(_classifier, kinds=_CODES),
    "int8 batch matmul": TrialModel(_matmul, kinds=_SIGNED),
    "8-bit elementwise": TrialModel(_elementwise, kinds=_CODES),
    "8-bit pooling and mean": TrialModel(_pools, kinds=_CODES),
    "8-bit resize and concatenation": TrialModel(_resizes, kinds=_CODES),
    "8-bit argmax and gather": TrialModel(_lookup, kinds=_CODES),
    "suppression of boxes": TrialModel(_detector, tolerance=1e-5),
    "float32 depthwise and pointwise": FLOAT,
    "TF32 depthwise and pointwise": TrialModel(_separable, Precision.FAST, 5e-3),
    "fp16 depthwise and pointwise": TrialModel(_separable, Precision.FP16, 5e-3),
    "int8 and int4 weights": TrialModel(_weight_only, tolerance=1e-5),
}
