"""Choosing which of a recording's launches are used: each is tuned, and dropped unless it matches its torch steps."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from math import inf
from typing import NamedTuple

import torch
from torch._C._functorch import is_functorch_wrapped_tensor

from litesplit.engine.options import Precision
from litesplit.engine.runtime.backends.executable import PAUSE, WAIT, Work, complete
from litesplit.engine.runtime.backends.torch.device import Device
from litesplit.engine.runtime.backends.torch.own_kernels.backlog import POLL_SECONDS
from litesplit.engine.runtime.backends.torch.own_kernels.checking import KernelChecker, Tensors
from litesplit.engine.runtime.backends.torch.own_kernels.planning import PlannedLaunch, plan_launches
from litesplit.engine.runtime.backends.torch.own_kernels.toolchain import OwnKernels
from litesplit.engine.runtime.backends.torch.tracing.recording import Recording, Stage, bucket_for
from litesplit.engine.runtime.kernels.launch import MAX_ELEMENTS
from litesplit.engine.runtime.kernels.spec import Tile

log = logging.getLogger(__name__)
_COMPILED_TOGETHER = 8
_PENDING = "Some of litesplit's own kernels are not compiled yet, so torch computed their nodes."
ChosenTiles = tuple[tuple[PlannedLaunch, Tile], ...]


class Selection(NamedTuple):
    stage: Stage
    # Why nodes that have a kernel of ours are left to torch.
    note: str | None = None
    # False while it stands in for a stage that is still to be prepared.
    is_final: bool = True


class KernelSelector:
    def __init__(self, recording: Recording, device: Device, precision: Precision, runs_to_wait: int = 0) -> None:
        """`runs_to_wait` delays compiling, which is for one shape only, in case that shape does not come back."""
        self.recording = recording
        self.device = device
        self.precision = precision
        self.runs_to_wait = runs_to_wait
        self.checker = KernelChecker(recording, device, precision)
        self.planned = list(filter(self.checker.has_room_for, plan_launches(recording)))
        self.dropped: dict[PlannedLaunch, str] = {}
        # By bucket.
        self.tiles: defaultdict[int, dict[PlannedLaunch, Tile]] = defaultdict(dict)
        self._final: dict[int, Selection] = {}
        self._compiled: set[tuple[PlannedLaunch, int]] = set()
        # Buckets that have chosen the same tiles share a stage.
        self._stages: dict[ChosenTiles, Stage] = {}
        self._tiles_of: dict[Stage, ChosenTiles] = {}
        # The stages that have matched the torch steps, each with whether it ran on several rows, and on a trial's.
        self._matched: set[tuple[Stage, bool, bool]] = set()

    @cached_property
    def torch_stage(self) -> Stage:
        return self.recording.stage(keeps_constants=not self.planned)

    @cached_property
    def planned_stage(self) -> Stage:
        """The stage with every planned kernel in it. It is unchecked, so use it only for estimates."""
        steps = [planned.step(planned.launch.kernel.tiles()[0]) for planned in self.planned]
        return self.recording.stage(steps) if steps else self.torch_stage

    @property
    def max_rows(self) -> int:
        return MAX_ELEMENTS // max((planned.elements for planned in self.planned), default=1)

    def select(self, rows: int, deadline: float = inf) -> Selection:
        """The stage for that many rows, after `preparing` without its pauses."""
        complete(self.preparing(rows, deadline))
        return self.best_so_far(rows)

    def preparing(self, rows: int, deadline: float = inf, is_trial: bool = False) -> Work:
        """Work that prepares the kernels for that many rows, for at most half the time to `deadline`.

        Where the device has a backlog, a request with a deadline leaves them to that, and waits for nothing.
        """
        bucket = bucket_for(rows)
        backlog = self.device.backlog
        if self.is_prepared(bucket):
            return
        if self.runs_to_wait:
            self.runs_to_wait -= 1
            return
        stop = (time.monotonic() + deadline) / 2
        # Once one of its partitions has run out of time, a trial keeps the rest for running.
        if backlog is None or deadline == inf or (is_trial and not backlog.has_work_for(self.recording.weights)):
            while not self.is_prepared(bucket) and time.monotonic() < stop:
                yield PAUSE if self.advance(bucket, POLL_SECONDS) else WAIT
        if backlog is not None and not self.is_prepared(bucket):
            backlog.add(self, bucket)

    def is_prepared(self, bucket: int) -> bool:
        return len(self.tiles.get(bucket, ())) + len(self.dropped) == len(self.planned)

    def best_so_far(self, rows: int) -> Selection:
        """The stage for that many rows if it is prepared, or else the nearest bucket's, or else the torch steps."""
        if not self.planned:
            return Selection(self.torch_stage)
        if (bucket := bucket_for(rows)) in self._final:
            return self._final[bucket]
        if self.is_prepared(bucket):
            self._final[bucket] = Selection(self._stage(bucket), self._note)
            return self._final[bucket]
        # A binary takes any number of rows, so another bucket's tiles are as right as this one's.
        if prepared := [other for other in self.tiles if self.is_prepared(other)]:
            nearest = min(prepared, key=lambda other: abs(other.bit_length() - bucket.bit_length()))
            return Selection(self._stage(nearest), self._note, is_final=False)
        return Selection(self.checker.torch_stage, " ".join(filter(None, (self._note, _PENDING))), is_final=False)

    @property
    def _note(self) -> str | None:
        return next(iter(self.dropped.values()), None)

    def _stage(self, bucket: int) -> Stage:
        if (tiles := tuple(self.tiles.get(bucket, {}).items())) not in self._stages:
            stage = self.recording.stage(planned.step(tile) for planned, tile in tiles).load()
            self._stages[tiles], self._tiles_of[stage] = stage, tiles
        return self._stages[tiles]

    def needs_check(self, selection: Selection, rows: int, is_trial: bool) -> bool:
        """Whether the stage has yet to match the torch steps on such a batch. A trial does not vouch for a request."""
        return bool(selection.stage.fused) and (selection.stage, rows > 1, is_trial) not in self._matched

    def run(self, selection: Selection, rows: int, inputs: Tensors, is_trial: bool) -> tuple[Selection, Tensors]:
        """Run eagerly, and return what gave the results. That is torch, if the stage fails its first check."""
        stage = selection.stage
        if not (selection.is_final or stage.fused):
            return selection, self.checker.run_within_memory(stage, rows, inputs)
        results = stage.mapped(rows, *inputs)
        # Within a caller's own `vmap` no value can be read, so the check is left to a later run.
        if not self.needs_check(selection, rows, is_trial) or any(map(is_functorch_wrapped_tensor, inputs)):
            return selection, results
        with self.device.preparing():
            faulty = self.checker.faulty_launches(dict(self._tiles_of[stage]), rows, inputs, results)
        if not faulty:
            self._matched |= {(stage, rows > 1, is_trial), (stage, rows > 1, True)}
            return selection, results
        self._drop(faulty, "gave other results on a request")
        torch_steps = Selection(self.checker.torch_stage, self.dropped[faulty[0]], is_final=False)
        return self.run(torch_steps, rows, inputs, is_trial)

    def advance(self, bucket: int, seconds: float) -> bool:
        """Tune and check one more launch, or return False if its binaries are not ready within so many seconds."""
        kernels = self.device.kernels
        tiles = self.tiles[bucket]
        assert kernels
        pending = [planned for planned in self.planned if planned not in tiles and planned not in self.dropped]
        if not pending:
            return True
        self.device.progress()
        try:
            with self.device.computing(self.precision):
                if not self._compile(kernels, pending[:_COMPILED_TOGETHER], bucket, seconds):
                    return False
                with self.device.preparing():
                    problem = self._tune_and_check(kernels, pending[0], bucket)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            self.device.check_health()
            problem = f"failed ({_cause(error)})"
        if problem:
            self._drop(pending[:1], problem)
        return True

    def _compile(self, kernels: OwnKernels, launches: Sequence[PlannedLaunch], bucket: int, seconds: float) -> bool:
        """Have the launches compiled, and return whether the first is."""
        if kernels.compiler:
            return kernels.poll([planned.launch for planned in launches], bucket, seconds)
        if (launches[0], bucket) not in self._compiled:
            with self.device.preparing():
                kernels.compile((planned.launch for planned in launches), bucket)
            self._compiled.update((planned, bucket) for planned in launches)
        return True

    def _tune_and_check(self, kernels: OwnKernels, planned: PlannedLaunch, bucket: int) -> str | None:
        """Give the launch its tile, or return what is wrong with it."""
        launch, tiles = planned.launch, kernels.candidates(planned.launch, bucket)
        if blame := kernels.blame(launch, tiles):
            return blame
        tile = tiles[0] if len(tiles) == 1 else self._fastest(kernels, planned, tiles, bucket)

        def run(rows: int, tensors: Tensors) -> torch.Tensor:
            with kernels.trying(launch, tile, self.device.check_health):
                return launch.run(kernels.tile_to_check(launch, tile, rows), rows, tensors)

        if (key := kernels.key(launch, kernels.tile_to_check(launch, tile, 1), self.precision)) not in kernels.matched:
            if not self.checker.launch_matches(planned, run):
                return "gave other results"
            kernels.matched.add(key)
        self.tiles[bucket][planned] = tile
        return None

    def _fastest(self, kernels: OwnKernels, planned: PlannedLaunch, tiles: Sequence[Tile], bucket: int) -> Tile:
        if not (timer := kernels.timer):
            return tiles[0]
        launch = planned.launch
        tensors = self.checker.example_arguments(planned, bucket)

        def seconds(tile: Tile) -> float:
            with kernels.trying(launch, tile, self.device.check_health):
                return timer(partial(launch.run, tile, bucket, tensors))

        kernels.save_tile(launch, bucket, best := min(tiles, key=seconds))
        return best

    def _drop(self, launches: Sequence[PlannedLaunch], problem: str) -> None:
        assert self.device.kernels
        self.device.kernels.dropped += len(launches)
        others = f", or one of {len(launches) - 1} more in its partition," if len(launches) > 1 else ""
        note = f"litesplit's own kernel for {launches[0]}{others} {problem}, so torch computes that."
        log.warning("%s", note)
        self.dropped.update(dict.fromkeys(launches, note))
        for tiles in self.tiles.values():
            for planned in launches:
                tiles.pop(planned, None)
        for stale in self._final, self._stages, self._tiles_of, self._matched:
            stale.clear()


def _cause(error: Exception) -> str:
    """The error's type and last line. Triton's errors quote the source first, and end with the cause."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[-1][:200] if lines else 'no message'}"
