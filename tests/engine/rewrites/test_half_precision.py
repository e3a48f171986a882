"""The rewrites for fp16, on seeded models, against LiteRT and the real accelerator."""

import numpy as np
import pytest

from litesplit.engine.mobile.fix.rewrites.registry import all_rewrites
from litesplit.engine.mobile.fix.search import half_precision
from litesplit.engine.mobile.float_weights import with_float_weights
from litesplit.engine.mobile.samples import SignatureCall
from litesplit.engine.mobile.verify.accelerator.jobs import Hardware
from litesplit.engine.tensors.measuring import relative_error
from litesplit.engine.tflite.reader import read_model
from litesplit.engine.tflite.writer import model_bytes
from tests.engine.rewrites import half_cases
from tests.engine.rewrites.half_cases import NEEDING, NORMS, Net, overflowing_norm
from tests.engine.rewrites.in_process import fixed
from tests.engine.rewrites.test_fix import names
from tests.engine.rewrites.test_rewrites import answers

SEEDS = [range(3), pytest.param(range(3, 20), marks=pytest.mark.long)]


def drawn(content, seed, scale=1):
    """An input that `fix` has not seen."""
    graph = read_model(content).graphs[0]
    return np.random.default_rng((7, seed)).uniform(-scale, scale, graph.tensors[graph.inputs[0]].shape).astype("f")


def on_cpu(content, x):
    return answers(model_bytes(with_float_weights(read_model(content))), [x])[0]


def on_accelerator(accelerator, content, x, fp16=True):
    run = accelerator.run(content, [SignatureCall("default", {"x": x})], Hardware.GPU_ONLY, fp16=fp16)
    assert not run.problem
    return next(iter(run.outputs[0].values()))


def assert_right(accelerator, original, content, x):
    wanted = on_cpu(original, x)
    assert relative_error(on_cpu(content, x), wanted) < 1e-4
    assert relative_error(on_accelerator(accelerator, content, x, fp16=False), wanted) < 1e-3
    assert relative_error(on_accelerator(accelerator, content, x), wanted) < 0.02


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
@pytest.mark.parametrize(
    ("name", "generate"),
    [(name, each) for name, generators in NEEDING.items() for each in generators],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_it_keeps_literts_answer_and_makes_the_accelerator_right(vulkan, name, generate, seeds):
    were_wrong = 0
    for seed in seeds:
        content = generate(np.random.default_rng(seed))
        result, x = fixed(content), drawn(content, seed)
        assert name in names(result) and result.report.right and not result.report.left_out
        assert_right(vulkan, content, result.content, x)
        assert fixed(result.content).content == result.content
        wanted, fp16 = on_cpu(content, x), name != "widen_float16_operands"
        before = on_accelerator(vulkan, content, x, fp16)
        were_wrong += relative_error(before, wanted) > 0.05 or np.mean(before.argmax(-1) == wanted.argmax(-1)) < 0.5
    # What a GPU makes of 0 times infinity depends on its driver.
    assert were_wrong >= len(seeds) / 2


def test_every_rewrite_for_fp16_has_generators():
    assert {each.name for each in all_rewrites() if each.for_fp16} <= NEEDING.keys()


@pytest.mark.parametrize("norm", NORMS, ids=lambda norm: norm.__name__)
@pytest.mark.parametrize("epsilon", [1e-3, 1e-6, 1e-12])
def test_a_norm_is_right_far_from_the_input_that_fix_saw(vulkan, norm, epsilon):
    net = Net(np.random.default_rng(0))
    content = net.packed(norm(net, net.input((1, 6, 64), name="x"), epsilon))
    result = fixed(content, inputs={"x": drawn(content, 0, 500)})
    assert "scale_rows_of_norm" in names(result) and "scale_into_range" not in names(result)
    for scale in 0, 0.01, 1, 10_000:
        assert_right(vulkan, content, result.content, drawn(content, 1, scale))


def test_a_large_epsilon_is_scaled_with_a_long_row(vulkan):
    net = Net(np.random.default_rng(0))
    content = net.packed(half_cases.rms_norm(net, net.input((1, 2, 8192), name="x"), 0.1))
    x = np.zeros((1, 2, 8192), np.float32)
    x[0, :, 0] = 300, 2000
    assert_right(vulkan, content, fixed(content, inputs={"x": x}).content, x)


def test_the_top_choice_survives_a_large_offset_on_the_logits(vulkan, monkeypatch):
    content = half_cases.offset_logits(np.random.default_rng(0))
    x = drawn(content, 0)
    wanted = on_cpu(content, x)
    apart = on_accelerator(vulkan, fixed(content).content, x) - wanted
    monkeypatch.setattr(half_precision, "large_channel_rewrite", lambda _: None)
    together = on_accelerator(vulkan, fixed(content).content, x) - wanted
    assert apart.std(-1).mean() < together.std(-1).mean() / 2


def test_a_residual_stream_is_scaled_in_its_weights_with_no_new_node():
    net = Net(np.random.default_rng(0))
    stream = net.dense(net.rows(), 32, gain=1e5)
    stream = net("ADD", stream, net.dense(net("TANH", net.dense(stream, 32, gain=1e-5)), 32, gain=1e5))
    content = net.packed(net.dense(stream, 8, gain=1e-5))
    report = (result := fixed(content)).report
    assert (names(result), report.after.nodes, report.right) == (["scale_into_range"], report.before.nodes, True)


def test_norms_that_are_not_at_risk_are_rewritten_only_while_the_graph_stays_small():
    net = Net(np.random.default_rng(0))
    x = net.dense(net.rows(), 16, gain=1000)
    for _ in range(12):
        x = net.dense(half_cases.rms_norm(net, x, 1e-5), 16)
    report = fixed(net.packed(x)).report
    assert report.right and 1 < len(report.rewrites[0].nodes) < 12
    assert report.after.nodes < 1.25 * report.before.nodes


@pytest.mark.parametrize("verify", [False, pytest.param(True, marks=pytest.mark.vulkan)])
def test_what_is_right_in_fp16_or_need_not_be_comes_back_byte_for_byte(verify):
    net = Net(np.random.default_rng(0))
    right = net.packed(half_cases.layer_norm(net, net.rows(), 1e-12))
    assert fixed(right, verify=verify).content == right
    wrong = overflowing_norm(np.random.default_rng(0), half_cases.rms_norm)
    result = fixed(wrong, verify=verify, fp16=False)
    assert (result.content, result.report.right, result.report.verified_on_accelerator) == (wrong, True, verify or None)
    assert fixed(wrong, verify=verify, inputs={"x": drawn(wrong, 0, 0.001)[None]}).report.right


@pytest.mark.parametrize("verify", [False, pytest.param(True, marks=pytest.mark.vulkan)])
def test_an_overflow_that_no_rewrite_mends_is_not_called_right(verify):
    net = Net(np.random.default_rng(0))
    content = net.packed(net("SQUARE", net("MUL", net.rows(), 1000.0)))
    result = fixed(content, verify=verify)
    (left,) = result.report.left
    assert (result.content, result.report.whole, result.report.right) == (content, True, False)
    assert (left.index, "overflows in fp16" in left.reason, "--precision exact" in left.remedy) == (1, True, True)


@pytest.mark.vulkan
def test_the_result_is_verified_in_both_precisions():
    report = fixed(overflowing_norm(np.random.default_rng(1)), verify=True).report
    assert [(each.precision, each.agrees) for each in report.verifications] == [("exact", True), ("fp16", True)]
    assert report.right and report.verified_on_accelerator


def test_a_lookup_on_folded_ids_is_folded_too():
    net = Net(np.random.default_rng(0))
    ids = net.op("ABS", net.constant(np.arange(-4, 4), "int32"))
    table = net.constant(net.rng.normal(size=(5, 16)))
    rows = net.op("EMBEDDING_LOOKUP", ids, table, shape=(8, 16), dtype="float32")
    result = fixed(net.packed(net("MUL", net.input((1, 8, 16), name="x"), net.reshape(rows, (1, 8, 16)))))
    assert [node.op for node in read_model(result.content).graphs[0].nodes] == ["MUL"] and result.report.whole
