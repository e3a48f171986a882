"""Partitions on LiteRT, one row after another."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from litesplit.engine.backends.batch_row import Row, Work, node_count
from litesplit.engine.backends.litert.function import (
    LiteRtFunction,
    explain,
    has_reference_kernel,
    is_integer_op,
    model_bytes,
)
from litesplit.engine.graph import Graph, Model, Signature
from litesplit.engine.passes.channel_pads import with_concatenated_pads
from litesplit.engine.results import PartitionRun
from litesplit.engine.tflite.interpreter import LITERT_ERRORS, check_strings, invoke, open_interpreter, resize
from litesplit.errors import DeadlineExceeded, ExecutionFault


def needs_reference(model: Model, piece: Graph, floats_too: bool = False) -> bool:
    """Whether `exact` runs the piece on the reference kernels, which are too slow for one without integer operators."""
    graphs = [piece, *(model.graphs[index] for index in model.reachable(piece.nodes))]
    nodes = [(node, graph) for graph in graphs for node in graph.nodes]
    is_wanted = floats_too or any(is_integer_op(*pair) for pair in nodes)
    return is_wanted and all(has_reference_kernel(*pair) for pair in nodes)


class LiteRtSegment:
    def __init__(self, model: Model, piece: Graph, reference: bool, threads: int, note: str | None = None) -> None:
        self.piece = piece
        self.function = LiteRtFunction(model, piece, reference, threads)
        self.ran = PartitionRun("litert", "cpu", "eager", False, node_count(piece), note)

    def run(self, rows: Sequence[Row]) -> Work:
        for row in rows:
            if time.monotonic() > row.deadline:
                row.error = DeadlineExceeded("The deadline passed before all samples had run: raise timeout_ms.")
                continue
            try:
                self.compute(row)
                row.ran.append(self.ran)
            except ExecutionFault as fault:
                row.error = fault
        yield from ()

    def compute(self, row: Row) -> None:
        outputs = self.function([row.values[tensor] for tensor in self.piece.inputs])
        row.values.update(zip(self.piece.outputs, outputs, strict=True))


class RewrittenSegment(LiteRtSegment):
    """A partition that is rewritten into an equivalent graph, if there is one that XNNPACK runs faster."""

    def __init__(self, model: Model, piece: Graph, reference: bool, threads: int, note: str | None = None) -> None:
        faster = piece if reference else with_concatenated_pads(piece)
        super().__init__(model, faster, reference, threads, note)
        self.piece = piece
        self.open_plain = None if faster is piece else partial(LiteRtFunction, model, piece, reference, threads)

    def compute(self, row: Row) -> None:
        try:
            super().compute(row)
        except ExecutionFault:
            if not self.open_plain:
                raise
            # The rewrite relies on declared shapes, which can be wrong. If the inputs are at fault, this raises too.
            plain = self.open_plain()
            outputs = plain([row.values[tensor] for tensor in self.piece.inputs])
            row.values.update(zip(self.piece.outputs, outputs, strict=True))
            self.function, self.open_plain = plain, None
            note = "LiteRT runs the file's own nodes, because a faster form of them failed."
            self.ran = replace(self.ran, note=self.ran.note or note)


class StatefulSegment(LiteRtSegment):
    """A whole model whose state cannot be lifted. Each sequence then has an interpreter to itself."""

    def __init__(self, model: Model, signature: Signature, exact: bool, threads: int, why: str) -> None:
        self.piece, self.signature, self.threads = model.graphs[signature.subgraph], signature, threads
        self.content, self.has_signatures = model_bytes(model), bool(model.signatures)
        self.reference = exact and needs_reference(model, self.piece)
        note = f"The whole model ran on LiteRT, whatever the plan, because {why}."
        self.ran = PartitionRun("litert", "cpu", "eager", False, node_count(self.piece), note)

    def compute(self, row: Row) -> None:
        inputs, outputs = self.signature.inputs, self.signature.outputs
        arrays = [row.values[tensor] for tensor in inputs.values()]
        try:
            state: dict[Any, Any] = row.state or {
                "litert": open_interpreter(self.content, self.reference, self.threads)
            }
            interpreter = state["litert"]
            if self.has_signatures:
                named = interpreter.get_signature_runner(self.signature.key)(**dict(zip(inputs, arrays, strict=True)))
                results = [check_strings(np.asarray(named[name])) for name in outputs]
            else:
                resize(interpreter, list(inputs.values()), arrays)
                results = invoke(interpreter, list(inputs.values()), arrays, list(outputs.values()))
        except LITERT_ERRORS as error:
            raise ExecutionFault(f"The inputs do not fit {explain(error, self.piece.nodes)}.") from error
        row.values.update(zip(outputs.values(), results, strict=True))
        row.state = state
