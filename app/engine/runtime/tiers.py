"""Running a stage at the fastest tier that has proved itself. Eager is the reference for the others."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import torch

from app.engine.precision import Precision
from app.engine.runtime.device import Device
from app.engine.runtime.stage import Stage
from app.engine.runtime.staging import Captured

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


class Tiers:
    def __init__(self, stage: Stage, device: Device, precision: Precision) -> None:
        self.stage, self.device, self.precision = stage, device, precision
        self.runs: Counter[int] = Counter()
        row_bytes = stage.peak_bytes + sum(prod(spec.shape) * spec.dtype.itemsize for spec in stage.inputs)
        self.most_rows = max(2, min(bucket_for(device.batch_bytes // max(row_bytes, 1) + 1) // 2, MOST_ROWS))

    def launch(self, columns: Columns, count: int) -> tuple[str, Collect]:
        """Start on `count` rows of each input. Gives the tier, and a function that waits for the results."""
        bucket = bucket_for(count)
        is_captured = (self, bucket) in self.device.graphs.entries
        self.runs[bucket] += 1
        if self.device.replayer and len(self.stage) and (is_captured or self.runs[bucket] >= RUNS_BEFORE_CAPTURE):
            # The count starts again, so that graphs which evict each other are not captured on every run.
            self.runs[bucket] = 0
            captured = self.device.graphs.get((self, bucket), lambda: self._capture(bucket, columns, count))
            if captured:
                return "graph", captured.launch(columns, count)
        results = self.stage.mapped(count, *stacked(columns, self.device.torch_device))
        return "eager", lambda: [result.cpu() for result in results]

    def _capture(self, bucket: int, columns: Columns, count: int) -> Captured | None:
        """The capture sees only zeros, so the request at hand is a fresh input to check it on."""
        assert self.device.replayer
        eager = partial(self.stage.mapped, bucket)
        try:
            captured = Captured(self.device.replayer, eager, self.stage.inputs, self.stage.outputs, bucket)
            replayed = captured.launch(columns, count)()
            wanted = [result[:count].cpu() for result in eager(*captured.inputs)]
        except RuntimeError as error:
            self.device.check_health()
            log.warning("A partition stays eager at batch size %d, as capturing it failed: %s", bucket, error)
            return None
        if not agree(replayed, wanted, _TOLERANCE[self.precision]):
            log.warning("A partition stays eager at batch size %d, as its captured graph gave other results", bucket)
            return None
        return captured
