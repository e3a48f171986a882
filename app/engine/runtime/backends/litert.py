"""Partitions on LiteRT's own CPU kernels, one row after another."""

import time
from collections.abc import Hashable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple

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
from litesplit.engine.runtime.backends.batch import Batch, State
from litesplit.engine.runtime.backends.executable import PAUSE, Work, node_count
from litesplit.engine.runtime.passes.state import LIFTED_OPS
from litesplit.engine.tflite.custom_operators import DETECTION, HADAMARD, NEED_XNNPACK
from litesplit.engine.tflite.dtypes import Array, Shape
from litesplit.engine.tflite.extract import extract
from litesplit.engine.tflite.graph import Graph, Signature, TfliteModel
from litesplit.engine.tflite.writer import model_bytes, write_model
from litesplit.errors import DeadlineExceeded, ExecutionFault, LitesplitError, SequenceLost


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


class _Invoked(NamedTuple):
    """What LiteRT gave for one sample."""

    outputs: Sequence[Array]
    ran: PartitionRun
    # None where it stays as it was.
    state: State | None = None


class LiteRtSegment:
    def __init__(
        self, model: TfliteModel, piece: Graph, reference: bool, threads: int, note: str | None = None
    ) -> None:
        self.piece = piece
        self.inputs, self.outputs = piece.inputs, piece.outputs
        self.function = LiteRtFunction(model=model, piece=piece, reference=reference, threads=threads)
        self.ran = litert_run(piece, note)

    def run(self, batches: Sequence[Batch]) -> Work:
        for batch in batches:
            columns = [batch.values[tensor] for tensor in self.inputs]
            results: list[_Invoked | LitesplitError] = []
            for row in range(batch.rows):
                if row or batch is not batches[0]:
                    yield PAUSE
                try:
                    _check_deadline(batch)
                    results.append(self.compute([column[row, ...] for column in columns], batch))
                except (ExecutionFault, DeadlineExceeded, SequenceLost) as fault:
                    results.append(fault)
            if len(results) == 1:
                self._deliver(batch, results)
                continue
            alike = [list(group) for _, group in groupby(results, _likeness)]
            for part, group in zip(batch.split(accumulate(map(len, alike))), alike, strict=True):
                self._deliver(part, group)

    def _deliver(self, batch: Batch, results: Sequence[Any]) -> None:
        """Give the batch the results of its rows, which are one error, or outputs of the same shapes."""
        first = results[0]
        if isinstance(first, LitesplitError):
            batch.error = first
            return
        if batch.rows == 1:
            stacked = [output[None] for output in first.outputs]
            batch.state = first.state or batch.state
        else:
            stacked = [np.stack(column) for column in zip(*[each.outputs for each in results], strict=True)]
        batch.values.update(zip(self.outputs, stacked, strict=True))
        batch.ran.append(first.ran)

    def compute(self, inputs: Sequence[Array], batch: Batch) -> _Invoked:
        """Run one sample of the batch."""
        return self.call(self.function, inputs)

    def call(self, function: LiteRtFunction, inputs: Sequence[Array]) -> _Invoked:
        outputs = function(inputs)
        if function.xnnpack_refusal and not self.ran.note:
            note = f"LiteRT's slower kernels ran, because XNNPACK refused the partition: {function.xnnpack_refusal}."
            return _Invoked(outputs, replace(self.ran, note=note))
        return _Invoked(outputs, self.ran)


def _likeness(result: _Invoked | LitesplitError) -> object:
    """What the results of consecutive rows must share to stay in one batch."""
    if isinstance(result, LitesplitError):
        return type(result), result.args
    return result.ran.note, [output.shape for output in result.outputs]


class ExactFloatSegment(LiteRtSegment):
    """Floats under `exact`: on XNNPACK, and on the reference kernels for a sample in which a NaN shows."""

    def __init__(self, model: TfliteModel, piece: Graph, threads: int, note: str | None = None) -> None:
        super().__init__(model, piece, reference=False, threads=threads, note=note)
        self.on_reference = self.function.restarted()
        self.on_reference.reference = True

    def compute(self, inputs: Sequence[Array], batch: Batch) -> _Invoked:
        if not _has_nan(inputs) and not _has_nan((result := super().compute(inputs, batch)).outputs):
            return result
        return self.call(self.on_reference, inputs)


@dataclass(slots=True)
class _RandomState:
    """An interpreter whose random operators have drawn for that many steps."""

    function: LiteRtFunction
    steps: int = 0


class RandomSegment(LiteRtSegment):
    """A partition with random operators. Their generators are state, which can be neither read nor set.

    So a sequence's state counts its steps, and holds an interpreter that has usually taken just those. A new one
    catches up by running that often, as it must after a step that was refused.
    """

    def __init__(
        self, model: TfliteModel, piece: Graph, reference: bool, threads: int, note: str | None, key: Hashable
    ) -> None:
        super().__init__(model, piece, reference, threads, note)
        self.key = key

    def compute(self, inputs: Sequence[Array], batch: Batch) -> _Invoked:
        state = batch.state or {}
        steps, generator = state.get(self.key, (0, None))
        generator = generator or _RandomState(self.function.restarted())
        if generator.steps > steps or generator.function.interpreter is None:
            generator.function, generator.steps = self.function.restarted(), 0
        while generator.steps < steps:
            _check_deadline(batch)
            generator.function(inputs)
            generator.steps += 1
        result = self.call(generator.function, inputs)
        generator.steps += 1
        # Most rows take one step, and a batch of them must not keep an interpreter each.
        return result._replace(state=state | {self.key: (steps + 1, generator if steps else None)})


def _check_deadline(batch: Batch) -> None:
    if time.monotonic() > batch.deadline:
        raise DeadlineExceeded("The deadline passed before all samples had run: raise timeout_ms.")


class RewrittenSegment(LiteRtSegment):
    """A partition that is rewritten into an equivalent graph, if there is one that XNNPACK runs faster."""

    def __init__(self, model: TfliteModel, piece: Graph, threads: int, note: str | None) -> None:
        faster = with_concatenated_pads(piece)
        super().__init__(model, faster, reference=False, threads=threads, note=note)
        self.piece = piece
        self.open_plain = None if faster is piece else partial(LiteRtFunction, model, piece, threads=threads)

    def compute(self, inputs: Sequence[Array], batch: Batch) -> _Invoked:
        try:
            return super().compute(inputs, batch)
        except ExecutionFault:
            if not self.open_plain:
                raise
            # The rewrite relies on declared shapes, which can be wrong. If the inputs are at fault, this raises too.
            plain = self.open_plain()
            outputs = plain(inputs)
            self.function, self.open_plain = plain, None
            note = "LiteRT runs the file's own nodes, because a faster form of them failed."
            self.ran = replace(self.ran, note=self.ran.note or note)
            return _Invoked(outputs, self.ran)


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
        self.inputs, self.outputs = tuple(signature.inputs.values()), tuple(signature.outputs.values())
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

    def compute(self, inputs: Sequence[Array], batch: Batch) -> _Invoked:
        arrays = dict(zip(self.signature.inputs, inputs, strict=True))
        steps, own = batch.state["litert"] if batch.state else (0, None)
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
        # Only a single sample can be a step, and the others must not keep an interpreter each.
        return _Invoked(list(results.values()), self.ran, {"litert": (own.steps, own)} if batch.rows == 1 else None)
