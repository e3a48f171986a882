"""The SASS instructions that our kernels execute for one sample of a large batch, counted for each thread."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from benchmarks.counting import traced_with_kernels
from benchmarks.cross_compiling import Binary, cross_compile
from benchmarks.sass import executed
from benchmarks.table import Reaches, print_row, print_table
from litesplit.engine.options import Precision
from litesplit.engine.runtime.backends.torch.own_kernels.planning import PlannedLaunch
from litesplit.engine.runtime.kernels.vectors import Concatenate
from litesplit.engine.runtime.kernels.windows import Depthwise
from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.writer import write_model
from litesplit.system.threads import usable_cores

ARCHITECTURE = 90
ROWS = 128
MAX_MILLIONS = {"MobileNetV1 uint8": 11, "MoveNet": 145, "SSD": 175}
MAX_DEPTHWISE, MAX_CONVOLUTION, MAX_CONCATENATION = 27, 48, 15


@dataclass(frozen=True)
class Count:
    """Of one launch in its largest tile, for one sample."""

    planned: PlannedLaunch
    binary: Binary
    by_opcode: dict[str, float]

    @property
    def instructions(self) -> float:
        return sum(self.by_opcode.values())

    @property
    def outputs(self) -> int:
        return prod(self.planned.launch.shape)


def counts_of(content: bytes, threads: int = 1) -> list[Count]:
    planned = traced_with_kernels(content, Precision.EXACT).planned
    jobs = [(each.launch, each.launch.kernel.tiles()[-1], ARCHITECTURE) for each in planned]
    return [_count(each, binary) for each, binary in zip(planned, cross_compile(jobs, threads), strict=True)]


def _count(planned: PlannedLaunch, binary: Binary) -> Count:
    kernel = planned.launch.kernel
    tile = kernel.tiles()[-1]
    # Only a concatenation's programs take different branches.
    programs = range(kernel.grid(tile, 1)[0] if isinstance(kernel, Concatenate) else 1)
    issued = sum((executed(binary.sass, program) for program in programs), Counter())
    threads = 32 * tile.warps * prod(kernel.grid(tile, ROWS)) / ROWS / len(programs)
    return Count(planned, binary, {opcode: count * threads for opcode, count in issued.most_common()})


def for_each_output(counts: Iterable[Count]) -> float:
    instructions, outputs = np.sum([(count.instructions, count.outputs) for count in counts], 0)
    return float(instructions / outputs)


def int8_layer(op: str) -> bytes:
    """A padded 3 x 3 CONV_2D or DEPTHWISE_CONV_2D over 28 x 28 x 128 codes, with no ReLU to hide rounding."""
    net, rng, is_depthwise = GraphBuilder(), np.random.default_rng(0), op == "DEPTHWISE_CONV_2D"
    scales, codes = rng.uniform(0.005, 0.02, 128), rng.integers(-127, 128, (1 if is_depthwise else 128, 3, 3, 128))
    x = net.input((1, 28, 28, 128), "int8", quantization=affine(0.05, -128))
    weights = net.constant(codes, "int8", quantization=affine(scales, 0, 3 * is_depthwise))
    bias = net.constant(rng.integers(-999, 999, 128), "int32", quantization=affine(0.05 * scales))
    y = net.op(op, x, weights, bias, quantization=affine(0.6, 5), stride_h=1, stride_w=1)
    return write_model(TfliteModel((net.graph(y),)))


def count_instructions(models: Iterable[tuple[str, bytes]], reaches: Reaches, lists_each: bool) -> None:
    counted = {name: counts_of(content, usable_cores()) for name, content in models}
    print_table([f"sm_{ARCHITECTURE}, batch {ROWS}", "Kernel", "Launches", "Millions a sample", "For each output"])
    for name, counts in counted.items():
        _print_kernels(name, counts)
    if lists_each:
        _print_launches(counted)

    for what, op, most in (
        ("depthwise", "DEPTHWISE_CONV_2D", MAX_DEPTHWISE),
        ("convolution", "CONV_2D", MAX_CONVOLUTION),
    ):
        layer = counts_of(int8_layer(op))
        reaches.add(
            f"Padded 3 x 3 {what} of 128 channels, for each output", for_each_output(layer), "at most", most, ""
        )
    for name in filter(counted.__contains__, MAX_MILLIONS):
        millions = sum(count.instructions for count in counted[name]) / 1e6
        reaches.add(f"{name}, instructions a sample", millions, "at most", MAX_MILLIONS[name], " million")
        worst = max(for_each_output([count]) for count in _of_kind(counted[name], Depthwise))
        reaches.add(f"{name}, its costliest depthwise layer, for each output", worst, "at most", MAX_DEPTHWISE, "")
    if "SSD" in counted:
        joined = for_each_output(_of_kind(counted["SSD"], Concatenate))
        reaches.add("SSD's concatenations, for each output", joined, "at most", MAX_CONCATENATION, "")
    spilling = sum(count.binary.spilled_bytes > 0 for counts in counted.values() for count in counts)
    reaches.add("Counted binaries that spill", spilling, "at most", 0, "")


def _of_kind(counts: Sequence[Count], kind: type) -> list[Count]:
    return [count for count in counts if isinstance(count.planned.launch.kernel, kind)]


def _print_kernels(name: str, counts: Sequence[Count]) -> None:
    by_kernel = defaultdict(list)
    for count in counts:
        by_kernel[type(count.planned.launch.kernel).__name__].append(count)
    for kernel, own in (*by_kernel.items(), ("All", counts)):
        millions = sum(count.instructions for count in own) / 1e6
        print_row(name, kernel, len(own), f"{millions:.2f}", f"{for_each_output(own):.1f}")


def _print_launches(counted: dict[str, list[Count]]) -> None:
    print_table(["TfliteModel", "Nodes", "Output", "Registers", "Millions", "For each output", "Most of those"])
    for name, counts in counted.items():
        for count in counts:
            frequent = (f"{opcode} {n / count.outputs:.1f}" for opcode, n in list(count.by_opcode.items())[:5])
            figures = f"{count.instructions / 1e6:.2f}", f"{for_each_output([count]):.1f}", ", ".join(frequent)
            print_row(name, count.planned, list(count.planned.launch.shape), count.binary.registers, *figures)
