"""Running a trace at the fastest tier that has matched eager execution."""

import logging
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from litesplit.engine.options import Precision
from litesplit.engine.runtime.backends.batch import MAX_ROWS
from litesplit.engine.runtime.backends.torch.agreement import agree, agree_up_to_rounding
from litesplit.engine.runtime.backends.torch.own_kernels.selection import KernelSelector, Selection
from litesplit.engine.runtime.backends.torch.tiers import compiling
from litesplit.engine.runtime.backends.torch.tiers.cuda_graph import CapturedGraph, Columns, StageFunction
from litesplit.engine.runtime.backends.torch.tracing.recording import Stage, bucket_for
from litesplit.engine.tensors.tolerances import TOLERANCES

# A shape must come back this often before it is worth a capture.
RUNS_BEFORE_CAPTURE = 3
# After memory has run out, so many batches must fit before they are allowed to double again.
RUNS_BEFORE_GROWING = 100
log = logging.getLogger(__name__)


class Launched(NamedTuple):
    tier: str
    selection: Selection
    # Waits for the results.
    collect: Callable[[], Sequence[torch.Tensor]]


def stacked(columns: Columns, device: torch.device) -> list[torch.Tensor]:
    return [(torch.cat(tuple(column)) if len(column) > 1 else column[0]).contiguous().to(device) for column in columns]


class TieredTrace:
    def __init__(self, selector: KernelSelector, is_quantized: bool) -> None:
        """`is_quantized` says that some of the trace's tensors are quantised."""
        self.selector = selector
        self.is_quantized = is_quantized
        self.device = device = selector.device
        self.recording = selector.recording
        self.precision = selector.precision
        self.runs: Counter[int] = Counter()
        row_bytes = selector.planned_stage.peak_bytes + sum(spec.nbytes for spec in self.recording.inputs)
        fitting = min(device.batch_bytes // max(row_bytes, 1), selector.max_rows, MAX_ROWS)
        self.max_rows = self._estimated_rows = max(2, bucket_for(fitting + 1) // 2)
        self._runs_since_shrinking = 0
        # By bucket, the stage that its tiers were made from.
        self.stages: dict[int, Stage] = {}
        # By bucket. None where compiling failed.
        self.compiled: dict[int, StageFunction | None] = {}
        self.compiling: dict[int, tuple[compiling.CompileJob, list[torch.Tensor]]] = {}
        # Its part of the key of each of its graphs in the device's cache.
        self._owner: weakref.ref[object] = weakref.ref(self)

    def shrink(self, rows: int) -> None:
        """Halve the batch limit, after memory ran out at `rows`."""
        self.max_rows = max(bucket_for(rows) // 2, 1)
        self._runs_since_shrinking = 0

    def launch(self, columns: Columns, count: int, is_trial: bool = False) -> Launched:
        """Start on `count` rows of each input, with the kernels that the selector has prepared so far."""
        self._runs_since_shrinking += 1
        if self._runs_since_shrinking > RUNS_BEFORE_GROWING:
            self.max_rows = min(2 * self.max_rows, self._estimated_rows)
            self._runs_since_shrinking = 0
        bucket = bucket_for(count)
        device = self.device
        selection = self.selector.best_so_far(count)
        stage, key = selection.stage, (self._owner, bucket)
        if self.stages.get(bucket) is not stage:
            self._start_over(bucket, stage)
        self.runs[bucket] += selection.is_final
        if self.selector.needs_check(selection, count, is_trial):
            return self._run_eagerly(selection, columns, count, is_trial)
        is_hot = len(stage) and (key in device.graphs or self.runs[bucket] >= RUNS_BEFORE_CAPTURE)
        if is_hot and device.compiler and bucket not in self.compiled:
            self._advance_compiling(device.compiler, stage, bucket, columns)
        compiled = self.compiled.get(bucket)
        if is_hot and device.graph_api:
            # The count starts again, so that graphs which evict each other are not captured on every run.
            self.runs[bucket] = 0
            if captured := self._graph(stage, bucket, columns, count):
                return Launched("compiled" if compiled else "graph", selection, captured.launch(columns, count))
        if compiled:
            padded = compiled(*self._padded_inputs(columns, bucket))
            return Launched("compiled", selection, lambda: [result[:count].cpu() for result in padded])
        return self._run_eagerly(selection, columns, count, is_trial)

    def _run_eagerly(self, selection: Selection, columns: Columns, count: int, is_trial: bool) -> Launched:
        selection, results = self.selector.run(selection, count, stacked(columns, self.device.torch_device), is_trial)
        return Launched("eager", selection, lambda: [result.cpu() for result in results])

    def _start_over(self, bucket: int, stage: Stage) -> None:
        """Forget the tiers of the bucket's last stage, which may hold a kernel that has since been dropped."""
        self.stages[bucket] = stage
        self.runs[bucket] = 0
        self.compiled.pop(bucket, None)
        self.compiling.pop(bucket, None)
        self.device.graphs.pop((self._owner, bucket), None)

    def _padded_inputs(self, columns: Columns, bucket: int) -> list[torch.Tensor]:
        """The inputs, padded to the bucket and contiguous, since compiled code does not check strides."""
        padded = [[*column, *[column[0][:1]] * (bucket - sum(map(len, column)))] for column in columns]
        # A copy even of one piece, whose memory compiled code takes to be aligned.
        return [torch.cat(column).contiguous().to(self.device.torch_device) for column in padded]

    def _agree(self, got: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor], bucket: int) -> bool:
        tolerances = TOLERANCES[self.precision]
        tolerance = tolerances.recompiled if self.compiled.get(bucket) else tolerances.replayed
        if self.precision is Precision.EXACT:
            return agree(got, wanted, tolerance)
        # Whether a request fails is never a matter of rounding.
        values = len(wanted) - bool(self.recording.faults)
        faults_agree = agree(got[values:], wanted[values:], 0)
        return faults_agree and agree_up_to_rounding(got[:values], wanted[:values], tolerance, self.is_quantized)

    def _advance_compiling(self, compiler: compiling.Compiler, stage: Stage, bucket: int, columns: Columns) -> None:
        """Start or poll the compile job, and check its result on this request, as the compiler saw only zeros."""
        try:
            if bucket not in self.compiling:
                with self.device.preparing():
                    inputs = self._padded_inputs(columns, bucket)
                    self.compiling[bucket] = compiling.export(stage, inputs, self.precision, self.device.description)
            job, constants = self.compiling[bucket]
            if not (path := compiler.poll(job)):
                return
            with self.device.preparing():
                inputs = self._padded_inputs(columns, bucket)
                compiled = self.compiled[bucket] = compiling.load(path, constants)
                if not self._agree(compiled(*inputs), stage.mapped(bucket, *inputs), bucket):
                    raise compiling.CompilingFailed("it gave other results")
            self.device.graphs.pop((self._owner, bucket), None)
        except torch.OutOfMemoryError:
            self.compiled.pop(bucket, None)
            raise
        except Exception as error:
            self.device.check_health()
            self.compiled[bucket] = None
            log.warning("A partition is not compiled at batch size %d: %s", bucket, error)
        self.compiling.pop(bucket, None)

    def _graph(self, stage: Stage, bucket: int, columns: Columns, count: int) -> CapturedGraph | None:
        graphs, key = self.device.graphs, (self._owner, bucket)
        try:
            if key not in graphs:
                self.device.drop_orphaned_graphs()
                graphs[key] = self._capture(stage, bucket, columns, count)
            return graphs[key]
        except torch.OutOfMemoryError:
            log.warning("A partition is not captured at batch size %d for now, as the GPU's memory ran out", bucket)
        self.device.release_memory()
        return None

    def _capture(self, stage: Stage, bucket: int, columns: Columns, count: int) -> CapturedGraph | None:
        """Capture the stage and check it on this request. None means that it failed and should not be retried."""
        assert self.device.graph_api
        eager = partial(stage.mapped, bucket)
        try:
            with self.device.preparing():
                captured = CapturedGraph(
                    graph_api=self.device.graph_api,
                    function=self.compiled.get(bucket) or eager,
                    inputs=self.recording.inputs,
                    outputs=self.recording.outputs,
                    rows=bucket,
                )
                replayed = captured.launch(columns, count)()
                wanted = [result[:count].cpu() for result in eager(*captured.inputs)]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.device.check_health()
            log.warning("A partition is not captured at batch size %d, as that failed: %s", bucket, error)
            return None
        if not self._agree(replayed, wanted, bucket):
            log.warning("A partition is not captured at batch size %d, as its graph gave other results", bucket)
            return None
        return captured
