"""How torch computes layers, where a GPU would be wrong or slow otherwise."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.counting import kernels_of
from tests.engine.cases.layers import conv, sliding
from tests.engine.cases.quantized import KINDS, layer
from tests.engine.harness import assert_matches_litert, case, const, f32, i8, i16, i32, i64, run_on_meta
from tests.engine.stand_ins import InexactConvolutions
from tests.shared_models import named, needs_models


@pytest.mark.parametrize("bias", [0, 2**23])
def test_a_depthwise_convolution_that_is_a_hair_off_still_gives_the_exact_codes(bias):
    """Each step of a sum is a step of the output, from where its bias has cancelled."""
    weights = const(np.ones((1, 3, 3, 4)), "int8").q(1)
    row = case(
        "DEPTHWISE_CONV_2D",
        *(i8(1, 9, 9, 4).between(0, 9).q(1), weights, const([0, 0, bias, -bias]).q(1)),
        **sliding(depth_multiplier=1),
    )
    with InexactConvolutions():
        assert_matches_litert(row.content, [row.sample(0), row.sample(1)])


@pytest.mark.parametrize(
    "row",
    [conv(f32(1, 6, 6, 8), f32(5, 1, 1, 8).const), case("FULLY_CONNECTED", f32(3, 8), f32(5, 8).const, f32(5).const)],
    ids=str,
)
def test_all_rows_of_a_dense_layer_are_one_product_with_its_bias(row):
    assert kernels_of(run_on_meta(row.content, row.sample(0)), "meta", rows=3).names == ["addmm"]


class ProductTypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("mm", "addmm", "bmm", "convolution"):
            self.seen.append(args[0].dtype)
        return function(*args, **(kwargs or {}))


def product_types(content, sample):
    stage = run_on_meta(content, sample)
    with ProductTypes() as products:
        stage(*(torch.empty(spec.shape, dtype=spec.dtype, device="meta") for spec in stage.inputs))
    return products.seen


@pytest.mark.parametrize(
    ("row", "products"),
    [
        (layer("CONV_2D", KINDS[0], (1, 3, 3, 4000), (5, 1, 1, 4000), result=9, **sliding()), 2),
        (layer("CONV_2D", KINDS[1], (1, 3, 3, 2000), (5, 3, 3, 2000), result=9, **sliding()), 3),
        (layer("FULLY_CONNECTED", KINDS[2], (3, 200), (5, 200), result=9), 2),
        (case("BATCH_MATMUL", i8(2, 3, 900).q(0.1, -100), i8(2, 900, 4).q(0.1, 100), out=i8().q(2000)), 2),
        (case("FULLY_CONNECTED", i8(3, 4).q(1), i8(2, 4).q(1).const, const([2**30, 7]).q(1), out=i8().q(2**24)), 1),
        (case("FULLY_CONNECTED", i16(3, 4).q(1), i8(2, 4).q(1).const, i64(2).q(1).const, out=i16().q(999)), 1),
        (case("FULLY_CONNECTED", i8(3, 4).q(1), i8(2, 4).q(1).const, i32(2).q(1), out=i8().q(999)), 1),
    ],
    ids=str,
)
def test_sums_past_what_float32_holds_are_exact_without_float64(row, products):
    assert product_types(row.content, row.sample(0)) == [torch.float32] * products
    assert_matches_litert(row.content, [row.sample(0), row.sample(1)])


@needs_models
def test_movenet_has_no_product_in_float64():
    sample = {"input": np.zeros((1, 192, 192, 3), np.uint8)}
    assert set(product_types(named("movenet_lightning_int8"), sample)) == {torch.float32}
