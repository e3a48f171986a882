"""Latency and throughput on a GPU, from host to host, beside LiteRT and plain torch: `python -m benchmarks.gpu`."""

import argparse
import gc
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from benchmarks.fused_on_gpu import FusedKernels
from benchmarks.kernels import count_launches
from benchmarks.models import MOBILE, benchmark_set
from benchmarks.networks import NETWORKS
from benchmarks.passes import count_passes
from benchmarks.rivals import litert_per_second, torch_twin, webgpu_latency
from benchmarks.subject import Subject
from benchmarks.table import Reaches, print_hardware, print_row, print_table
from litesplit.engine.options import Kernels, Precision
from litesplit.engine.runtime.backends.executable import Executable
from litesplit.engine.runtime.backends.torch.device import Device, resolve_devices
from litesplit.engine.runtime.measure.bench import stream, warm_up
from litesplit.engine.tensors.measuring import median_seconds
from litesplit.system.threads import default_threads, usable_cores
from litesplit.workers.compilers.inductor import ChildCompiler
from litesplit.workers.process_setup import open_own_device

COLUMNS = ["Model", "Precision", "Tier", "ms", "Samples/s", "At batch", "LiteRT, ms", "LiteRT, samples/s", "WebGPU, ms"]
QUICK = "BlazeFace", "Hand landmark"
_BATCHES_IN_A_ROW = 4


@dataclass
class Run:
    device: Device
    batch_sizes: list[int]
    seconds: float = 0.4
    # By model. LiteRT runs on XNNPACK, or on the reference kernels beside an integer model's `exact`.
    over_litert: dict[Precision, dict[str, float]] = field(default_factory=lambda: {p: {} for p in Precision})
    exact_ms: dict[str, float] = field(default_factory=dict)
    integers_over_xnnpack: dict[str, float] = field(default_factory=dict)
    over_twin: dict[tuple[str, int], float] = field(default_factory=dict)

    def _warm(self, executable: Executable, subject: Subject, rows: int, batches: int = 1) -> Callable[[], None]:
        warm_up(
            action := partial(stream, executable, subject.single, rows, batches), lambda: not subject.is_compiling()
        )
        return action

    def measure(self, name: str, content: bytes) -> None:
        subject, cores = Subject(content, self.device, 1), usable_cores()
        for precision in Precision.EXACT, Precision.FP16:
            executable = subject.checked("torch", precision)
            latency = median_seconds([self._warm(executable, subject, 1)], self.seconds)[0]
            streams = {rows: self._warm(executable, subject, rows, _BATCHES_IN_A_ROW) for rows in self.batch_sizes}
            rates = {
                rows: rows * _BATCHES_IN_A_ROW / median_seconds([run], self.seconds)[0] for rows, run in streams.items()
            }
            best, reference = max(rates, key=rates.__getitem__), subject.is_integer and precision is Precision.EXACT
            theirs = litert_per_second(subject, cores, 2 * self.seconds, reference)
            their_latency = min(median_seconds([subject.litert(n, reference)], self.seconds)[0] for n in {1, cores})
            print_row(
                name,
                precision,
                executable.run_one(subject.single).ran[0].tier,
                f"{1000 * latency:.3f}",
                f"{rates[best]:,.0f}",
                best,
                f"{1000 * their_latency:.3f}",
                f"{theirs:,.0f}" + " (reference)" * reference,
                webgpu_latency(content) if precision is Precision.FP16 else "",
            )
            self.exact_ms.setdefault(name, 1000 * latency)
            if reference:
                self.integers_over_xnnpack[name] = rates[best] / litert_per_second(subject, cores, 2 * self.seconds)
            if reference or precision is Precision.FP16:
                self.over_litert[precision][name] = rates[best] / theirs
        for rows in (1, self.batch_sizes[-1]) if name in NETWORKS else ():
            runs = [self._warm(executable, subject, rows), torch_twin(name, subject, self.device, rows)]
            ours, twin = median_seconds(runs, self.seconds)
            self.over_twin[name, rows] = twin / ours

    def report(self, reaches: Reaches) -> None:
        half, exact = (self.over_litert[precision].values() for precision in (Precision.FP16, Precision.EXACT))
        what = "Throughput at the best batch, `fp16`, over XNNPACK on all cores, geometric mean"
        reaches.add(what, geometric_mean(half) if half else None, "at least", 10)
        for name in NETWORKS:
            for rows in 1, self.batch_sizes[-1]:
                what = f"{name}, `fp16`, batch {rows}, over the same network in torch under a CUDA graph"
                reaches.add(what, self.over_twin.get((name, rows)), "at least", 1)
        for name in QUICK:
            reaches.add(f"{name}, latency at batch 1, `exact`", self.exact_ms.get(name), "at most", 0.6, " ms")
        what = "Throughput of the slowest integer model, `exact`, over the reference kernels on all cores"
        reaches.add(what, min(exact, default=None), "at least", 50)
        what = "Throughput of the slowest integer model, `exact`, over XNNPACK on all cores"
        reaches.add(what, min(self.integers_over_xnnpack.values(), default=None), "at least", 10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="measure the compiled tier, which takes far longer")
    parser.add_argument("--device", help="cuda:N, or cpu to try the benchmark itself")
    parser.add_argument("--kernels", type=Kernels, choices=list(Kernels), default=Kernels.AUTO)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 128])
    parser.add_argument("--only", nargs="+", metavar="MODEL", help="names from the table")
    asked, reaches = parser.parse_args(), Reaches()
    print_hardware()
    device = open_own_device(resolve_devices(asked.device or "auto")[0], default_threads(), asked.kernels)
    run, fused = Run(device, sorted(asked.batch_sizes)), FusedKernels(device, sorted(asked.batch_sizes))
    models = benchmark_set(asked.only or [*MOBILE, *NETWORKS])
    if asked.device or run.device.graph_api:
        print(f"torch computes on {run.device.description}.")
        print_table(COLUMNS)
        with tempfile.TemporaryDirectory() as cache:
            run.device.compiler = ChildCompiler(Path(cache)) if asked.compile else None
            for name, content in models:
                run.measure(name, content)
                if device.kernels and name in MOBILE:
                    is_integer = name in run.integers_over_xnnpack
                    fused.measure(name, content, Precision.EXACT if is_integer else Precision.FP16)
                gc.collect()
    else:
        print("torch sees no NVIDIA GPU, so nothing is timed. These counts are the same on every device.")
        count_passes(models := list(models), reaches)
        count_launches(models, reaches)
    fused.report(reaches)
    run.report(reaches)
    reaches.finish()


if __name__ == "__main__":
    main()
