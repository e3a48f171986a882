"""Partitions on torch, with all rows of one shape in one mapped call."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch

from app.engine.dtypes import Shape
from app.engine.graph import Graph, Model
from app.engine.ops.carriers import to_numpy, to_torch
from app.engine.ops.context import Refused
from app.engine.precision import Precision
from app.engine.runtime.device import Device
from app.engine.runtime.litert_segment import LiteRtSegment, needs_reference
from app.engine.runtime.program import Program, RowsDiverge, Trace
from app.engine.runtime.rows import Ran, Row, Work, complete, node_count
from app.engine.runtime.tiers import Collect, Columns, Tiers, stacked
from app.engine.runtime.tracer import Weights
from app.errors import ExecutionFault, LitesplitError

log = logging.getLogger(__name__)
# An operand of a kind that no converter writes can make a lowering raise any of these.
_TORCH_ERRORS = (Refused, RuntimeError, ValueError, TypeError, LookupError, ArithmeticError, AssertionError)


class TorchSegment:
    def __init__(self, model: Model, piece: Graph, precision: Precision, device: Device, weights: Weights) -> None:
        self.model, self.piece, self.precision, self.device = model, piece, precision, device
        self.program = Program(model, piece, precision, weights)
        self.tiers: WeakKeyDictionary[Trace, Tiers] = WeakKeyDictionary()
        self.nodes, self.device_name = node_count(piece), str(device)
        self.output_types = [piece.tensors[tensor].dtype for tensor in piece.outputs]
        self.stand_in: LiteRtSegment | None = None

    def run(self, rows: Sequence[Row]) -> Work:
        alike: defaultdict[tuple[Shape, ...], list[Row]] = defaultdict(list)
        for row in rows:
            alike[tuple(row.values[tensor].shape for tensor in self.piece.inputs)].append(row)
        for shapes, group in alike.items():
            try:
                yield from self._run_alike(shapes, group)
            except LitesplitError as error:
                for row in group:
                    row.error = error
            except torch.OutOfMemoryError as error:
                raise MemoryError(str(error)) from error
            except _TORCH_ERRORS as error:
                self.device.check_health()
                self._ask_litert(group, error)

    def _run_alike(self, shapes: tuple[Shape, ...], rows: list[Row]) -> Work:
        self.device.select(self.precision)
        place = self.device.torch_device
        with nullcontext() if shapes in self.program.traces.entries else self.device.preparing():
            trace = self.program.first_trace(shapes, lambda: [x[0] for x in stacked(self._columns(rows[:1]), place)])
        if trace not in self.tiers:
            self.tiers[trace] = Tiers(trace.stage, self.device, self.precision)
        tiers = self.tiers[trace]
        chunks = [rows[start : start + tiers.most_rows] for start in range(0, len(rows), tiers.most_rows)]
        if trace.resume_at is not None:
            for chunk in chunks:
                self._run_with_host(chunk)
            return
        # Each chunk is launched before the one ahead of it is collected, so that copying overlaps computing.
        in_flight: list[Callable[[], None]] = []
        for chunk in chunks:
            in_flight.append(self._collector(chunk, trace, *tiers.launch(self._columns(chunk), len(chunk))))
            if len(in_flight) > 1:
                in_flight.pop(0)()
        if self.device.replayer:
            yield
        in_flight.pop()()

    def _columns(self, rows: Sequence[Row]) -> Columns:
        return [[to_torch(row.values[tensor]) for row in rows] for tensor in self.piece.inputs]

    def _collector(self, rows: Sequence[Row], trace: Trace, tier: str, collect: Collect) -> Callable[[], None]:
        def finish() -> None:
            results = collect()
            if trace.stage.faults:
                *results, flags = results
                for position, fault in reversed(flags.nonzero().tolist()):
                    rows[position].error = ExecutionFault(trace.stage.faults[fault])
            self._deliver(rows, results, tier)

        return finish

    def _deliver(self, rows: Sequence[Row], results: Sequence[torch.Tensor], tier: str) -> None:
        arrays = [to_numpy(result, dtype) for result, dtype in zip(results, self.output_types, strict=True)]
        ran = Ran("torch", self.device_name, tier, len(rows) > 1, self.nodes)
        for position, row in enumerate(rows):
            for tensor, array in zip(self.piece.outputs, arrays, strict=True):
                row.values[tensor] = array[position, ...]
            row.ran.append(ran)

    def _run_with_host(self, rows: Sequence[Row]) -> None:
        """Rows stay mapped for as long as the host reads the same values from all of them."""
        try:
            inputs = stacked(self._columns(rows), self.device.torch_device)
            results = self.program.run(inputs, len(rows), max(row.deadline for row in rows))
            self._deliver(rows, [result.cpu() for result in results], "eager")
        except RowsDiverge:
            for row in rows:
                self._run_with_host([row])
        except LitesplitError as error:
            for row in rows:
                row.error = error

    def _ask_litert(self, rows: Sequence[Row], error: Exception) -> None:
        """Mostly the shapes do not fit the model, and LiteRT says where. If they do fit, its answer stands."""
        if self.stand_in is None:
            reference = self.precision is Precision.EXACT and needs_reference(self.model, self.piece)
            self.stand_in = LiteRtSegment(self.model, self.piece, reference, torch.get_num_threads())
        cause = str(error).partition("\n")[0]
        self.stand_in.ran = replace(self.stand_in.ran, note=f"A partition ran on LiteRT, as torch failed: {cause}")
        done = len(min((row.ran for row in rows), key=len))
        waiting = [row for row in rows if len(row.ran) == done and not row.error]
        complete(self.stand_in.run(waiting))
        if not isinstance(error, Refused) and not all(row.error for row in waiting):
            log.error("torch failed on inputs that LiteRT runs, which is a bug in litesplit", exc_info=error)
