"""Partitions on torch, with all rows of one shape in one mapped call."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from copy import copy
from functools import cache, partial
from itertools import islice
from math import inf
from weakref import WeakKeyDictionary

import torch

from litesplit.engine.litert.kernel_sets import is_integer_op, needs_reference
from litesplit.engine.options import Precision
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.runtime.backends.executable import PAUSE, Executable, Row, Work, complete, node_count
from litesplit.engine.runtime.backends.litert import LiteRtSegment, litert_run
from litesplit.engine.runtime.backends.torch.own_kernels.selection import Selection
from litesplit.engine.runtime.backends.torch.program import Program, RowsDiverge, Trace
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import Columns, Launched, TieredTrace, stacked
from litesplit.engine.runtime.ops.context import MetNan, Refused
from litesplit.engine.runtime.ops.families.suppression import QueueDecides
from litesplit.engine.runtime.ops.torch_dtypes import to_numpy, to_torch
from litesplit.engine.tensors.samples import check_stackable
from litesplit.engine.tflite.dtypes import Shape
from litesplit.errors import LitesplitError, TorchFailed

log = logging.getLogger(__name__)
# An operand of a kind that no converter writes can make a lowering raise any of these.
TORCH_ERRORS = (Refused, RuntimeError, ValueError, TypeError, LookupError, ArithmeticError, AssertionError)


class TorchSegment:
    def __init__(self, program: Program, strict: bool) -> None:
        self.program = program
        self.strict = strict
        self.piece = piece = program.graph
        self.device = device = program.device
        self.precision = program.precision
        self.tiers: WeakKeyDictionary[Trace, TieredTrace] = WeakKeyDictionary()
        self.nodes = node_count(piece)
        self.device_name = str(device)
        self.output_types = [piece.tensors[tensor].dtype for tensor in piece.outputs]
        self.is_quantized = any(is_integer_op(node, piece) for node in piece.nodes)
        # By whether each is for samples with a NaN.
        self.fallbacks: dict[bool, LiteRtSegment] = {}

    def run(self, rows: Sequence[Row]) -> Work:
        by_shape: defaultdict[tuple[Shape, ...], list[Row]] = defaultdict(list)
        for row in rows:
            by_shape[tuple(row.values[tensor].shape for tensor in self.piece.inputs)].append(row)
        for shapes, group in by_shape.items():
            if group[0] is not rows[0]:
                yield PAUSE
            waiting = deque(group)
            try:
                yield from self._run_within_memory(shapes, waiting)
            except (LitesplitError, MetNan) as error:
                self._fail(waiting, error)
            except TORCH_ERRORS as error:
                self.device.check_health()
                yield from self._fall_back(waiting, error)

    def _run_within_memory(self, shapes: tuple[Shape, ...], waiting: deque[Row]) -> Work:
        """On running out of GPU memory, halve the batch, then drop the CUDA graphs, then raise `MemoryError`."""
        has_dropped_graphs = False
        while waiting:
            try:
                yield from self._run_same_shape(shapes, waiting)
                continue
            except torch.OutOfMemoryError as error:
                # The traceback holds the batch's tensors, which must be freed before the next attempt.
                oom_message = str(error)
            trace = self.program.traces.get(shapes)
            tiers = self.tiers.get(trace) if trace else None
            rows = min(len(waiting), tiers.max_rows) if tiers else 1
            if rows == 1 and has_dropped_graphs:
                raise MemoryError(oom_message)
            log.warning("The GPU's memory ran out at batch size %d, so the partition is run again with less", rows)
            if tiers:
                tiers.shrink(rows)
            has_dropped_graphs = rows == 1
            self.device.release_memory(with_graphs=has_dropped_graphs)

    def call(self, inputs: Sequence[torch.Tensor], rows: int) -> tuple[Sequence[torch.Tensor], PartitionRun]:
        """Runs eagerly on tensors that are on the device, with a leading axis of `rows`. Gradients pass through."""
        used: set[Selection] = set()
        with self.device.computing(self.precision):
            try:
                return self.program.run(inputs, rows, inf, used), self._partition_run("eager", rows, used)
            except RowsDiverge:
                each = [self.program.run([x[row, None] for x in inputs], 1, inf, used) for row in range(rows)]
        for index, outputs in zip(self.piece.outputs, columns := list(zip(*each, strict=True)), strict=True):
            check_stackable(self.piece.tensors[index].name, [tuple(output.shape[1:]) for output in outputs])
        return [torch.cat(outputs) for outputs in columns], self._partition_run("eager", 1, used)

    def _run_same_shape(self, shapes: tuple[Shape, ...], waiting: deque[Row]) -> Work:
        """Runs some or all rows whose inputs have those shapes, and takes each off `waiting` as it gets its results."""
        trace = self._first_trace(shapes, waiting[0])
        tiers = self.tiers[trace]
        # A GPU takes all chunks at once.
        rows = list(waiting if self.device.graph_api else islice(waiting, tiers.max_rows))
        chunks = [rows[start : start + tiers.max_rows] for start in range(0, len(rows), tiers.max_rows)]
        if trace.resume_at is None:
            for size in dict.fromkeys(map(len, chunks)) if trace.selector.planned else ():
                yield from trace.selector.preparing(size, min(row.deadline for row in rows), rows[0].is_trial)
        with self.device.computing(self.precision):
            collect_last, diverging = self._launch(trace, chunks, waiting)
        if collect_last:
            if self.device.graph_api:
                yield None
            collect_last()
        for row in diverging:
            yield PAUSE
            with self.device.computing(self.precision):
                self._run_with_host([row], waiting)
        if waiting:
            yield PAUSE

    def _first_trace(self, shapes: tuple[Shape, ...], row: Row) -> Trace:
        """The trace for inputs like the row's, which also gets its tiers."""
        trace = self.program.first_trace(
            shapes, lambda: [x[0] for x in stacked(self._columns([row]), self.device.torch_device)]
        )
        if trace not in self.tiers:
            self.tiers[trace] = TieredTrace(trace.selector, self.is_quantized)
        return trace

    def _launch(
        self, trace: Trace, chunks: Sequence[list[Row]], waiting: deque[Row]
    ) -> tuple[Callable[[], None] | None, Sequence[Row]]:
        """Launch the chunks of rows, or only the first if the trace needs the host.

        Returns a function that waits for the last chunk, if that is still in flight, and the rows that must run singly.
        """
        if trace.resume_at is not None:
            try:
                self._run_with_host(chunks[0], waiting)
            except RowsDiverge:
                return None, chunks[0]
            return None, ()
        # Each chunk is launched before the one ahead of it is collected, so that copying overlaps computing.
        in_flight: deque[tuple[list[Row], Launched]] = deque()
        for chunk in chunks:
            in_flight.append((chunk, self.tiers[trace].launch(self._columns(chunk), len(chunk), chunk[0].is_trial)))
            if len(in_flight) > 1:
                self._collect(trace, *in_flight.popleft(), waiting)
        return partial(self._collect, trace, *in_flight.pop(), waiting), ()

    def _columns(self, rows: Sequence[Row]) -> Columns:
        return [[to_torch(row.values[tensor]) for row in rows] for tensor in self.piece.inputs]

    def _collect(self, trace: Trace, rows: Sequence[Row], launched: Launched, waiting: deque[Row]) -> None:
        results = launched.collect()
        first_faults: dict[Row, Exception] = {}
        if faults := trace.recording.faults:
            *results, flags = results
            first_faults = {rows[position]: faults[fault] for position, fault in reversed(flags.nonzero().tolist())}
        # A variable is both an input and an output, and LiteRT needs it as it was.
        inputs = {row: dict(row.values) for row in first_faults}
        self._deliver(rows, results, self._partition_run(launched.tier, len(rows), [launched.selection]), waiting)
        for row, fault in first_faults.items():
            row.values = inputs[row]
            row.ran.pop()
            self._fail([row], copy(fault))

    def _fail(self, rows: Sequence[Row], error: Exception) -> None:
        if isinstance(error, LitesplitError):
            for row in rows:
                row.error = error
        else:
            complete(self._run_on_litert(rows, f"A partition ran on LiteRT, because {error}.", has_nan=True))

    def _run_on_litert(self, rows: Sequence[Row], note: str, has_nan: bool = False) -> Work:
        """Run the whole partition on LiteRT. Its reference kernels define what becomes of a NaN."""
        if has_nan not in self.fallbacks:
            model = self.program.model
            reference = (has_nan or self.precision is Precision.EXACT) and needs_reference(model, self.piece, has_nan)
            threads = 1 if has_nan else torch.get_num_threads()
            self.fallbacks[has_nan] = LiteRtSegment(model, self.piece, reference=reference, threads=threads)
        # A copy, since other rows may fall back for another cause during a pause.
        fallback = copy(self.fallbacks[has_nan])
        fallback.ran = litert_run(self.piece, note)
        return fallback.run(rows)

    def _partition_run(self, tier: str, rows: int, used: Collection[Selection]) -> PartitionRun:
        fused = frozenset().union(*(selection.stage.fused for selection in used))
        note = next(filter(None, (selection.note for selection in used)), None)
        return PartitionRun(
            backend="torch",
            device=self.device_name,
            tier=tier,
            mapped=rows > 1,
            nodes=self.nodes,
            note=note,
            fused_nodes=len(fused),
        )

    def _deliver(
        self, rows: Sequence[Row], results: Sequence[torch.Tensor], ran: PartitionRun, waiting: deque[Row]
    ) -> None:
        arrays = [to_numpy(result, dtype) for result, dtype in zip(results, self.output_types, strict=True)]
        for position, row in enumerate(rows):
            for tensor, array in zip(self.piece.outputs, arrays, strict=True):
                row.values[tensor] = array[position, ...]
            row.ran.append(ran)
            waiting.popleft()

    def _run_with_host(self, rows: Sequence[Row], waiting: deque[Row]) -> None:
        """Run a program that reads values on the host. Raises `RowsDiverge` where those differ among the rows."""
        used: set[Selection] = set()
        try:
            inputs = stacked(self._columns(rows), self.device.torch_device)
            results = self.program.run(inputs, len(rows), max(row.deadline for row in rows), used, rows[0].is_trial)
            ran = self._partition_run("eager", len(rows), used)
            self._deliver(rows, [result.cpu() for result in results], ran, waiting)
        except (LitesplitError, MetNan) as error:
            self._fail([waiting.popleft() for _ in rows], error)

    def _fall_back(self, rows: Sequence[Row], error: Exception) -> Work:
        """Run on LiteRT the rows on which torch failed. Usually their shapes do not fit, and LiteRT names the node."""
        is_bug = not isinstance(error, Refused)
        cause = str(error).partition("\n")[0]
        cause = f"{type(error).__name__}: {cause}" if is_bug else cause
        waiting = [row for row in rows if not row.error]
        yield from self._run_on_litert(waiting, f"A partition ran on LiteRT, as torch failed: {cause}")
        answered = [row for row in waiting if not row.error]
        if self.strict:
            for row in answered:
                row.error = TorchFailed(f"torch failed on a partition that LiteRT runs: {cause.rstrip('.')}.")
                row.error.__cause__ = error
        elif is_bug and answered:
            log.error("torch failed on inputs that LiteRT runs, which is a bug in litesplit", exc_info=error)


class SuppressionSegment(TorchSegment):
    """A partition with an NMS operator. A sample whose boxes LiteRT must pick runs again with only that operator there.

    Ties are too common to give LiteRT the whole network.
    """

    def __init__(self, program: Program, strict: bool, split: Callable[[], Executable]) -> None:
        """`split` assembles the partition with its NMS operators on LiteRT."""
        super().__init__(program, strict)
        self.split = cache(split)

    def run(self, rows: Sequence[Row]) -> Work:
        yield from super().run(rows)
        # Copies, since an executable drops the inputs that it has used, and a later partition may need them.
        copies = {
            row: Row(dict(row.values), deadline=row.deadline) for row in rows if isinstance(row.error, QueueDecides)
        }
        if not copies:
            return
        yield PAUSE
        yield from self.split().run(list(copies.values()))
        for row, rerun in copies.items():
            note = f"A sample's boxes were picked on LiteRT, because {row.error}."
            row.error = rerun.error
            if not rerun.error:
                row.values.update((tensor, rerun.values[tensor]) for tensor in self.piece.outputs)
                row.ran.append(litert_run(self.piece, note))
