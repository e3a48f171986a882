"""What the passes save a GPU, counted on any device: `python -m benchmarks.passes`."""

from collections.abc import Iterable

import torch

from benchmarks.counting import graph_breaks, kernels_of
from benchmarks.models import benchmark_set
from benchmarks.subject import Subject
from benchmarks.table import Reaches, print_row, print_table
from litesplit.engine.options import Precision
from litesplit.engine.runtime.backends.torch.program import Trace
from litesplit.engine.runtime.measure.bench import executable_for
from litesplit.engine.runtime.ops.torch_dtypes import to_torch
from litesplit.workers.process_setup import open_own_device


def _trace(content: bytes, precision: Precision, fuses: bool) -> Trace:
    subject = Subject(content, open_own_device("cpu", 1), 1)
    subject.runner.loaded.weights.fuses = fuses
    (segment,) = executable_for(subject.runner, subject.request, "torch", precision).segments
    inputs = [to_torch(subject.single.sample()[tensor]) for tensor in segment.piece.inputs]
    return segment.program.first_trace(tuple(x.shape for x in inputs), lambda: inputs)


def count_passes(models: Iterable[tuple[str, bytes]], reaches: Reaches) -> None:
    counted = "Kernels", "Intermediates, MB", "Held at once, MB", "Layout copies", "Host synchronisations"
    print_table(["Before → after, one sample", *counted, "Graph breaks"])
    totals = [0, 0, 0]
    for name, content in models:
        is_integer = Subject(content, open_own_device("cpu", 1), 1).is_integer
        for precision in [Precision.EXACT] + [Precision.FP16] * is_integer:
            counts = []
            for fuses in False, True:
                trace = _trace(content, precision, fuses)
                kernels, stops = kernels_of(trace.selector.torch_stage), int(trace.resume_at is not None)
                sizes = (f"{size / 1e6:.1f}" for size in (kernels.written_bytes, trace.selector.torch_stage.peak_bytes))
                counts.append((len(kernels.names), *sizes, kernels.layout_copies, stops))
            breaks = graph_breaks(trace.selector.torch_stage, precision, torch.device("cpu"))
            print_row(f"{name}, `{precision}`", *(f"{a} → {b}" for a, b in zip(*counts, strict=True)), breaks)
            totals = [total + more for total, more in zip(totals, (*counts[1][-2:], breaks), strict=True)]
    for what, total in zip(
        ("Layout copies between convolutions", "Host synchronisations", "Graph breaks"), totals, strict=True
    ):
        reaches.add(what, total, "at most", 0, "")


if __name__ == "__main__":
    count_passes(benchmark_set(), reaches := Reaches())
    reaches.finish()
