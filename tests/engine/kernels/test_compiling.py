"""The kernels, compiled for real cards. `python -m benchmarks.kernels --compile cases` takes every case."""

import re
from itertools import cycle

import pytest

from benchmarks.cross_compiling import ARCHITECTURES, MAX_SHARED_BYTES, cross_compile, is_integer_product
from litesplit.engine.runtime.kernels import products, vectors, windows
from litesplit.engine.runtime.kernels.epilogue import Function
from litesplit.engine.runtime.kernels.spec import KernelSpec
from tests.engine.kernels.cases import KERNEL_CASES
from tests.engine.kernels.harness import planned_launches

pytestmark = pytest.mark.xdist_group("compiling")
KERNEL_KINDS = {
    kind
    for module in (products, vectors, windows)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, KernelSpec) and hasattr(kind, "function")
}
BRANCHING_FIELDS = (
    *("window", "interleaving", "weight_zero", "has_borders"),
    *("packing", "multiplier", "averages", "method", "allows_tf32"),
)


def features(launch):
    """What decides which branches of the source are compiled."""
    kernel, name = launch.kernel, type(launch.kernel).__name__
    found = {(name, launch.dtypes[0])} if isinstance(kernel, products.Convolution | products.Pointwise) else {name}
    for field in BRANCHING_FIELDS:
        value = getattr(kernel, field, None)
        found.add((name, field, value if isinstance(value, str | products.PackedWeights) else bool(value)))
    if how := getattr(kernel, "requantization", None):
        found.add((how.in_doubles, how.keeps_negatives, how.adds_biases))
    for step in launch.steps:
        function = step.function
        found.add((function.kind, getattr(function, "name", ""), getattr(function, "is_binary", False)))
        found.add(step.other and tuple(map(bool, (step.other.by_position, step.other.by_channel, step.other.padding))))
    return found


@pytest.fixture(scope="module")
def launches():
    """A few that between them have every feature of the cases."""
    every = [launch for case in KERNEL_CASES for launch in planned_launches(case.content, case.precision)]
    missing, chosen = set().union(*map(features, every)), []
    while missing:
        chosen.append(max(every, key=lambda launch: len(features(launch) & missing)))
        missing -= features(chosen[-1])
    return chosen


def test_every_kernel_and_function_has_a_case(launches):
    assert {type(launch.kernel) for launch in launches} == KERNEL_KINDS
    kinds = {step.function.kind for launch in launches for step in launch.steps}
    assert kinds == {function.kind for function in Function.__subclasses__()}


def test_a_slice_fits_the_cards(launches):
    """Every third launch in its largest tile, with the architectures in turn."""
    check_binaries(
        [(launch, launch.kernel.tiles()[-1], place) for launch, place in zip(launches[::3], cycle(ARCHITECTURES))]
    )


@pytest.mark.long
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_tile_fits_the_card(launches, architecture):
    check_binaries([(launch, tile, architecture) for launch in launches for tile in launch.kernel.tiles()])


def check_binaries(jobs):
    """None spills, integer products use tensor cores, and nothing that gives codes rounds otherwise than LiteRT."""
    for (launch, tile, _), binary in zip(jobs, cross_compile(jobs), strict=True):
        assert (binary.spilled_bytes, binary.has_int8_tensor_cores) == (0, is_integer_product(launch)), (launch, tile)
        assert binary.shared_bytes <= MAX_SHARED_BYTES
        if isinstance(launch.kernel, products.Pointwise) and not launch.kernel.is_half:
            assert ("tf32" in binary.ptx) == launch.kernel.allows_tf32
        if not launch.dtype.is_floating_point:
            # No test of results would show an approximate or a fused operation, and either can move a code.
            assert not re.search(r"fma\.rn\.f\d\d|\.approx|div\.full", binary.ptx), launch
