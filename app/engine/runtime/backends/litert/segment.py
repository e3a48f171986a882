"""Partitions on LiteRT, one row after another."""

import time
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from litesplit.engine.litert.interpreter import LITERT_ERRORS, call_signature, explain, open_interpreter
from litesplit.engine.litert.kernel_sets import has_reference_kernels, needs_reference, operators_of
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.runtime.backends.executable import PAUSE, Row, Work, node_count
from litesplit.engine.runtime.backends.litert.function import LiteRtFunction
from litesplit.engine.runtime.passes.channel_pads import with_concatenated_pads
from litesplit.engine.runtime.passes.state import LIFTED_OPS
from litesplit.engine.tflite.custom_operators import NEED_XNNPACK
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import Graph, Signature, TfliteModel
from litesplit.engine.tflite.writer import model_bytes
from litesplit.errors import DeadlineExceeded, ExecutionFault, SequenceLost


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

    def __init__(
        self, model: TfliteModel, piece: Graph, reference: bool, threads: int, note: str | None = None
    ) -> None:
        faster = piece if reference else with_concatenated_pads(piece)
        super().__init__(model, faster, reference, threads, note)
        self.piece = piece
        self.open_plain = None if faster is piece else partial(LiteRtFunction, model, piece, reference, threads)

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
        note = f"The whole model ran on LiteRT, whatever the plan, because {why}."
        self.ran = litert_run(self.piece, note)

    def compute(self, row: Row) -> PartitionRun:
        inputs, outputs = self.signature.inputs, self.signature.outputs
        arrays = {name: row.values[tensor] for name, tensor in inputs.items()}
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
        row.values.update(zip(outputs.values(), results.values(), strict=True))
        row.state = {"litert": (own.steps, own)}
        return self.ran
