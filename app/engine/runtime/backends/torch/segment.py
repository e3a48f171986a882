"""Partitions on torch, with all rows of one shape in one mapped call."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from functools import cache, partial
from math import inf
from weakref import WeakKeyDictionary

import numpy as np
import torch

from litesplit.engine.litert.kernel_sets import is_integer_op, needs_reference
from litesplit.engine.options import Precision
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.runtime.backends.batch import Batch, leaves, row_count, take_rows
from litesplit.engine.runtime.backends.executable import PAUSE, Executable, Work, complete, node_count
from litesplit.engine.runtime.backends.litert import LiteRtSegment, litert_run
from litesplit.engine.runtime.backends.torch.deferred import on_device
from litesplit.engine.runtime.backends.torch.own_kernels.selection import Selection
from litesplit.engine.runtime.backends.torch.program import Program, RowsDiverge, Trace
from litesplit.engine.runtime.backends.torch.tiers.cuda_graph import Columns, DeviceColumns
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import Launched, TieredTrace, stacked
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

    def run(self, batches: Sequence[Batch]) -> Work:
        by_shape: defaultdict[tuple[Shape, ...], deque[Batch]] = defaultdict(deque)
        for batch in batches:
            by_shape[tuple([batch.values[tensor].shape[1:] for tensor in self.piece.inputs])].append(batch)
        for shapes, waiting in by_shape.items():
            if waiting[0] is not batches[0]:
                yield PAUSE
            try:
                yield from self._run_within_memory(shapes, waiting)
            except (LitesplitError, MetNan) as error:
                self._fail(waiting, error)
            except TORCH_ERRORS as error:
                self.device.check_health()
                yield from self._fall_back(waiting, error)

    def _run_within_memory(self, shapes: tuple[Shape, ...], waiting: deque[Batch]) -> Work:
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
            rows = min(row_count(waiting), tiers.max_rows) if tiers else 1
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

    def _run_same_shape(self, shapes: tuple[Shape, ...], waiting: deque[Batch]) -> Work:
        """Runs some or all batches whose inputs have those shapes, and takes each off `waiting` once it has results."""
        trace = self._first_trace(shapes, waiting[0])
        # A GPU takes all chunks at once.
        chunks = _chunks(waiting, self.tiers[trace].max_rows, inf if self.device.graph_api else 1)
        if trace.resume_at is None and trace.selector.planned:
            deadline = min(batch.deadline for chunk in chunks for batch in chunk)
            for size in dict.fromkeys(map(row_count, chunks)):
                yield from trace.selector.preparing(size, deadline, waiting[0].is_trial)
        with self.device.computing(self.precision):
            collect_last, diverging = self._launch(trace, chunks, waiting)
        if collect_last:
            if self.device.graph_api:
                yield None
            collect_last()
        for single in _chunks(waiting, 1, diverging):
            yield PAUSE
            with self.device.computing(self.precision):
                self._run_with_host(single, waiting)
        if waiting:
            yield PAUSE

    def _first_trace(self, shapes: tuple[Shape, ...], batch: Batch) -> Trace:
        """The trace for inputs like the batch's, which also gets its tiers."""
        trace = self.program.first_trace(
            shapes, lambda: [x[0] for x in stacked(self._columns([batch.copy(0, 1)]), self.device.torch_device)]
        )
        if trace not in self.tiers:
            self.tiers[trace] = TieredTrace(trace.selector, self.is_quantized)
        return trace

    def _launch(
        self, trace: Trace, chunks: Sequence[list[Batch]], waiting: deque[Batch]
    ) -> tuple[Callable[[], None] | None, int]:
        """Launch the chunks, or only the first if the trace needs the host.

        Returns a function that waits for the last chunk, if that is still in flight, and how many rows must run singly.
        """
        if trace.resume_at is not None:
            try:
                self._run_with_host(chunks[0], waiting)
            except RowsDiverge:
                return None, row_count(chunks[0])
            return None, 0
        # Each chunk is launched before the one ahead of it is collected, so that copying overlaps computing.
        in_flight: deque[tuple[list[Batch], Launched]] = deque()
        for chunk in chunks:
            launched = self.tiers[trace].launch(self._columns(chunk), row_count(chunk), chunk[0].is_trial)
            in_flight.append((chunk, launched))
            if len(in_flight) > 1:
                self._collect(trace, *in_flight.popleft(), waiting)
        return partial(self._collect, trace, *in_flight.pop(), waiting), 0

    def _columns(self, chunk: Sequence[Batch]) -> Columns:
        columns = [[batch.values[tensor] for batch in chunk] for tensor in self.piece.inputs]
        if all(isinstance(piece, np.ndarray) for column in columns for piece in column):
            return [list(map(to_torch, column)) for column in columns]
        return DeviceColumns(on_device(column, self.device.torch_device) for column in columns)

    def _collect(self, trace: Trace, chunk: Sequence[Batch], launched: Launched, waiting: deque[Batch]) -> None:
        results = launched.collect()
        first_faults: dict[int, Exception] = {}
        if faults := trace.recording.faults:
            *results, flags = results
            first_faults = {row: faults[fault] for row, fault in reversed(flags.nonzero().tolist())}
        ran = self._partition_run(launched.tier, row_count(chunk), [launched.selection])
        self._deliver(chunk, results, ran, waiting, first_faults)

    def _fail(self, batches: Sequence[Batch], error: Exception) -> None:
        if isinstance(error, LitesplitError):
            for batch in batches:
                batch.error = error
        else:
            complete(self._run_on_litert(batches, f"A partition ran on LiteRT, because {error}.", has_nan=True))

    def _run_on_litert(self, batches: Sequence[Batch], note: str, has_nan: bool = False) -> Work:
        """Run the whole partition on LiteRT. Its reference kernels define what becomes of a NaN."""
        if has_nan not in self.fallbacks:
            model = self.program.model
            reference = (has_nan or self.precision is Precision.EXACT) and needs_reference(model, self.piece, has_nan)
            threads = 1 if has_nan else torch.get_num_threads()
            self.fallbacks[has_nan] = LiteRtSegment(model, self.piece, reference=reference, threads=threads)
        # A copy, since other rows may fall back for another cause during a pause.
        fallback = copy(self.fallbacks[has_nan])
        fallback.ran = litert_run(self.piece, note)
        return fallback.run(batches)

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
        self,
        chunk: Sequence[Batch],
        results: Sequence[torch.Tensor],
        ran: PartitionRun,
        waiting: deque[Batch],
        faults: Mapping[int, Exception] = {},
    ) -> None:
        """Give each batch its rows of the results. A row that has a fault is split off, and fails alone."""
        arrays = [to_numpy(result, dtype) for result, dtype in zip(results, self.output_types, strict=True)]
        for _ in chunk:
            waiting.popleft()
        start = 0
        for batch in chunk:
            cuts = [cut - start for row in faults if 0 <= row - start < batch.rows for cut in (row, row + 1)]
            for part in batch.split(cuts) if cuts else (batch,):
                if start in faults:
                    self._fail([part], copy(faults[start]))
                else:
                    for tensor, array in zip(self.piece.outputs, arrays, strict=True):
                        part.values[tensor] = array[start : start + part.rows]
                    part.ran.append(ran)
                start += part.rows

    def _run_with_host(self, chunk: Sequence[Batch], waiting: deque[Batch]) -> None:
        """Run a program that reads values on the host. Raises `RowsDiverge` where those differ among the rows."""
        used: set[Selection] = set()
        rows = row_count(chunk)
        try:
            inputs = stacked(self._columns(chunk), self.device.torch_device)
            results = self.program.run(inputs, rows, max(batch.deadline for batch in chunk), used, chunk[0].is_trial)
            ran = self._partition_run("eager", rows, used)
            self._deliver(chunk, [result.cpu() for result in results], ran, waiting)
        except (LitesplitError, MetNan) as error:
            self._fail([waiting.popleft() for _ in chunk], error)

    def _fall_back(self, batches: Sequence[Batch], error: Exception) -> Work:
        """Run on LiteRT the rows on which torch failed. Usually their shapes do not fit, and LiteRT names the node."""
        is_bug = not isinstance(error, Refused)
        cause = str(error).partition("\n")[0]
        cause = f"{type(error).__name__}: {cause}" if is_bug else cause
        waiting = [batch for batch in batches if not batch.error]
        yield from self._run_on_litert(waiting, f"A partition ran on LiteRT, as torch failed: {cause}")
        answered = [batch for batch in leaves(waiting) if not batch.error]
        if self.strict:
            for batch in answered:
                batch.error = TorchFailed(f"torch failed on a partition that LiteRT runs: {cause.rstrip('.')}.")
                batch.error.__cause__ = error
        elif is_bug and answered:
            log.error("torch failed on inputs that LiteRT runs, which is a bug in litesplit", exc_info=error)


def _chunks(waiting: deque[Batch], rows: int, most: float) -> list[list[Batch]]:
    """The first batches, in at most so many chunks of so many rows. They stay in `waiting`, split where need be."""
    chunks: list[list[Batch]] = []
    while waiting and len(chunks) < most:
        chunks.append(take_rows(waiting, rows))
    for chunk in reversed(chunks):
        waiting.extendleft(reversed(chunk))
    return chunks


class SuppressionSegment(TorchSegment):
    """A partition with an NMS operator. A sample whose boxes LiteRT must pick runs again with only that operator there.

    Ties are too common to give LiteRT the whole network.
    """

    def __init__(self, program: Program, strict: bool, split: Callable[[], Executable]) -> None:
        """`split` assembles the partition with its NMS operators on LiteRT."""
        super().__init__(program, strict)
        self.split = cache(split)

    def run(self, batches: Sequence[Batch]) -> Work:
        yield from super().run(batches)
        undecided = [batch for batch in leaves(batches) if isinstance(batch.error, QueueDecides)]
        # Copies, since an executable drops the inputs that it has used, and a later partition may need them.
        copies = {
            single: Batch(dict(single.values), deadline=single.deadline)
            for batch in undecided
            for single in batch.split(range(batch.rows))
        }
        if not copies:
            return
        yield PAUSE
        yield from self.split().run(list(copies.values()))
        for single, rerun in copies.items():
            note = f"A sample's boxes were picked on LiteRT, because {single.error}."
            single.error = rerun.error
            if not rerun.error:
                single.values.update((tensor, rerun.values[tensor]) for tensor in self.piece.outputs)
                single.ran.append(litert_run(self.piece, note))
