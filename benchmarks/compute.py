"""Compute time and memory on the CPU, beside LiteRT and OpenVINO: `python -m benchmarks.compute [THREADS]`."""

import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import psutil

from benchmarks.models import benchmark_set
from benchmarks.rivals import openvino_run
from benchmarks.subject import Subject
from benchmarks.table import Reaches, print_hardware, print_row, print_table
from litesplit.engine.options import Precision
from litesplit.engine.runtime.measure.bench import warm_up
from litesplit.engine.tensors.measuring import median_seconds, relative_error
from litesplit.workers.compilers.inductor import ChildCompiler
from litesplit.workers.process_setup import open_own_device
from tests.files import npy
from tests.service.client import ok, own_server


def worker_growth(content: bytes, target: str) -> int:
    with own_server() as api:
        worker = psutil.Process(*api.pids())
        idle, model = worker.memory_info().rss, api.upload(content)
        for _ in range(5):
            ok(api.send(model, npy(np.zeros((1, 224, 224, 3), np.float32)), target=target))
        return int(worker.memory_info().rss - idle)


def beside_openvino(subject: Subject, threads: int) -> tuple[str, str]:
    """Its time over XNNPACK's, and its error against LiteRT: the reference kernels, for an integer model."""
    if isinstance(run := openvino_run(subject, threads), str):
        return run, ""
    warm_up(run)
    litert, theirs = median_seconds([subject.litert(threads), run], 1.5, rounds=15)
    # It may list the outputs in another order.
    got, wanted = run(), subject.litert(reference=subject.is_integer)()
    error = max(min(relative_error(output, right) for output in got) for right in wanted)
    return f"{theirs / litert:.2f}x", f"{error:.0e}"


def exact_integers(name: str, content: bytes, threads: int, reaches: Reaches) -> list[str]:
    """Beside the only other source of the same numbers: eager, and then as `--compile` serves it."""
    subject = Subject(content, open_own_device("cpu", threads), threads)
    run, cells = partial(subject.checked("torch", Precision.EXACT).run_one, subject.single), []
    with tempfile.TemporaryDirectory() as cache:
        for tier in "eager", "compiled":
            warm_up(run, lambda: not subject.is_compiling())
            assert run().ran[0].tier == tier, f"{name} did not reach the tier {tier}"
            subject.checked("torch", Precision.EXACT)
            reference, ours = median_seconds([subject.litert(threads, reference=True), run], 3, rounds=15)
            cells.append(f"{reference / ours:.2f}x")
            subject.runner.device.compiler = ChildCompiler(Path(cache))
    reaches.add(f"{name}, `exact`, compiled, speed over the reference kernels'", reference / ours, "at least", 4)
    return [name, f"{1000 * reference:.1f}", *cells]


def main(threads: int = 1) -> None:
    print_hardware()
    device, reaches, of_auto, of_torch, integers = open_own_device("cpu", threads), Reaches(), [], [], []
    print_table(["Model", f"XNNPACK, {threads} thread(s), ms", "`auto`", "`torch`", "OpenVINO", "Its error"])
    for name, content in benchmark_set():
        subject = Subject(content, device, threads)
        plans = subject.checked("auto", Precision.FAST), subject.checked("torch", Precision.EXACT)
        runs = [subject.litert(threads), *(partial(plan.run_one, subject.single) for plan in plans)]
        for run in runs:
            warm_up(run)
        # Call by call, so that both find the caches and the machine's other load alike.
        litert, auto = median_seconds(runs[:2], 1e-3, rounds=max(60, int(2 / median_seconds(runs[:1], 0.1)[0])))
        beside, torch = median_seconds(runs[::2], 3, rounds=15)
        print_row(
            name,
            f"{1000 * litert:.2f}",
            f"{auto / litert:.2f}x",
            f"{torch / beside:.2f}x",
            *beside_openvino(subject, threads),
        )
        integers += [(name, content)] * subject.is_integer
        of_auto.append(auto / litert)
        of_torch += [] if subject.is_integer else [torch / beside]
        if name == "ResNet-50":
            for target in "torch", "auto":
                what = f"A worker's memory for ResNet-50 over the file's size, `{target}`"
                reaches.add(what, worker_growth(content, target) / len(content), "at most", 2.5)
    columns = "Exact integers, speed over the reference kernels'", "Reference, ms", "Eager", "Compiled"
    print_table(columns, (exact_integers(name, content, threads, reaches) for name, content in integers))
    reaches.add("Compute time under `auto`, the worst model", max(of_auto), "at most", 1.05)
    reaches.add(
        "Compute time under `torch`, geometric mean of the float models", geometric_mean(of_torch), "at most", 3
    )
    reaches.finish()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
