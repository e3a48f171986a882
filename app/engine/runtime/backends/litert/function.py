"""Running a piece of a model on LiteRT's own CPU kernels."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from litesplit.engine.litert.detection_slots import cleared, with_cleared_slots
from litesplit.engine.litert.interpreter import (
    LITERT_ERRORS,
    explain,
    invoke,
    is_from_xnnpack,
    open_interpreter,
    prepared_shape,
    resize,
)
from litesplit.engine.litert.kernel_sets import has_reference_kernels, lacks_depthwise_bias, operators_of
from litesplit.engine.tflite.custom_operators import DETECTION, HADAMARD, NEED_XNNPACK
from litesplit.engine.tflite.dtypes import Array, Shape
from litesplit.engine.tflite.extract import extract
from litesplit.engine.tflite.graph import Graph, TfliteModel
from litesplit.engine.tflite.writer import write_model
from litesplit.errors import ExecutionFault


class _Kernels(Enum):
    REFERENCE = auto()
    OPTIMIZED = auto()
    XNNPACK = auto()


class LiteRtFunction:
    """A graph as a function of arrays. Variables are arguments and results like any other tensor.

    The kernels that run depend on the arguments' shapes alone, and never on an earlier call.
    """

    def __init__(self, model: TfliteModel, piece: Graph, reference: bool = False, threads: int = 1) -> None:
        if DETECTION in operators_of(model, piece):
            model, piece = with_cleared_slots(model), cleared(piece)
        self.piece = piece
        self.reference = reference
        self.threads = threads
        main = model.graphs[0]
        is_main = (piece.tensors, piece.nodes) == (main.tensors, main.nodes)
        is_whole = is_main and model.is_only_entry(0)
        # The memory of any tensor that the file does not name as an output is used again as the model runs.
        if model.source and is_whole and all(t in main.outputs or main.tensors[t].is_variable for t in piece.outputs):
            self.content, self.inputs, self.outputs = model.source, piece.inputs, piece.outputs
            nodes = piece.nodes
        else:
            small, _ = extract(model, replace(piece, outputs=tuple(dict.fromkeys(piece.outputs))))
            new_index = dict(zip(dict.fromkeys(piece.outputs), small.graphs[0].outputs, strict=True))
            self.content, self.inputs = write_model(small), small.graphs[0].inputs
            self.outputs = tuple(new_index[tensor] for tensor in piece.outputs)
            nodes = small.graphs[0].nodes
        self.rotations = [node for node in nodes if node.op == HADAMARD and len(node.inputs) == len(node.outputs) == 1]
        self.lacks_bias = lacks_depthwise_bias(model, piece)
        self.has_reference = has_reference_kernels(model, piece)
        self.needs_xnnpack = not NEED_XNNPACK.isdisjoint(operators_of(model, piece))
        self.interpreter: Any = None
        self.shapes: list[Shape] | None = None
        self.kernels = _Kernels.XNNPACK
        # Why XNNPACK was given up for the present shapes.
        self.xnnpack_refusal: str | None = None

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        if (shapes := [array.shape for array in arrays]) != self.shapes:
            self.xnnpack_refusal = None
            self._use(self._kernels_for(arrays))
        try:
            try:
                return self._invoke(arrays, shapes)
            except LITERT_ERRORS as error:
                if self.needs_xnnpack or not is_from_xnnpack(error):
                    raise
                self.xnnpack_refusal = explain(error, ()).removeprefix("the model: ")
            # LiteRT's own kernels run more than XNNPACK does, and their errors name the node.
            self._use(_Kernels.OPTIMIZED)
            return self._invoke(arrays, shapes)
        except LITERT_ERRORS as error:
            # A failed kernel can leave the interpreter half prepared.
            self.interpreter = self.shapes = None
            raise ExecutionFault(f"The inputs do not fit {explain(error, self.piece.nodes)}.") from error

    def restarted(self) -> "LiteRtFunction":
        """The same function in an interpreter of its own, which has not run yet."""
        fresh = copy(self)
        fresh.interpreter = fresh.shapes = None
        return fresh

    def _kernels_for(self, arrays: Sequence[Array]) -> _Kernels:
        if self.reference or (self.lacks_bias and self.has_reference):
            return _Kernels.REFERENCE
        if self.needs_xnnpack or all(array.size for array in arrays):
            return _Kernels.XNNPACK
        # On an empty tensor XNNPACK leaves an operator's output as it was, and the optimised softmax crashes.
        return _Kernels.REFERENCE if self.has_reference else _Kernels.OPTIMIZED

    def _use(self, kernels: _Kernels) -> None:
        if kernels is not self.kernels:
            self.kernels, self.interpreter, self.shapes = kernels, None, None

    def _invoke(self, arrays: Sequence[Array], shapes: list[Shape]) -> list[Array]:
        if self.interpreter is None:
            reference, xnnpack = self.kernels is _Kernels.REFERENCE, self.kernels is _Kernels.XNNPACK
            self.interpreter = open_interpreter(self.content, reference, self.threads, xnnpack)
        if shapes != self.shapes:
            resize(self.interpreter, self.inputs, arrays)
            self._check_rotations()
            self.shapes = shapes
        return invoke(self.interpreter, self.inputs, arrays, self.outputs)

    def _check_rotations(self) -> None:
        """LiteRT's Hadamard kernel never resizes its output, and would write past it."""
        for node in self.rotations:
            given, stored = (prepared_shape(self.interpreter, 0, t) for t in (*node.inputs, *node.outputs))
            if given != stored:
                raise ValueError(f"LiteRT runs {node} only at its stored shape {list(stored)}, not {list(given)}")
