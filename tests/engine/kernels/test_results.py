"""Every kernel against LiteRT's reference kernels: on the emulated card, and on a GPU where there is one."""

import random
from collections import defaultdict
from dataclasses import replace
from math import ceil

import numpy as np
import pytest
import torch

from benchmarks.counting import kernels_of, traced_with_kernels
from benchmarks.cross_compiling import ARCHITECTURES
from benchmarks.kernels import MAX_BINARIES, MAX_LAUNCHES, MAX_WRITTEN_MB, count_binaries
from benchmarks.models import MOBILE
from litesplit.engine.options import Precision
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from tests.engine.cases import CASES
from tests.engine.cases.layers import sliding
from tests.engine.cases.quantized import layer
from tests.engine.harness import Engine, assert_same, oracle_for
from tests.engine.kernels.cases import GRAPHS, INT8, KERNEL_CASES, WEIGHT_ONLY, QuantizedNet
from tests.engine.kernels.harness import (
    architecture_and_tile,
    check,
    check_on_card,
    planned_launches,
    selector_of,
    tile_positions,
    with_tile,
)
from tests.engine.kernels.padded_cases import PADDED
from tests.engine.kernels.test_compiling import KERNEL_KINDS
from tests.engine.stand_ins import HostGraphApi
from tests.fuzz.kernels import KINDS_OF_LAYER, random_case
from tests.graphs import packed
from tests.shared_models import named, needs_models
from tests.slices import sliced

EVERY_CASE = KERNEL_CASES + PADDED
RANDOM_SEEDS = range(3 * KINDS_OF_LAYER)
# Nearly all of a case's time is Triton's compiler's.
ONE_CASE_IN = 14


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=str)


def seeded_slice(cases):
    """A share of each operator's cases, in integers and in floats, and of those with several nodes."""
    families = defaultdict(list)
    for case in cases:
        operator = case.name.partition("-")[0] if case.fused_nodes == 1 else None
        families[operator, "float" in case.name].append(case)
    rng = random.Random(0)
    return [case for family in families.values() for case in rng.sample(family, ceil(len(family) / ONE_CASE_IN))]


SLICE = seeded_slice(KERNEL_CASES) + PADDED[::3]


def kernel_kinds(case):
    return {type(launch.kernel) for launch in planned_launches(case.content, case.precision)}


@each(SLICE)
def test_a_slice_equals_litert(case, card):
    check_on_card(case, *architecture_and_tile(SLICE.index(case)))


def test_each_kernel_that_the_slice_lacks_equals_litert(card):
    lacking = KERNEL_KINDS.difference(*map(kernel_kinds, SLICE))
    for turn, case in enumerate(reversed(KERNEL_CASES)):
        if lacking and lacking & (kinds := kernel_kinds(case)):
            check_on_card(case, *architecture_and_tile(turn))
            lacking -= kinds
    assert not lacking


@pytest.mark.long
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@each(EVERY_CASE)
def test_every_tile_equals_litert(case, architecture, card):
    for tile in tile_positions(case.content, case.precision):
        check_on_card(case, architecture, tile)


@pytest.mark.cuda
@each(EVERY_CASE)
def test_every_tile_equals_litert_on_a_gpu(case, gpu_with_kernels):
    check(case, gpu_with_kernels, rows=1)
    for tile in tile_positions(case.content, case.precision):
        check(case, with_tile(gpu_with_kernels, tile))


@pytest.mark.parametrize("seed", range(KINDS_OF_LAYER))
def test_random_layers_equal_litert(seed, card):
    check_on_card(random_case(seed), *architecture_and_tile(seed))


@pytest.mark.long
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("seed", RANDOM_SEEDS)
def test_random_layers_equal_litert_on_every_tile(seed, architecture, card):
    test_every_tile_equals_litert(random_case(seed), architecture, card)


@pytest.mark.cuda
@pytest.mark.parametrize("seed", RANDOM_SEEDS)
def test_random_layers_equal_litert_on_a_gpu(seed, gpu_with_kernels):
    test_every_tile_equals_litert_on_a_gpu(random_case(seed), gpu_with_kernels)


@each(GRAPHS[:1] + WEIGHT_ONLY[:1])
def test_rows_are_an_axis_of_each_launch_and_a_graph_replays_them(case, with_kernels):
    engine = check(case, replace(with_kernels, graph_api=with_kernels.graph_api or HostGraphApi()), rows=3)
    first, *_, last = (engine.rows(case.samples) for _ in range(RUNS_BEFORE_CAPTURE))
    assert (last[0].ran[0].tier, last[0].ran[0].fused_nodes) == ("graph", case.fused_nodes)
    for eager, replayed in zip(first, last, strict=True):
        np.testing.assert_equal(engine.on_torch(replayed), engine.on_torch(eager))
    counted = kernels_of(selector_of(engine).select(3).stage, with_kernels.torch_device, rows=3)
    assert counted.names == ["launch"] * case.launches


@each(sliced(WEIGHT_ONLY, 3))
def test_quantised_weights_stay_packed_on_the_device(case, with_kernels):
    engine = check(case, with_kernels, rows=1)
    (weights,) = (tensor for tensor in engine.loaded.file.graphs[0].tensors if tensor.blocks or tensor.quantization)
    placed = [value.on_device for value in selector_of(engine).recording.constants.values()]
    (codes,) = (tensor for tensor in placed if tensor is not None and tensor.numel() >= weights.size // 2)
    assert codes.dtype is torch.int8
    # Rows are padded to 16 bytes.
    assert codes.nbytes < weights.nbytes + 16 * 35


@each([row for row in CASES if row.op.endswith(("CONV_2D", "CONNECTED")) and row.inputs[0].dtype == "int16"])
def test_sixteen_bit_layers_keep_their_torch_steps(case):
    assert planned_launches(case.content) == []


def test_a_layer_whose_shift_to_the_left_can_overflow_keeps_its_torch_steps():
    small, large = (
        layer("CONV_2D", INT8, (1, 2, 2, 99), (4, 1, 1, 99), result=scale, **sliding()) for scale in (1e-4, 1e-7)
    )
    assert [len(planned_launches(row.content)) for row in (small, large)] == [1, 0]


def test_a_coordinate_outside_a_gather_fails_its_own_row(with_kernels):
    net = QuantizedNet()
    picked = net.op("GATHER_ND", net.fixed(5, 7, 3), net.input((200, 2), "int32", "places"))
    samples = [{"places": np.tile(np.int32([4, 6]), (200, 1))} for _ in range(4)]
    samples[1]["places"][199, 0], samples[2]["places"][0, 1], samples[3]["places"][130, 1] = 5, -1, 7
    engine = Engine(content := packed(net.graph(picked)), with_kernels)
    good, *bad = engine.rows(samples)
    assert_same(engine.on_torch(good), oracle_for(content)(samples[0]))
    assert all("outside the shape [5, 7]" in str(row.error) for row in bad)
    assert kernels_of(selector_of(engine).select(4).stage, with_kernels.torch_device).names.count("launch") == 2


@needs_models
@pytest.mark.parametrize("precision", [Precision.EXACT, Precision.FAST])
def test_integer_layers_take_the_exact_kernels_at_any_precision_but_half(precision):
    assert len(planned_launches(named("mobilenet_v1_025_128_uint8"), precision)) == 30


@needs_models
@pytest.mark.parametrize("name", MAX_LAUNCHES)
def test_mobile_models_take_few_launches_and_write_little(name):
    selector = traced_with_kernels(named(MOBILE[name]), Precision.EXACT)
    counted = kernels_of(selector.planned_stage)
    assert name not in MAX_BINARIES or count_binaries(each.launch for each in selector.planned) <= MAX_BINARIES[name]
    assert len(counted.names) <= MAX_LAUNCHES[name]
    assert name not in MAX_WRITTEN_MB or counted.written_bytes <= 1e6 * MAX_WRITTEN_MB[name]
