"""What a graph's operators show of its inputs and outputs. Where they make no sense, they show nothing."""

from collections.abc import Collection, Iterator, Sequence
from enum import Enum, auto
from math import prod
from typing import NamedTuple

import numpy as np

from litesplit.engine.tensors.quantization import dequantized, is_quantized
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.custom_operators import DETECTION
from litesplit.engine.tflite.dtypes import Array, Shape
from litesplit.engine.tflite.graph import ABSENT, Graph, Node
from litesplit.engine.tflite.schema import RESHAPING

# These hand on their first input's values: in place, in order, or in any order.
_CONVERTING = frozenset({"QUANTIZE", "DEQUANTIZE", "CAST"})
_RESHAPING = _CONVERTING | {*RESHAPING}
_PASSING = _RESHAPING | {"TRANSPOSE"}
# These pick among their first input's values, or average them.
_SELECTING = frozenset(
    {"GATHER", "GATHER_ND", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "MAX_POOL_2D", "AVERAGE_POOL_2D", "UNPACK"}
    | {"RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "DEPTH_TO_SPACE", "TOPK_V2"}
)
_CONVOLUTIONS = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "Convolution2DTransposeBias"})
_LAYERS = _CONVOLUTIONS | {"FULLY_CONNECTED", "SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM"}
# A vector shorter than this is more likely features than sound.
MIN_WAVEFORM_FRAMES = 2000
# No head of a model takes more steps, or more bytes to follow.
_MAX_STEPS, _MAX_MASK_BYTES = 64, 64 << 20
_NO, _YES = np.array(False), np.array(True)


class _Quantity(Enum):
    """What a value may be known to be."""

    PROBABILITY = auto()
    ANGLE = auto()


class Grid(NamedTuple):
    """A feature map that gives so many boxes for each of its cells."""

    height: int
    width: int
    boxes: int


class Structure:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._producers = {tensor: node for node in graph.nodes for tensor in node.outputs}
        self._readers = graph.readers()
        self._masks: dict[tuple[_Quantity, int], Array] = {}
        self._mask_bytes = 0
        self._has_cosine = any(node.op == "COS" for node in graph.nodes)

    def _shape(self, tensor: int) -> Shape:
        return self._graph.tensors[tensor].shape

    def _back(self, tensor: int, through: Collection[str]) -> Iterator[int]:
        """The tensor, and each earlier one that it comes from by these operators alone."""
        for _ in range(_MAX_STEPS):
            yield tensor
            node = self._producers.get(tensor)
            if not node or node.op not in through or node.inputs[:1] in ((), (ABSENT,)):
                return
            tensor = node.inputs[0]

    def _forward(self, tensor: int, through: Collection[str]) -> Iterator[tuple[int, Node]]:
        """Each node that reads the tensor, or what these operators make of it, after the tensor that it reads."""
        reached = [tensor]
        for each in reached:
            for node in (self._graph.nodes[position] for position in self._readers.get(each, ())):
                if node.op not in through:
                    yield each, node
                elif node.outputs and node.outputs[0] not in reached and len(reached) < _MAX_STEPS:
                    reached.append(node.outputs[0])

    def source(self, output: int) -> tuple[Node | None, int]:
        """The node that computes the output's values, and which of its results they are."""
        *_, tensor = self._back(output, _PASSING)
        node = self._producers.get(tensor)
        return node, node.outputs.index(tensor) if node else 0

    def ends_in_convolution(self, output: int) -> bool:
        """Whether the output is a convolution's, with no activation that would bound its values."""
        *_, tensor = self._back(output, _PASSING | {"RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"})
        node = self._producers.get(tensor)
        if node and node.op == "ADD" and len(node.present_inputs) == 2 and self._stored(node.inputs[1]) is not None:
            node = self._producers.get(node.inputs[0])
        return bool(node and node.op in _CONVOLUTIONS and not node.options.get("fused_activation_function"))

    def unflattened(self, output: int) -> Shape:
        """The shape of the map whose values the output has in their order, or nothing if it comes from none."""
        for tensor in self._back(output, _RESHAPING | {"LOGISTIC", "TANH", "SOFTMAX"}):
            shape = self._shape(tensor)
            if len(shape) == 4 and sum(side > 1 for side in shape[1:]) >= 2 and shape[2] > 1:
                return shape if prod(shape) == prod(self._shape(output)) else ()
            node = self._producers.get(tensor)
            # One choice among all of a map's cells is a class.
            if node and node.op == "SOFTMAX" and prod(shape[:-1]) == 1:
                break
        return ()

    def grids(self, output: int) -> list[Grid]:
        """The maps whose cells are the rows of a detector's output, in order."""
        *_, tensor = self._back(output, _CONVERTING)
        node = self._producers.get(tensor)
        grids = []
        for piece in node.present_inputs if node and node.op == "CONCATENATION" else [output]:
            shape = self._shape(piece)
            found = self.unflattened(piece)
            if len(shape) != 3 or not found or not prod(found) or shape[1] % (found[1] * found[2]):
                return []
            grids.append(Grid(found[1], found[2], shape[1] // (found[1] * found[2])))
        return grids

    def table_rows(self, given: int) -> int:
        """How many rows the largest table has in which the input's values are looked up. It is 0 if there is none."""
        tables = [
            node.inputs[node.op == "EMBEDDING_LOOKUP"]
            for tensor, node in self._forward(given, _PASSING | {"LESS", "ADD", "SELECT", "SELECT_V2"})
            if node.op in ("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP")
            and len(node.present_inputs) == 2
            and node.inputs[node.op != "EMBEDDING_LOOKUP"] == tensor
        ]
        weights = (table for table in tables if self._stored(table) is not None and len(self._shape(table)) == 2)
        return max((self._shape(table)[0] for table in weights), default=0)

    def takes_features(self, given: int) -> bool:
        """Whether the input, a vector, is of features such as a spectrogram's, and so no waveform.

        A convolution or an LSTM then reads it as a grid, or a dense layer reads a short one. A model of waveforms
        slides its weights along them, or cuts them into frames for a transform.
        """
        tensor = self._graph.tensors[given]
        affine = tensor.quantization if is_quantized(tensor) else None
        # It could hold no negative sample.
        if affine and affine.zero_point[:1].tolist() == [np.iinfo(tensor.dtype.numpy).min]:
            return True
        channels = tensor.shape[-1:]
        for read, node in self._forward(given, _PASSING):
            sides = tuple(side for side in self._shape(read) if side > 1)
            is_grid = node.op != "FULLY_CONNECTED" and len(sides) > 1 and sides[1:] != channels
            is_short = node.op not in _CONVOLUTIONS and sides and tensor.size < MIN_WAVEFORM_FRAMES
            if node.op in _LAYERS and (is_grid or is_short):
                return True
        return False

    def probabilities(self, output: int) -> Array:
        """Whether each value is known to be a probability: one answer for all, or an array of the output's shape."""
        return self._mask(_Quantity.PROBABILITY, output, _MAX_STEPS)

    def angles(self, output: int) -> Array:
        """As `probabilities`, for the values of which the graph takes both the sine and the cosine."""
        return self._mask(_Quantity.ANGLE, output, _MAX_STEPS) if self._has_cosine else _NO

    def _mask(self, quantity: _Quantity, tensor: int, steps: int) -> Array:
        key = quantity, tensor
        if key not in self._masks:
            self._masks[key] = _NO
            if steps and (node := self._producers.get(tensor)) and node.present_inputs:
                try:
                    mask = self._computed_mask(quantity, node, tensor, steps - 1)
                except (ValueError, LookupError, TypeError, OverflowError):
                    return _NO
                self._masks[key] = _YES if mask.all() else mask if mask.any() else _NO
        return self._masks[key]

    def _gives(self, quantity: _Quantity, node: Node, result: int) -> bool:
        """Whether all of the node's result is of that quantity, whatever its inputs are."""
        if quantity is _Quantity.ANGLE:
            return {"SIN", "COS"} <= {reader.op for _, reader in self._forward(result, _PASSING)}
        return node.op in ("SOFTMAX", "LOGISTIC") or self._is_spelt_softmax(node)

    def _computed_mask(self, quantity: _Quantity, node: Node, result: int, steps: int) -> Array:
        def mask(position: int) -> Array:
            return self._mask(quantity, node.inputs[position], steps)

        shape = self._shape(result)
        if self._gives(quantity, node, result):
            return _YES
        if node.op == DETECTION:
            return np.array(node.outputs.index(result) == 2 and mask(1).all())
        if node.op in _SELECTING:
            return np.array(mask(0).all() and (node.op != "TOPK_V2" or result == node.outputs[0]))
        if node.op in ("CONCATENATION", "PACK"):
            masks = [mask(position) for position in range(len(node.inputs))]
            if node.op == "PACK" or all(map(np.all, masks)) or not any(map(np.any, masks)):
                return np.array(all(map(np.all, masks)))
            self._reserve(shape)
            pieces = [np.broadcast_to(each, self._shape(x)) for each, x in zip(masks, node.inputs, strict=True)]
            self._reserve((sum(piece.size for piece in pieces),))
            return np.concatenate(pieces, node.options["axis"]).reshape(shape)
        if node.op in ("MUL", "DIV"):
            left = mask(0)
            factor = self._constant(node.inputs[1])
            if factor is None and node.op == "MUL" and (factor := self._constant(node.inputs[0])) is not None:
                left = mask(1)
            right = np.abs(factor - 1) < 0.01 if factor is not None else mask(1) if node.op == "MUL" else _NO
            if not left.any() or not right.any() or not (left.ndim or right.ndim):
                return np.array(left.all() and right.all())
            self._reserve(shape)
            return np.asarray(np.broadcast_to(left, shape) & np.broadcast_to(right, shape))
        if node.op in ("SPLIT", "SPLIT_V", "SLICE", "STRIDED_SLICE") or node.op in _PASSING:
            whole = mask(node.op == "SPLIT")
            return self._rearranged(node, result, whole).reshape(shape) if whole.ndim else whole
        return _NO

    def _rearranged(self, node: Node, result: int, whole: Array) -> Array:
        """What the node makes of an array in its input's place."""
        self._reserve(whole.shape)
        shape = self._shape(result)
        if node.op in _RESHAPING:
            return whole
        if node.op == "TRANSPOSE":
            return whole.transpose(self._integers(node.inputs[1]))
        if node.op in ("SPLIT", "SPLIT_V"):
            (axis,) = self._integers(node.inputs[2 * (node.op == "SPLIT_V")])
            first = sum(self._shape(each)[axis] for each in node.outputs[: node.outputs.index(result)])
            return whole.take(range(first, min(first + shape[axis], whole.shape[axis])), axis)
        starts = self._integers(node.inputs[1])
        strides = self._integers(node.inputs[3]) if node.op == "STRIDED_SLICE" else [1] * len(starts)
        from_start = node.options.get("begin_mask", 0)
        # The result's shape gives the ends. It has another rank, and so fails here, where a mask adds or drops axes.
        for axis, (start, stride, size) in enumerate(zip(starts, strides, shape, strict=True)):
            along = (slice(None),) * axis
            whole = whole[*along, None if from_start >> axis & 1 else start :: stride][*along, :size]
        return whole

    def _reserve(self, shape: Shape) -> None:
        self._mask_bytes += prod(shape)
        if self._mask_bytes > _MAX_MASK_BYTES:
            raise OverflowError

    def _is_spelt_softmax(self, node: Node) -> bool:
        """Whether it divides exponentials by their sum, or undoes the logarithm of a softmax."""
        first = self._producers.get(node.inputs[0])
        if node.op == "EXP":
            return bool(first and first.op == "LOG_SOFTMAX")
        total = self.source(node.inputs[1])[0] if node.op == "DIV" else None
        return bool(first and first.op == "EXP" and total and total.op == "SUM" and total.inputs[0] == node.inputs[0])

    def _stored(self, tensor: int) -> int | None:
        """The constant that holds the tensor's values, perhaps in another type."""
        *_, stored = self._back(tensor, _CONVERTING)
        return stored if self._graph.tensors[stored].is_constant else None

    def _constant(self, tensor: int) -> Array | None:
        if (stored := self._stored(tensor)) is None:
            return None
        constant = self._graph.tensors[stored]
        self._reserve(constant.shape)
        is_plain = constant.dtype.numpy.kind in "iuf" and constant.sparsity is None
        return dequantized(decode(constant), constant) if is_plain else None

    def _integers(self, tensor: int) -> Sequence[int]:
        values = self._constant(tensor)
        if values is None:
            raise ValueError("It is computed at run time.")
        return list(map(int, values.ravel()[:8]))
