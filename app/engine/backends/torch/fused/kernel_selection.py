"""Choosing which of a recording's launches are used: each is tuned, and dropped unless it matches its torch steps."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from math import inf
from typing import NamedTuple

import torch

from litesplit.engine.backends.torch.agreement import agree
from litesplit.engine.backends.torch.device import Device
from litesplit.engine.backends.torch.fused.launch_planning import PlannedLaunch, plan_launches
from litesplit.engine.backends.torch.fused.own_kernels import OwnKernels
from litesplit.engine.backends.torch.tracing.recording import Recording
from litesplit.engine.backends.torch.tracing.stage import Spec, Stage, bucket_for
from litesplit.engine.kernels.launch import MAX_ELEMENTS
from litesplit.engine.kernels.spec import Tile
from litesplit.engine.precision import Precision
from litesplit.engine.tolerances import TOLERANCES

log = logging.getLogger(__name__)
_COMPILED_TOGETHER = 8
# The batch size of a check. A larger batch would cost the torch steps gigabytes.
_CHECKED_ROWS = 2
_PENDING = "Some of litesplit's own kernels are not compiled yet, so torch computed their nodes."


class Selection(NamedTuple):
    stage: Stage
    # Why nodes that have a kernel of ours are left to torch.
    note: str | None = None
    # False while kernels are still to be tried.
    is_final: bool = True


class KernelSelector:
    def __init__(self, recording: Recording, device: Device, precision: Precision, runs_to_wait: int = 0) -> None:
        """`runs_to_wait` delays compiling, which is for one shape only, in case that shape does not come back."""
        self.recording, self.device, self.precision, self.runs_to_wait = recording, device, precision, runs_to_wait
        self.planned = plan_launches(recording)
        self.dropped: dict[PlannedLaunch, str] = {}
        self._matched: set[tuple[PlannedLaunch, Tile, int]] = set()
        # By bucket.
        self.tiles: defaultdict[int, dict[PlannedLaunch, Tile]] = defaultdict(dict)
        self._final: dict[int, Selection] = {}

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
        """The stage for that many rows. Spends about half the time to `deadline` on kernels, and resumes next call."""
        if not self.planned:
            return Selection(self.torch_stage)
        if (bucket := bucket_for(rows)) in self._final:
            return self._final[bucket]
        tiles, stop = self.tiles[bucket], (time.monotonic() + deadline) / 2
        self.runs_to_wait -= 1
        while (waiting := self._pending(bucket)) and self.runs_to_wait < 0 and time.monotonic() < stop:
            with self.device.preparing():
                self._tune_and_check(waiting[:_COMPILED_TOGETHER], bucket)
        stage = self.recording.stage((planned.step(tile) for planned, tile in tiles.items()), not waiting).load()
        notes = [note for planned, note in self.dropped.items() if planned not in tiles][:1] + [_PENDING] * bool(
            waiting
        )
        selection = Selection(stage, " ".join(notes) or None, not waiting)
        if selection.is_final:
            self._final[bucket] = selection
        return selection

    def _pending(self, bucket: int) -> list[PlannedLaunch]:
        return [
            planned for planned in self.planned if planned not in self.tiles[bucket] and planned not in self.dropped
        ]

    def _tune_and_check(self, launches: Sequence[PlannedLaunch], bucket: int) -> None:
        kernels = self.device.kernels
        assert kernels
        is_compiled = False
        for planned in launches:
            try:
                if not is_compiled:
                    kernels.compile((each.launch for each in launches), bucket)
                    is_compiled = True
                tile = self._fastest_tile(kernels, planned, bucket)
                problem = None if self._matches(planned, tile, min(bucket, _CHECKED_ROWS)) else "gave other results"
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:
                self.device.check_health()
                problem = f"failed ({_cause(error)})"
            if problem:
                kernels.dropped += 1
                self.dropped[planned] = f"litesplit's own kernel for {planned} {problem}, so torch computes that."
                log.warning("%s", self.dropped[planned])
            else:
                self.tiles[bucket][planned] = tile

    def _fastest_tile(self, kernels: OwnKernels, planned: PlannedLaunch, bucket: int) -> Tile:
        launch, tiles, timer = planned.launch, kernels.candidates(planned.launch, bucket), kernels.timer
        if len(tiles) == 1 or not timer:
            return tiles[0]
        tensors = self.example_arguments(planned, bucket)
        best = min(tiles, key=lambda tile: timer(partial(launch.run, tile, bucket, tensors)))
        kernels.save_tile(launch, bucket, best)
        return best

    def example_arguments(self, planned: PlannedLaunch, rows: int) -> list[torch.Tensor]:
        return self._arguments(planned, self._random_inputs(planned, 1), rows)

    def _matches(self, planned: PlannedLaunch, tile: Tile, rows: int) -> bool:
        """Whether the launch agrees with its torch steps on random inputs, which cover more than a request might."""
        if (planned, tile, rows) not in self._matched:
            inputs = self._random_inputs(planned, rows)
            wanted = self.recording.part(list(inputs), planned.result).mapped(rows, *inputs.values())
            got = planned.launch.run(tile, rows, self._arguments(planned, inputs, rows))
            if not agree([got], wanted, TOLERANCES[self.precision].recompiled):
                return False
            self._matched.add((planned, tile, rows))
        return True

    def _random_inputs(self, planned: PlannedLaunch, rows: int) -> dict[int, torch.Tensor]:
        recording, generator = self.recording, torch.Generator().manual_seed(0)
        is_exact = not planned.launch.dtype.is_floating_point
        return {
            slot: _random(recording.spec(slot), rows, generator, is_exact).to(self.device.torch_device)
            for slot in planned.reads
            if slot not in recording.constants
        }

    def _arguments(self, planned: PlannedLaunch, inputs: dict[int, torch.Tensor], rows: int) -> list[torch.Tensor]:
        weights, constants = self.recording.weights, self.recording.constants
        return [
            (
                inputs[slot].expand(rows, *inputs[slot].shape[1:])
                if slot in inputs
                else weights.copy_to_device(constants[slot])
            ).contiguous()
            for slot in planned.reads
        ]


def _random(spec: Spec, rows: int, generator: torch.Generator, wide_range: bool) -> torch.Tensor:
    """A random tensor. Floats that will be quantised need a `wide_range` to reach every code, whatever the scale."""
    shape = rows, *spec.shape
    if not spec.dtype.is_floating_point:
        return torch.randint(-256, 256, shape, generator=generator).to(spec.dtype)
    exponents = torch.randint(-8, 9, shape, generator=generator) if wide_range else 0
    return (torch.randn(shape, generator=generator) * 2.0**exponents).to(spec.dtype)


def _cause(error: Exception) -> str:
    """The error's type and last line. Triton's errors quote the source first, and end with the cause."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[-1][:200] if lines else 'no message'}"
