"""Every kernel against LiteRT's reference kernels: under Triton's interpreter, and on a GPU where there is one."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.counting import kernels_of, traced_with_kernels
from benchmarks.kernels import MAX_LAUNCHES, MAX_WRITTEN_MB
from benchmarks.models import PUBLIC
from litesplit.engine.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.precision import Precision
from tests.engine.cases import CASES
from tests.engine.harness import Engine
from tests.engine.kernels.cases import GRAPHS, KERNEL_CASES, WEIGHT_ONLY
from tests.engine.kernels.harness import check, planned_launches, selector_of, with_tile
from tests.engine.stand_ins import HostGraphApi
from tests.engine.test_models import check as check_model
from tests.fuzz.kernels import random_case
from tests.shared_models import each_model, named, needs_models
from tests.slices import long_unless


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=str)


# Each case is in the slice of one of these two tests.
@each([pytest.param(case, marks=long_unless(n % 5 > 1)) for n, case in enumerate(KERNEL_CASES)])
def test_one_row_equals_litert(case, with_kernels):
    check(case, with_kernels, rows=1)


@each([pytest.param(case, marks=long_unless(n % 5 <= 1)) for n, case in enumerate(KERNEL_CASES)])
def test_rows_equal_litert_on_the_tiles_of_a_gpu(case, with_kernels):
    """Each case takes another candidate, so that the cases of a kernel cover them all."""
    check(case, with_tile(with_kernels, KERNEL_CASES.index(case)), rows=3)


@pytest.mark.parametrize("seed", range(20))
def test_random_layers_equal_litert(seed, with_kernels):
    check(random_case(seed), with_tile(with_kernels, seed), rows=2)


@each(GRAPHS[:1] + WEIGHT_ONLY[:1])
def test_rows_are_an_axis_of_each_launch_and_a_graph_replays_them(case, with_kernels):
    engine = check(case, replace(with_kernels, graph_api=with_kernels.graph_api or HostGraphApi()), rows=3)
    first, *_, last = (engine.rows(case.samples) for _ in range(RUNS_BEFORE_CAPTURE))
    assert (last[0].ran[0].tier, last[0].ran[0].fused_nodes) == ("graph", case.fused_nodes)
    for eager, replayed in zip(first, last, strict=True):
        np.testing.assert_equal(engine.on_torch(replayed), engine.on_torch(eager))
    counted = kernels_of(selector_of(engine).select(3).stage, with_kernels.torch_device, rows=3)
    assert counted.names == ["launch"] * case.launches


@each(WEIGHT_ONLY)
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


FUSED = "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "AVERAGE_POOL_2D", "MEAN", "SOFTMAX"
SMALL = "micro_speech_int8", "resnet8_cifar_int8", "keras_mobilenet_int8", "mobilenet_v1_025_128_uint8"


@each_model(lambda case: case["name"] in SMALL)
def test_integer_models_run_on_our_kernels_bit_for_bit(case, with_kernels):
    (ran,) = check_model(case, with_kernels, "torch", rows=1).ran
    nodes = Engine(named(case["name"])).loaded.file.graphs[0].nodes
    shapes = ("RESHAPE", "SHAPE", "STRIDED_SLICE", "PACK")
    assert ran.fused_nodes == sum(node.op not in shapes for node in nodes) >= sum(node.op in FUSED for node in nodes)


@pytest.mark.cuda
@each_model(lambda case: "arithmetic" in case)
def test_every_model_gives_litert_s_answers_with_no_kernel_dropped(case, gpu_with_kernels):
    check_model(case, gpu_with_kernels, "torch", rows=3, steps=RUNS_BEFORE_CAPTURE)
    assert gpu_with_kernels.kernels.dropped == 0


@needs_models
@pytest.mark.parametrize("precision", [Precision.EXACT, Precision.FAST])
def test_integer_layers_take_the_exact_kernels_at_any_precision_but_half(precision):
    assert len(planned_launches(named("mobilenet_v1_025_128_uint8"), precision)) == 30


@needs_models
@pytest.mark.parametrize("name", MAX_LAUNCHES)
def test_mobile_models_take_few_launches_and_write_little(name):
    counted = kernels_of(traced_with_kernels(named(PUBLIC[name]), Precision.EXACT).planned_stage)
    assert len(counted.names) <= MAX_LAUNCHES[name]
    assert name not in MAX_WRITTEN_MB or counted.written_bytes <= 1e6 * MAX_WRITTEN_MB[name]
