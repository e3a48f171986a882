"""Our own kernels beside torch's, on the device alone, and how much of its memory bandwidth each one uses."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import geometric_mean

import torch

from benchmarks.subject import Subject
from benchmarks.table import Reaches, print_table
from litesplit.engine.options import Precision
from litesplit.engine.runtime.backends.torch.device import Device
from litesplit.engine.runtime.backends.torch.own_kernels.selection import KernelSelector
from litesplit.engine.runtime.backends.torch.tiers.cuda_graph import CapturedGraph
from litesplit.engine.tensors.measuring import median_seconds

# Far more than the largest cache holds.
_COPIED_BYTES = 1 << 28


@dataclass
class FusedKernels:
    device: Device
    batch_sizes: Sequence[int]
    # By model: torch's time over ours, for one sample and at each side's best batch.
    alone: dict[Precision, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    batched: dict[Precision, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    speeds: list[Sequence[object]] = field(default_factory=list)
    shares: list[Sequence[object]] = field(default_factory=list)

    def _seconds(self, work: Callable[[], object]) -> float:
        timer = self.device.kernels.timer
        return timer(work) if timer else median_seconds([work], 0.01, rounds=1)[0]

    def _selector(self, content: bytes, device: Device, precision: Precision) -> KernelSelector:
        (segment,) = Subject(content, device, 1).checked("torch", precision).segments
        (trace,) = segment.program.traces.values()
        return trace.selector

    def _seconds_a_sample(self, selector: KernelSelector, rows: int) -> float:
        """Of a CUDA graph's replay, with the inputs on the device already."""
        selection, recording = selector.select(rows), selector.recording
        assert not selection.note, selection.note
        work = partial(selection.stage.mapped, rows)
        if self.device.graph_api:
            captured = CapturedGraph(self.device.graph_api, work, recording.inputs, recording.outputs, rows)
            return self._seconds(captured.replay) / rows
        inputs = (torch.zeros(rows, *spec.shape, dtype=spec.dtype) for spec in recording.inputs)
        return self._seconds(partial(work, *inputs)) / rows

    def measure(self, name: str, content: bytes, precision: Precision) -> None:
        selectors = [self._selector(content, d, precision) for d in (replace(self.device, kernels=None), self.device)]
        with self.device.computing(precision):
            theirs, ours = ([self._seconds_a_sample(s, rows) for rows in (1, *self.batch_sizes)] for s in selectors)
            self._measure_launches(name, selectors[1])
        self.alone[precision][name], self.batched[precision][name] = theirs[0] / ours[0], min(theirs) / min(ours)
        times = (f"{1e6 * seconds:,.1f}" for seconds in (theirs[0], ours[0], min(theirs), min(ours)))
        self.speeds.append((name, precision, *times))

    def _measure_launches(self, name: str, selector: KernelSelector) -> None:
        place, rows = self.device.torch_device, self.batch_sizes[-1]
        source = torch.zeros(_COPIED_BYTES, dtype=torch.uint8, device=place)
        bandwidth = 2 * _COPIED_BYTES / self._seconds(partial(torch.empty_like(source).copy_, source))
        by_kernel = defaultdict(list)
        for planned, tile in selector.tiles[max(selector.tiles)].items():
            run = partial(planned.launch.run, tile, rows, tensors := selector.checker.example_arguments(planned, rows))
            moved = sum(tensor.nbytes for tensor in (run(), *tensors))
            by_kernel[type(planned.launch.kernel).__name__].append((self._seconds(run), moved, planned))
        for kernel, launches in by_kernel.items():
            seconds, moved = (sum(launch[column] for launch in launches) for column in (0, 1))
            longest, its_bytes, planned = max(launches, key=lambda launch: launch[0])
            slowest = f"{planned.nodes[0]}: {1e6 * longest:,.0f} µs, {its_bytes / longest / bandwidth:.0%}"
            share = f"{moved / seconds / bandwidth:.0%}"
            self.shares.append((name, kernel, len(launches), f"{1e6 * seconds:,.0f}", share, slowest))

    def report(self, reaches: Reaches) -> None:
        if self.speeds:
            columns = "torch, batch 1", "triton, batch 1", "torch, best batch", "triton, best batch"
            print_table(["µs a sample on the device", "Precision", *columns], self.speeds)
            columns = "Kernel", "Launches", "µs", "Share of a plain copy's bandwidth", "The longest"
            print_table([f"At batch {self.batch_sizes[-1]}", *columns], self.shares)
        over = "over torch's kernels under a CUDA graph"
        for what, ratios, reach in ("best batch", self.batched, 5), ("batch 1", self.alone, 3):
            least = min(ratios[Precision.EXACT].values(), default=None)
            reaches.add(f"The integer model that gains least, `exact`, {what}, {over}", least, "at least", reach)
        half = self.batched[Precision.FP16].values()
        what = f"Float mobile models, `fp16`, best batch, {over}, geometric mean"
        reaches.add(what, geometric_mean(half) if half else None, "at least", 1.5)
