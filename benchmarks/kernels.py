"""Our own kernels with no GPU, by their launches, instructions and binaries: `python -m benchmarks.kernels`."""

import argparse
from collections import defaultdict
from collections.abc import Iterable

from benchmarks.counting import kernels_of, traced_with_kernels
from benchmarks.cross_compiling import ARCHITECTURES, MAX_SHARED_BYTES, cross_compile, is_integer_product
from benchmarks.instructions import count_instructions
from benchmarks.models import MOBILE, benchmark_set
from benchmarks.table import Reaches, print_row, print_table
from litesplit.engine.options import Precision
from litesplit.engine.runtime.kernels.launch import Launch
from litesplit.system.threads import usable_cores

MAX_LAUNCHES = {"MobileNetV1 uint8": 35, "MoveNet": 110, "BlazeFace": 50, "Hand landmark": 60}
MAX_WRITTEN_MB = {"MoveNet": 20}
MAX_BINARIES = {"MoveNet": 150}


def count_binaries(launches: Iterable[Launch]) -> int:
    """Those that are compiled for all batch sizes together. Layers of one shape share theirs."""
    return len({(launch, tile) for launch in launches for tile in launch.kernel.tiles()})


def count_launches(models: Iterable[tuple[str, bytes]], reaches: Reaches) -> None:
    print_table(
        [
            "One sample, `exact`: torch → triton",
            "Launches",
            "Of them ours",
            "Intermediates written, MB",
            "Held at once, MB",
            "Binaries",
        ]
    )
    for name, content in models:
        selector = traced_with_kernels(content, Precision.EXACT)
        stages = selector.torch_stage, selector.planned_stage
        before, after = (kernels_of(stage) for stage in stages)
        binaries = count_binaries(planned.launch for planned in selector.planned)
        print_row(
            name,
            f"{len(before.names)} → {len(after.names)}",
            after.names.count("launch"),
            f"{before.written_bytes / 1e6:.1f} → {after.written_bytes / 1e6:.1f}",
            " → ".join(f"{stage.peak_bytes / 1e6:.1f}" for stage in stages),
            binaries,
        )
        if name in MAX_LAUNCHES:
            reaches.add(f"{name}, launches", len(after.names), "at most", MAX_LAUNCHES[name], "")
        if name in MAX_WRITTEN_MB:
            reaches.add(f"{name}, intermediates", after.written_bytes / 1e6, "at most", MAX_WRITTEN_MB[name], " MB")
        if name in MAX_BINARIES:
            reaches.add(f"{name}, binaries", binaries, "at most", MAX_BINARIES[name], "")


def compile_all(launches: Iterable[Launch], reaches: Reaches) -> None:
    jobs = [
        (launch, tile, architecture)
        for launch in dict.fromkeys(launches)
        for tile in dict.fromkeys(launch.kernel.tiles())
        for architecture in ARCHITECTURES
    ]
    by_kernel, missing, spilling = defaultdict(list), 0, 0
    for (launch, tile, architecture), binary in zip(jobs, cross_compile(jobs, usable_cores()), strict=True):
        by_kernel[type(launch.kernel).__name__].append(binary)
        missing += is_integer_product(launch) and not binary.has_int8_tensor_cores
        if binary.spilled_bytes or binary.shared_bytes > MAX_SHARED_BYTES:
            spilling += is_integer_product(launch)
            print(f"sm_{architecture}: {binary.spilled_bytes} spilled, {binary.shared_bytes} shared: {tile} {launch}")
    print_table(["Kernel", "Binaries", "With int8 tensor cores", "With spills", "Most registers", "Most shared, KiB"])
    for name, binaries in sorted(by_kernel.items()):
        print_row(
            name,
            len(binaries),
            sum(binary.has_int8_tensor_cores for binary in binaries),
            sum(binary.spilled_bytes > 0 for binary in binaries),
            max(binary.registers for binary in binaries),
            max(binary.shared_bytes for binary in binaries) >> 10,
        )
    reaches.add("Integer matrix binaries without int8 tensor-core instructions", missing, "at most", 0, "")
    reaches.add("Integer matrix binaries that spill", spilling, "at most", 0, "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="MODEL", choices=MOBILE, default=list(MOBILE))
    parser.add_argument(
        "--compile",
        nargs="*",
        choices=("models", "cases"),
        default=[],
        help="also compile these in every tile for three cards. Cases are the tests'. Both take half an hour",
    )
    parser.add_argument("--each", action="store_true", help="list each launch, with its most frequent instructions")
    asked, reaches, launches = parser.parse_args(), Reaches(), []
    models = list(benchmark_set(asked.only))
    count_launches(models, reaches)
    count_instructions(models, reaches, asked.each)
    if "models" in asked.compile:
        launches += [
            each.launch for _, content in models for each in traced_with_kernels(content, Precision.EXACT).planned
        ]
    if "cases" in asked.compile:
        from tests.engine.kernels.cases import KERNEL_CASES

        selectors = (traced_with_kernels(case.content, case.precision) for case in KERNEL_CASES)
        launches += [each.launch for selector in selectors for each in selector.planned]
    if launches:
        compile_all(launches, reaches)
    reaches.finish()


if __name__ == "__main__":
    main()
