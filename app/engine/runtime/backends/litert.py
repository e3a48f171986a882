"""Partitions on LiteRT's own CPU kernels, one row after another."""

import time
from collections.abc import Hashable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np

from litesplit.engine.litert.interpreter import (
    LITERT_ERRORS,
    call_signature,
    explain,
    invoke,
    is_from_xnnpack,
    open_interpreter,
    prepared_shape,
    resize,
)
from litesplit.engine.litert.kernel_sets import (
    has_reference_kernels,
    lacks_depthwise_bias,
    needs_reference,
    needs_xnnpack,
    operators_of,
)
from litesplit.engine.litert.workarounds import cleared, with_cleared_slots, with_concatenated_pads
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.runtime.backends.executable import PAUSE, Row, Work, node_count
from litesplit.engine.runtime.passes.state import LIFTED_OPS
from litesplit.engine.tflite.custom_operators import DETECTION, HADAMARD, NEED_XNNPACK
from litesplit.engine.tflite.dtypes import Array, Shape
from litesplit.engine.tflite.extract import extract
from litesplit.engine.tflite.graph import Graph, Signature, TfliteModel
from litesplit.engine.tflite.writer import model_bytes, write_model
from litesplit.errors import DeadlineExceeded, ExecutionFault, SequenceLost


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
        is_whole = (piece.tensors, piece.nodes) == (main.tensors, main.nodes) and model.is_only_entry(0)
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
        self.needs_xnnpack = needs_xnnpack(model, piece)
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
            self.kernels = kernels
            self.interpreter = self.shapes = None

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


def litert_run(piece: Graph, note: str | None) -> PartitionRun:
    """The record of LiteRT having run that piece."""
    return PartitionRun(backend="litert", device="cpu", tier="eager", mapped=False, nodes=node_count(piece), note=note)


def _has_nan(arrays: Iterable[Array]) -> bool:
    # A maximum is NaN if any element is, and needs no temporary array.
    return any(array.dtype.kind == "f" and array.size and np.isnan(array.max()) for array in arrays)


class LiteRtSegment:
    def __init__(
        self, model: TfliteModel, piece: Graph, reference: bool, threads: int, note: str | None = None
    ) -> None:
        self.piece = piece
        self.function = LiteRtFunction(model=model, piece=piece, reference=reference, threads=threads)
        self.ran = litert_run(piece, note)

    def run(self, rows: Sequence[Row]) -> Work:
        for position, row in enumerate(rows):
            if position:
                yield PAUSE
            try:
                _check_deadline(row)
                row.ran.append(self.compute(row))
            except (ExecutionFault, DeadlineExceeded, SequenceLost) as fault:
                row.error = fault

    def compute(self, row: Row) -> PartitionRun:
        """Add the piece's outputs to the row, and return what ran."""
        return self.call(self.function, row)

    def call(self, function: LiteRtFunction, row: Row) -> PartitionRun:
        outputs = function([row.values[tensor] for tensor in self.piece.inputs])
        row.values.update(zip(self.piece.outputs, outputs, strict=True))
        if function.xnnpack_refusal and not self.ran.note:
            note = f"LiteRT's slower kernels ran, because XNNPACK refused the partition: {function.xnnpack_refusal}."
            return replace(self.ran, note=note)
        return self.ran


class ExactFloatSegment(LiteRtSegment):
    """Floats under `exact`: on XNNPACK, and on the reference kernels for a sample in which a NaN shows."""

    def __init__(self, model: TfliteModel, piece: Graph, threads: int, note: str | None = None) -> None:
        super().__init__(model, piece, reference=False, threads=threads, note=note)
        self.on_reference = self.function.restarted()
        self.on_reference.reference = True

    def compute(self, row: Row) -> PartitionRun:
        inputs = {tensor: row.values[tensor] for tensor in self.piece.inputs}
        if not _has_nan(inputs.values()):
            ran = super().compute(row)
            if not _has_nan(row.values[tensor] for tensor in self.piece.outputs):
                return ran
            # A variable is both an input and an output.
            row.values.update(inputs)
        return self.call(self.on_reference, row)


@dataclass(slots=True)
class _RandomState:
    """An interpreter whose random operators have drawn for that many steps."""

    function: LiteRtFunction
    steps: int = 0


class RandomSegment(LiteRtSegment):
    """A partition with random operators. Their generators are state, which can be neither read nor set.

    So a row's state counts its steps, and holds an interpreter that has usually taken just those. A new interpreter
    catches up by running that often, as it must after a step that was refused.
    """

    def __init__(
        self, model: TfliteModel, piece: Graph, reference: bool, threads: int, note: str | None, key: Hashable
    ) -> None:
        super().__init__(model, piece, reference, threads, note)
        self.key = key

    def compute(self, row: Row) -> PartitionRun:
        state = row.state or {}
        steps, generator = state.get(self.key, (0, None))
        generator = generator or _RandomState(self.function.restarted())
        if generator.steps > steps or generator.function.interpreter is None:
            generator.function, generator.steps = self.function.restarted(), 0
        while generator.steps < steps:
            _check_deadline(row)
            generator.function([row.values[tensor] for tensor in self.piece.inputs])
            generator.steps += 1
        ran = self.call(generator.function, row)
        generator.steps += 1
        # Most rows take one step, and a batch of them must not keep an interpreter each.
        row.state = state | {self.key: (steps + 1, generator if steps else None)}
        return ran


def _check_deadline(row: Row) -> None:
    if time.monotonic() > row.deadline:
        raise DeadlineExceeded("The deadline passed before all samples had run: raise timeout_ms.")


class RewrittenSegment(LiteRtSegment):
    """A partition that is rewritten into an equivalent graph, if there is one that XNNPACK runs faster."""

    def __init__(self, model: TfliteModel, piece: Graph, threads: int, note: str | None) -> None:
        faster = with_concatenated_pads(piece)
        super().__init__(model, faster, reference=False, threads=threads, note=note)
        self.piece = piece
        self.open_plain = None if faster is piece else partial(LiteRtFunction, model, piece, threads=threads)

    def compute(self, row: Row) -> PartitionRun:
        try:
            return super().compute(row)
        except ExecutionFault:
            if not self.open_plain:
                raise
            # The rewrite relies on declared shapes, which can be wrong. If the inputs are at fault, this raises too.
            plain = self.open_plain()
            self.call(plain, row)
            self.function, self.open_plain = plain, None
            note = "LiteRT runs the file's own nodes, because a faster form of them failed."
            self.ran = replace(self.ran, note=self.ran.note or note)
            return self.ran


@dataclass(slots=True)
class _SequenceInterpreter:
    """An interpreter that holds a sequence's state, and has begun that many steps."""

    interpreter: Any
    steps: int = 0


class StatefulSegment(LiteRtSegment):
    """A whole model whose state cannot be lifted. Each sequence then has an interpreter to itself.

    A step changes it in place, so one that fails or is thrown away cannot be undone, and the next is refused.
    """

    def __init__(self, model: TfliteModel, signature: Signature, exact: bool, threads: int, why: str) -> None:
        self.piece = model.graphs[signature.subgraph]
        self.signature = signature
        self.threads = threads
        self.content = model_bytes(model)
        # The interpreter is built for all signatures, so each must have reference kernels.
        has_kernels = all(has_reference_kernels(model, graph) for graph in model.graphs)
        self.reference = exact and has_kernels and needs_reference(model, self.piece)
        operators = set().union(*(operators_of(model, model.graphs[each.subgraph]) for each in model.entry_points))
        # XNNPACK reads leftover memory for a variable that nothing has assigned, where LiteRT's own kernels refuse.
        self.xnnpack = LIFTED_OPS.isdisjoint(operators) or not NEED_XNNPACK.isdisjoint(operators)
        self.ran = litert_run(self.piece, f"The whole model ran on LiteRT, whatever the plan, because {why}.")

    def compute(self, row: Row) -> PartitionRun:
        arrays = {name: row.values[tensor] for name, tensor in self.signature.inputs.items()}
        steps, own = row.state["litert"] if row.state else (0, None)
        if own and own.steps != steps:
            raise SequenceLost(
                "A step that failed or was not answered may have changed this model's state, which only LiteRT holds: "
                "start the sequence again."
            )
        try:
            own = own or _SequenceInterpreter(
                open_interpreter(self.content, self.reference, self.threads, self.xnnpack)
            )
            own.steps += 1
            results = call_signature(own.interpreter, self.signature, arrays)
        except LITERT_ERRORS as error:
            raise ExecutionFault(f"The inputs do not fit {explain(error, self.piece.nodes)}.") from error
        row.values.update(zip(self.signature.outputs.values(), results.values(), strict=True))
        row.state = {"litert": (own.steps, own)}
        return self.ran
