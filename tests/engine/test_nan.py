"""Under `exact`, a NaN goes where it goes in LiteRT's reference kernels."""

import numpy as np
import pytest
import torch

import litesplit
from litesplit.engine.tflite.builder import GraphBuilder
from tests.engine.cases import CASES
from tests.engine.harness import Engine, assert_same, oracle_for
from tests.graphs import packed

# Their answer to a NaN follows from the order of LiteRT's steps, so such a sample runs there.
LEFT_TO_LITERT = (
    "ARG_M",
    "TOPK_V2",
    "UNIQUE",
    "RESIZE_BILINEAR",
    "REDUCE_WINDOW",
    "SEGMENT_M",
    "Argmax",
    "LSTM",
    "RNN",
    "SVDF",
    "Detection",
    "NON_MAX",
)


def takes_floats(case):
    """Dynamic-range layers cast a NaN to an integer, and SAME padding meets NaN weights: neither has a right answer."""
    fed = [spec for spec in case.inputs if spec and not spec.constant]
    has_weights = "CONV" in case.op and sum(len(spec.shape) > 3 for spec in fed) > 1
    is_hybrid = case.tolerance and any(spec and "quantization" in spec.fields for spec in case.inputs)
    return any(spec.dtype.startswith("float") for spec in fed) and not (has_weights or is_hybrid or case.kernels)


def with_nan(sample, share, rng):
    floats = {name: x for name, x in sample.items() if x.dtype.kind == "f"}
    return sample | {name: np.where(rng.random(x.shape) < share, x.dtype.type("nan"), x) for name, x in floats.items()}


@pytest.mark.parametrize(
    "case", [c for c in CASES if takes_floats(c) and not (c.refused or c.fault or c.prolongs)], ids=str
)
def test_operator(case, device):
    rng, engine = np.random.default_rng(0), Engine(case.content, device)
    samples = [with_nan(case.sample(seed), share, rng) for seed, share in enumerate((0, 0.1, 0.5, 1))]
    for position, (sample, row) in enumerate(zip(samples, engine.rows(samples), strict=True)):
        is_left = position and any(name in case.op for name in LEFT_TO_LITERT) and row.ran[0].backend == "litert"
        assert not is_left or f"a NaN reached node 0 ({case.op})" in row.ran[0].note
        outputs = engine.outputs(row) if is_left else engine.on_torch(row)
        assert_same(outputs, oracle_for(case.content)(sample), case.tolerance)


def largest_roots():
    net = GraphBuilder()
    roots, outputs = net.op("SQRT", net.input((1, 4))), [net.tensor((1, 2), name="y"), net.tensor((1, 2), "int32")]
    net.node("TOPK_V2", [roots, net.constant(2, "int32")], outputs)
    return packed(net.graph(*outputs))


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_nan_from_inside_one_sample_is_reported_for_the_batch(kind):
    model = litesplit.load(largest_roots(), "torch", device="cpu", strict=True)
    with pytest.warns(litesplit.FallbackWarning, match=r"a NaN reached node 1 \(TOPK_V2\)"):
        assert model.run(kind([[1.0, 16, 9, 4], [1, -1, 9, 4]]))["y"].tolist() == [[4, 3], [3, 2]]


def test_a_partition_on_litert_leaves_xnnpack_for_a_sample_with_a_nan():
    net = GraphBuilder()
    content = packed(
        net.graph(net.op("REDUCE_MAX", net.input((1, 4)), net.constant([1], "int32"), shape=(1,), name="y"))
    )
    sample = [[np.nan, -1, -3, np.nan]]
    assert litesplit.load(content, "cpu", "exact").run(sample)["y"] == -1
