"""Running a stage at the fastest tier that has proved itself. Eager is the reference for the others."""

import logging
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import torch

from app.engine.precision import Precision
from app.engine.runtime import compiling
from app.engine.runtime.device import Device
from app.engine.runtime.stage import Stage
from app.engine.runtime.staging import Captured, Function

Columns = Sequence[Sequence[torch.Tensor]]
Collect = Callable[[], Sequence[torch.Tensor]]
MOST_ROWS = 256
# A shape must come back this often before it is worth a capture.
RUNS_BEFORE_CAPTURE = 3
_TOLERANCE = {Precision.EXACT: 1e-5, Precision.FAST: 2e-3, Precision.FP16: 5e-3}
log = logging.getLogger(__name__)


def bucket_for(rows: int) -> int:
    return 1 << (rows - 1).bit_length()


def agree(got: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor], tolerance: float) -> bool:
    """Integers must be equal. Floats may differ by the order of a sum, and NaN matches only NaN."""
    for ours, theirs in zip(got, wanted, strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return False
        if not (ours.is_floating_point() or ours.is_complex()):
            if not torch.equal(ours, theirs):
                return False
            continue
        finite = theirs[theirs.isfinite()].abs()
        scale = float(finite.max()) if finite.numel() else 0
        if not torch.allclose(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=True):
            return False
    return True


def stacked(columns: Columns, device: torch.device) -> list[torch.Tensor]:
    return [(torch.stack(tuple(column)) if len(column) > 1 else column[0][None]).to(device) for column in columns]


def _padded(columns: Columns, bucket: int) -> Columns:
    return [[*column, *[column[0]] * (bucket - len(column))] for column in columns]


class Tiers:
    def __init__(self, stage: Stage, device: Device, precision: Precision) -> None:
        self.stage, self.device, self.precision = stage, device, precision
        self.runs: Counter[int] = Counter()
        row_bytes = stage.peak_bytes + sum(prod(spec.shape) * spec.dtype.itemsize for spec in stage.inputs)
        self.most_rows = max(2, min(bucket_for(device.batch_bytes // max(row_bytes, 1) + 1) // 2, MOST_ROWS))
        # By bucket. None where compiling was tried in vain.
        self.compiled: dict[int, Function | None] = {}
        self.compiling: dict[int, tuple[compiling.Recipe, list[torch.Tensor]]] = {}
        # A graph holds the stage's weights, so it must leave the device's cache when the stage goes.
        self.token = object()
        weakref.finalize(self, _drop_graphs, device, self.token)

    def launch(self, columns: Columns, count: int) -> tuple[str, Collect]:
        """Start on `count` rows of each input. Gives the tier, and a function that waits for the results."""
        bucket, device = bucket_for(count), self.device
        key = self.token, bucket
        self.runs[bucket] += 1
        is_hot = len(self.stage) and (key in device.graphs.entries or self.runs[bucket] >= RUNS_BEFORE_CAPTURE)
        if is_hot and device.compiler and bucket not in self.compiled:
            self._advance_compiling(device.compiler, bucket, columns)
        compiled = self.compiled.get(bucket)
        if is_hot and device.replayer:
            # The count starts again, so that graphs which evict each other are not captured on every run.
            self.runs[bucket] = 0
            if captured := device.graphs.get(key, lambda: self._capture(bucket, columns, count)):
                return "compiled" if compiled else "graph", captured.launch(columns, count)
        if compiled:
            padded = compiled(*self._whole_bucket(columns, bucket))
            return "compiled", lambda: [result[:count].cpu() for result in padded]
        results = self.stage.mapped(count, *stacked(columns, device.torch_device))
        return "eager", lambda: [result.cpu() for result in results]

    def _whole_bucket(self, columns: Columns, bucket: int) -> list[torch.Tensor]:
        """Compiled code trusts its inputs' strides."""
        return [
            torch.stack(tuple(column)).contiguous().to(self.device.torch_device) for column in _padded(columns, bucket)
        ]

    def _tolerance(self, bucket: int) -> float:
        """A compiler also reorders sums, and keeps more bits between the operators that it fuses."""
        return _TOLERANCE[self.precision] * (10 if self.compiled.get(bucket) else 1)

    def _advance_compiling(self, compiler: compiling.Compiler, bucket: int, columns: Columns) -> None:
        """The compiler sees only zeros, so the request at hand is a fresh input to check its work on."""
        try:
            if bucket not in self.compiling:
                with self.device.preparing():
                    inputs = self._whole_bucket(columns, bucket)
                    self.compiling[bucket] = compiling.export(
                        self.stage, inputs, self.precision, self.device.description
                    )
            recipe, constants = self.compiling[bucket]
            if not (path := compiler.poll(recipe)):
                return
            with self.device.preparing():
                inputs = self._whole_bucket(columns, bucket)
                compiled = self.compiled[bucket] = compiling.load(path, constants)
                if not agree(compiled(*inputs), self.stage.mapped(bucket, *inputs), self._tolerance(bucket)):
                    raise compiling.CompilingFailed("it gave other results")
            self.device.graphs.entries.pop((self.token, bucket), None)
        except Exception as error:
            self.device.check_health()
            self.compiled[bucket] = None
            log.warning("A partition is not compiled at batch size %d: %s", bucket, error)
        self.compiling.pop(bucket, None)

    def _capture(self, bucket: int, columns: Columns, count: int) -> Captured | None:
        """As with compiling, the request at hand is a fresh input."""
        assert self.device.replayer
        eager = partial(self.stage.mapped, bucket)
        function = self.compiled.get(bucket) or eager
        try:
            with self.device.preparing():
                captured = Captured(self.device.replayer, function, self.stage.inputs, self.stage.outputs, bucket)
                replayed = captured.launch(columns, count)()
                wanted = [result[:count].cpu() for result in eager(*captured.inputs)]
        except RuntimeError as error:
            self.device.check_health()
            log.warning("A partition is not captured at batch size %d, as that failed: %s", bucket, error)
            return None
        if not agree(replayed, wanted, self._tolerance(bucket)):
            log.warning("A partition is not captured at batch size %d, as its graph gave other results", bucket)
            return None
        return captured


def _drop_graphs(device: Device, token: object) -> None:
    for bucket in range(MOST_ROWS.bit_length()):
        device.graphs.entries.pop((token, 1 << bucket), None)
