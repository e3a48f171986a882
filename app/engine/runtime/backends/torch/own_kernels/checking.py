"""Checking our own kernels against their torch steps: one launch on made-up inputs, and a whole stage on a request."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch.utils._pytree import tree_leaves

from litesplit.engine.options import Precision
from litesplit.engine.runtime.backends.torch.agreement import agree, largest_finite
from litesplit.engine.runtime.backends.torch.device import Device
from litesplit.engine.runtime.backends.torch.own_kernels.planning import PlannedLaunch
from litesplit.engine.runtime.backends.torch.tracing.recording import Recording, Spec, Stage, Step
from litesplit.engine.runtime.kernels.launch import MAX_ELEMENTS
from litesplit.engine.runtime.kernels.spec import Tile
from litesplit.engine.tensors.tolerances import TOLERANCES

Tensors = Sequence[torch.Tensor]
Tiles = Mapping[PlannedLaunch, Tile]
PATTERNS = 7
# Wider integers are indices and the like, which the steps before a kernel may have bounded.
_WIDE_INTEGERS = -256, 255
# The powers of two that floats are spread over, so that they reach every code whatever the scale.
_EXPONENTS = -8, 8
# The rows of a batch that the torch steps compute again, from its first to its last.
_COMPARED_ROWS = 4
# A launch's check holds its tensors about this often: each pattern, both answers to it, and their differences.
_COPIES_IN_A_CHECK = 6 * PATTERNS
# The share of a GPU's memory that one check may take.
_MEMORY_SHARE = 0.25


def patterns(specs: Sequence[Spec], will_be_quantized: bool = False, seed: int = 0) -> list[torch.Tensor]:
    """For each tensor, `PATTERNS` rows on torch's default device.

    They hold random values from the whole range, from its bottom and from its top, the lowest value, the highest,
    and each of those two on a border around the other. Neighbouring tensors have opposite borders. Uniformly random
    codes would hide many faults: a window of them nearly always holds a large one, whatever its padding reads as.
    """
    generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
    stacks = []
    for position, spec in enumerate(specs):
        ends = _ends(spec.dtype, will_be_quantized)
        lowest, highest = (torch.full(spec.shape, end, dtype=spec.dtype) for end in ends)
        border = _border(spec.shape) ^ bool(position % 2)
        drawn = _random_rows(spec, generator, will_be_quantized)
        stacks.append(torch.stack([*drawn, lowest, highest, *(highest.where(x, lowest) for x in (border, ~border))]))
    return stacks


def _ends(dtype: torch.dtype, will_be_quantized: bool) -> tuple[int, int]:
    if dtype.is_floating_point:
        size = 1 << _EXPONENTS[1] if will_be_quantized else 1
        return -size, size
    if dtype is torch.bool:
        return 0, 1
    return (torch.iinfo(dtype).min, torch.iinfo(dtype).max) if dtype.itemsize == 1 else _WIDE_INTEGERS


def _random_rows(spec: Spec, generator: torch.Generator, will_be_quantized: bool) -> list[torch.Tensor]:
    def integers(lowest: int, highest: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.randint(lowest, highest + 1, spec.shape, generator=generator, dtype=dtype)

    if spec.dtype.is_floating_point:
        values = torch.randn(spec.shape, generator=generator)
        if will_be_quantized:
            values *= 2 ** integers(*_EXPONENTS, values.dtype)
        return [row.to(spec.dtype) for row in (values, -values.abs(), values.abs())]
    lowest, highest = _ends(spec.dtype, will_be_quantized)
    quarter = (highest - lowest) // 4
    spans = (lowest, highest), (lowest, lowest + quarter), (highest - quarter, highest)
    whole, bottom, top = (integers(*span, spec.dtype) for span in spans)
    if spec.dtype.itemsize > 1:
        # Many must be small, or few would be valid as indices.
        whole >>= integers(0, highest.bit_length(), spec.dtype)
    return [whole, bottom, top]


def _border(shape: Sequence[int]) -> torch.Tensor:
    """True at both ends of each axis that has an inside. The last axis holds channels, and counts only if alone."""
    border = torch.zeros(shape, dtype=torch.bool)
    axes = [axis for axis, size in enumerate(shape) if size > 2]
    for axis in [axis for axis in axes if axis < len(shape) - 1] or axes:
        border.index_fill_(axis, torch.tensor([0, shape[axis] - 1]), True)
    return border


class KernelChecker:
    def __init__(self, recording: Recording, device: Device, precision: Precision) -> None:
        self.recording = recording
        self.device = device
        self.precision = precision

    @cached_property
    def torch_stage(self) -> Stage:
        """The torch steps alone, holding no weights on the device between runs."""
        return self._stage((), self.recording.results)

    def run_within_memory(self, stage: Stage, rows: int, inputs: Tensors) -> Tensors:
        """Run a few rows at a time, since torch's steps take many times the memory of our kernels."""
        size = max(self.device.batch_bytes // max(stage.peak_bytes, 1), 1)
        if rows <= size:
            return stage.mapped(rows, *inputs)
        chunks = [stage.mapped(len(chunk[0]), *chunk) for chunk in zip(*(x.split(size) for x in inputs), strict=True)]
        return [torch.cat(results) for results in zip(*chunks, strict=True)]

    def has_room_for(self, planned: PlannedLaunch) -> bool:
        """Whether the GPU has the memory to check the launch, which takes many times that of running it."""
        size = sum(self.recording.spec(slot).nbytes for slot in (*self._inputs_of(planned), planned.result))
        return _COPIES_IN_A_CHECK * size <= _MEMORY_SHARE * self.device.usable_bytes

    def example_arguments(self, planned: PlannedLaunch, rows: int) -> list[torch.Tensor]:
        inputs = {slot: x[:1].expand(rows, *x.shape[1:]) for slot, x in self._patterns(planned).items()}
        return self._arguments(planned, inputs)

    def launch_matches(self, planned: PlannedLaunch, run: Callable[[int, Tensors], torch.Tensor]) -> bool:
        """Whether `run`, given rows and arguments, agrees on the first pattern alone and on the rest stacked."""
        inputs = self._patterns(planned)
        most = MAX_ELEMENTS // planned.elements
        wanted = self.run_within_memory(self.recording.part(list(inputs), planned.result), PATTERNS, [*inputs.values()])
        got = []
        for start, stop in (0, 1), *((start, min(start + most, PATTERNS)) for start in range(1, PATTERNS, most)):
            got.append(run(stop - start, self._arguments(planned, {slot: x[start:stop] for slot, x in inputs.items()})))
        # All rows share one scale, since a float sum over a constant row may cancel down to its rounding error.
        return agree([torch.cat(got)], wanted, self._tolerance(planned))

    def faulty_launches(self, tiles: Tiles, rows: int, inputs: Tensors, results: Tensors) -> list[PlannedLaunch]:
        """The launches to drop, given the results of their stage. That is all of them, if none alone is wrong."""
        picked = sorted({position * (rows - 1) // (_COMPARED_ROWS - 1) for position in range(_COMPARED_ROWS)})
        sample, count = [x[picked] for x in inputs], len(picked)
        # Dequantised codes deserve no more room under `fast` than under `exact`.
        is_exact = all(planned.launch.kernel.is_exact for planned in tiles)
        tolerance = TOLERANCES[Precision.EXACT if is_exact else self.precision].recompiled
        if agree([y[picked] for y in results], self.run_within_memory(self.torch_stage, count, sample), tolerance):
            return []
        if wrong := self._wrong_launches(tiles, count, sample):
            return wrong
        # A float's last bit can move a code or an index, and so all that follows. This run rounds as the first did.
        wanted = self._stage(self._steps_that_round_alike(tiles), self.recording.results).mapped(rows, *inputs)
        return [] if agree(results, wanted, tolerance) else list(tiles)

    def _tolerance(self, planned: PlannedLaunch) -> float:
        """An exact kernel with no epilogue rounds nothing under any precision, and its floats may hold indices."""
        is_exact = planned.launch.kernel.is_exact and not planned.launch.steps
        return TOLERANCES[Precision.EXACT if is_exact else self.precision].recompiled

    def _wrong_launches(self, tiles: Tiles, rows: int, inputs: Tensors) -> list[PlannedLaunch]:
        """The launches that differ from their torch steps on the very tensors that they read in the stage."""
        slots = list({slot for planned in tiles for slot in (*self._inputs_of(planned), planned.result)})
        stage = self._stage([planned.step(tile) for planned, tile in tiles.items()], slots)
        seen = dict(zip(slots, stage.mapped(rows, *inputs), strict=True))
        wrong = []
        for planned in tiles:
            reads = self._inputs_of(planned)
            tensors = [seen[slot] for slot in reads]
            (wanted,) = self.run_within_memory(self.recording.part(reads, planned.result), rows, tensors)
            floats = [x for x in tensors if x.is_floating_point() and not planned.launch.kernel.is_exact]
            # How far a NaN or an infinity spreads in a sum depends on the algorithm.
            if floats and not all(x.isfinite().all() for x in (*floats, wanted)):
                continue
            # A sum's rounding error goes with its terms, which on a request may be far larger than the result.
            scale = max(map(largest_finite, floats), default=0)
            if not agree([seen[planned.result]], [wanted], self._tolerance(planned), scale):
                wrong.append(planned)
        return wrong

    def _steps_that_round_alike(self, tiles: Tiles) -> list[Step]:
        """Our kernel where it gives floats, and otherwise torch's step in our layout, which can order a later sum."""

        def contiguous(planned: PlannedLaunch) -> Step:
            step = self.recording.steps[self.recording.writers[planned.result]]
            return replace(step, kernel=lambda *tensors: [y.contiguous() for y in tree_leaves(step.kernel(*tensors))])

        return [each.step(tile) if _gives_floats(each) else contiguous(each) for each, tile in tiles.items()]

    def _stage(self, replacements: Iterable[Step], results: Sequence[int]) -> Stage:
        """A stage that has each constant on the device only while it is read, as all may not fit there unpacked."""
        recording = self.recording
        instead = {step.writes: step for step in replacements}
        steps = []
        unread = set(recording.constants)
        for step in (instead.get(step.writes, step) for step in recording.steps):
            for slot in unread.intersection(step.reads):
                steps.append(Step(partial(recording.copy_to_device, slot), reads=(), writes=(slot,)))
            unread.difference_update(step.reads)
            steps.append(step)
        inputs = dict(enumerate(recording.inputs))
        return Stage(inputs=inputs, steps=steps, results=results, constant=recording.copy_to_device)

    def _inputs_of(self, planned: PlannedLaunch) -> list[int]:
        return [slot for slot in dict.fromkeys(planned.reads) if slot not in self.recording.constants]

    def _patterns(self, planned: PlannedLaunch) -> dict[int, torch.Tensor]:
        slots = self._inputs_of(planned)
        with self.device.torch_device:
            stacks = patterns([self.recording.spec(slot) for slot in slots], not _gives_floats(planned))
        return dict(zip(slots, stacks, strict=True))

    def _arguments(self, planned: PlannedLaunch, inputs: Mapping[int, torch.Tensor]) -> list[torch.Tensor]:
        weights, constants = self.recording.weights, self.recording.constants
        tensors = (
            inputs[slot] if slot in inputs else weights.copy_to_device(constants[slot]) for slot in planned.reads
        )
        return [tensor.contiguous() for tensor in tensors]


def _gives_floats(planned: PlannedLaunch) -> bool:
    return planned.launch.dtype.is_floating_point
