"""The kernels that requests have gone without, which a worker prepares between its other work."""

import logging
import time
from typing import Protocol
from weakref import ref

import torch

from litesplit.engine.runtime.backends.executable import PAUSE, WAIT, Work
from litesplit.engine.runtime.backends.torch.tracing.recording import Recording, Weights

log = logging.getLogger(__name__)
# How long a thread with nothing else to do waits for the compiler, before it looks for other work again.
POLL_SECONDS = 0.002
# A busy worker serves for this many times as long as a step took, and for at least this long, before the next.
_SERVING_FACTOR, _LEAST_SERVING_SECONDS = 3, 0.005


class Preparation(Protocol):
    recording: Recording

    def is_prepared(self, bucket: int) -> bool: ...

    def advance(self, bucket: int, seconds: float) -> bool:
        """Prepare one more launch, or return False if its binaries are not ready within so many seconds."""


class Backlog:
    def __init__(self) -> None:
        # In the order of their turns. A model that is unloaded leaves by itself.
        self._waiting: dict[tuple[ref[Preparation], int], None] = {}
        self._next_turn = 0.0

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, preparation: Preparation, bucket: int) -> None:
        self._waiting[ref(preparation), bucket] = None

    def take_turn(self, is_idle: bool) -> None:
        """Take one step, unless there are requests and they have not had their share of the time since the last."""
        if self._waiting and ((start := time.monotonic()) >= self._next_turn or is_idle):
            self._advance(POLL_SECONDS if is_idle else 0)
            now = time.monotonic()
            self._next_turn = now + max(_SERVING_FACTOR * (now - start), _LEAST_SERVING_SECONDS)

    def has_work_for(self, weights: Weights) -> bool:
        """Whether kernels of the model with those weights are still to be prepared."""
        return any((each := reference()) and each.recording.weights is weights for reference, _ in self._waiting)

    def finishing(self, weights: Weights) -> Work:
        """Work that takes steps until all kernels of the model with those weights are prepared."""
        while self.has_work_for(weights):
            yield PAUSE if self._advance(POLL_SECONDS) else WAIT

    def _advance(self, seconds: float) -> bool:
        reference, bucket = entry = next(iter(self._waiting))
        del self._waiting[entry]
        if not (preparation := reference()):
            return True
        try:
            has_advanced = preparation.advance(bucket, seconds)
        except torch.OutOfMemoryError:
            log.warning("Kernels are not tuned at batch size %d for now, as the GPU's memory ran out", bucket)
            return True
        if not preparation.is_prepared(bucket):
            self._waiting[entry] = None
        return has_advanced
