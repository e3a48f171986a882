import io
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import litesplit
from litesplit.engine.mobile.fix import fixer
from litesplit.engine.mobile.fix.rewrites.registry import rewrites_of
from litesplit.engine.mobile.fix.search import backtracking, pipeline
from litesplit.engine.results.mobile import AcceleratorVerdict, Verification
from litesplit.engine.tflite.builder import GraphBuilder
from litesplit.engine.tflite.metadata import read_metadata
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import NoVulkan
from tests import graphs
from tests.engine.harness import assert_same, oracle_for
from tests.engine.rewrites.in_process import fixed
from tests.graphs import packed
from tests.shared_models import content_of, each_model, named, needs_models

TARGETS = pytest.mark.parametrize("target", ["ml-drift", "litert-gpu"])


def names(result):
    return [rewrite.name for rewrite in result.report.rewrites]


@TARGETS
def test_a_split_model_comes_out_whole_and_then_stays_as_it_is(target):
    result = fixed(graphs.interrupted(), target=target)
    report = result.report
    assert (report.whole, report.before.cpu_nodes, report.left, report.verified_on_accelerator) == (True, 2, (), None)
    assert [(each.name, each.nodes) for each in report.rewrites] == [("spell_out_l2_normalization", (1,))]
    sample = {"x": np.random.default_rng(0).random((1, 8, 8, 4), np.float32)}
    assert_same(oracle_for(result.content)(sample), oracle_for(graphs.interrupted())(sample))
    assert fixed(result.content, target=target).content == result.content


def test_a_model_that_is_whole_or_cannot_gain_comes_back_byte_for_byte():
    for content, whole in (graphs.scaler(shape=(-1, 2)), True), (graphs.nonzero(), False):
        result = fixed(content)
        assert (result.content, result.report.whole, bool(result.report.left)) == (content, whole, not whole)


def flattening(*shape):
    net = GraphBuilder()
    x = net.input(shape, name="x")
    return packed(
        net.graph(net.op("RESHAPE", net.op("TANH", x), net.op("SHAPE", x, dtype="int32", out_type=2), name="y"))
    )


def test_a_dynamic_batch_becomes_1_and_other_sizes_must_be_given():
    (first, *_) = fixed(flattening(-1, 4)).report.rewrites
    assert "x at [1, 4]. A dynamic batch becomes 1." in first.why
    assert "Give a shape for 'x'" in fixed(flattening(-1, -1)).report.left[0].remedy
    result = fixed(flattening(-1, -1), shapes={"x": [2, 3]})
    (signature,) = litesplit.load(result.content).signatures
    assert (result.report.whole, signature.inputs[0].shape, signature.outputs[0].shape) == (True, (2, 3), (2, 3))


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [({"z": [1, 4]}, "no input 'z'"), ({"x": [1, 5]}, r"takes \[-1, 4\]"), ({"x": [0, 4]}, "above 0")],
)
def test_a_shape_that_does_not_fit_is_refused(shapes, cause):
    with pytest.raises(litesplit.Error, match=cause):
        fixed(flattening(-1, 4), shapes=shapes)


def test_int64_inputs_are_narrowed_only_if_that_is_allowed():
    net = GraphBuilder()
    rows = net.op("GATHER", net.constant(np.eye(3)), net.input((1, 2), "int64", name="i"), shape=(1, 2, 3))
    content = packed(net.graph(net.op("TANH", rows, name="y")))
    assert "--allow-io-changes" in fixed(content).report.left[0].remedy
    result = fixed(content, allow_io_changes=True)
    assert (result.report.whole, litesplit.load(result.content).signatures[0].inputs[0].dtype) == (True, "int32")


def test_a_detectors_tail_goes_into_a_second_file_only_if_that_is_allowed():
    model = read_model(graphs.detector())
    net = GraphBuilder(model.graphs[0].tensors)
    net.inputs = [0, net.input((1, 4, 3), name="raw")]
    net.node("LOGISTIC", [net.inputs[1]], [1])
    net.nodes += model.graphs[0].nodes
    content = packed(net.graph(*model.graphs[0].outputs))
    assert "second file" in fixed(content).report.left[0].remedy
    result = fixed(content, allow_io_changes=True)
    sample = {"shifts": np.zeros((1, 4, 4)), "raw": np.random.default_rng(0).random((1, 4, 3))}
    handed_on = litesplit.load(result.content, "cpu").run(sample)
    assert result.report.whole
    got = litesplit.load(result.tail, "cpu").run({"shifts": sample["shifts"], **handed_on})
    assert_same(got, litesplit.load(content, "cpu").run(sample))


def with_rewrite(monkeypatch, op, function):
    (good,) = (each for each in rewrites_of(op) if each.name == "spell_out_l2_normalization")
    bad = replace(good, name="faulty", function=function)
    monkeypatch.setattr(
        backtracking, "rewrites_of", lambda name: [bad, *rewrites_of(name)] if name == op else rewrites_of(name)
    )


def test_a_rewrite_that_changes_the_answer_is_left_out_and_reported(monkeypatch):
    with_rewrite(monkeypatch, "L2_NORMALIZATION", lambda site: site.apply("TANH", site[0]))
    report = (result := fixed(graphs.interrupted())).report
    assert (report.whole, names(result)) == (True, ["spell_out_l2_normalization"])
    assert [(each.name, "differs by" in each.reason) for each in report.left_out] == [("faulty", True)]


def test_the_users_input_is_checked_too(monkeypatch):
    def clipped(site):
        x = site.apply("MINIMUM", site[0], 50.0)
        return site.apply("DIV", x, site.apply("SQRT", site.reduce("SUM", site.apply("SQUARE", x), 1)))

    with_rewrite(monkeypatch, "L2_NORMALIZATION", clipped)
    content = graphs.one_node("L2_NORMALIZATION")
    assert names(fixed(content)) == ["faulty"]
    assert names(fixed(content, inputs={"x": [[100, 1]]})) == ["spell_out_l2_normalization"]


def test_a_rewrite_that_leads_to_another_obstacle_gives_way_to_the_next(monkeypatch):
    with_rewrite(monkeypatch, "L2_NORMALIZATION", lambda site: site.emit("MATRIX_DIAG", site[0], shape=(1, 2)))
    result = fixed(graphs.one_node("L2_NORMALIZATION"))
    assert (names(result), result.report.left_out) == (["spell_out_l2_normalization"], ())


def test_signatures_metadata_and_labels_are_kept():
    labels = io.BytesIO()
    with zipfile.ZipFile(labels, "w") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    model = read_model(graphs.beside(lambda net, x: net.op("L2_NORMALIZATION", x)))
    content = (
        packed(*model.graphs, signatures=model.signatures, metadata={"note": memoryview(b"mine")}) + labels.getvalue()
    )
    result = fixed(content)
    after = read_model(result.content)
    assert [(each.subgraph, each.nodes) for each in result.report.rewrites] == [(1, (0,))]
    assert litesplit.load(result.content).signatures == litesplit.load(content).signatures
    assert (bytes(after.metadata["note"]), list(read_metadata(after).loose_labels)) == (b"mine", ["cat", "dog"])


def test_a_model_that_cannot_run_is_refused():
    with pytest.raises(litesplit.Error, match=r"could not be checked.*Flex"):
        fixed(graphs.one_node("FlexErf"))


def test_advice_says_which_causes_fix_removes():
    net = GraphBuilder()
    content = packed(net.graph(net.op("MATRIX_DIAG", net.op("L2_NORMALIZATION", net.input((1, 2))), shape=(1, 2, 2))))
    advice = litesplit.load(content).advice(target="ml-drift").advice
    assert {item.nodes[0].op: item.fixable for item in advice} == {"L2_NORMALIZATION": True, "MATRIX_DIAG": False}


@pytest.mark.vulkan
def test_a_wrong_node_that_no_rule_knows_is_found_on_the_accelerator_and_worked_around(monkeypatch):
    find = pipeline.find_obstacles
    monkeypatch.setattr(pipeline, "find_obstacles", lambda *given: {i: o for i, o in find(*given).items() if o})
    net = GraphBuilder()
    padded = net.op("PAD", net.input((2, 3, 4)), net.constant([[0, 0], [2, 0], [0, 0]], "int32"), shape=(2, 5, 4))
    report = fixed(packed(net.graph(padded)), verify=True).report
    assert (report.right, report.verified_on_accelerator) == (True, True)
    assert [each.precision for each in report.verifications] == ["exact", "fp16"]
    assert "was seen to get such a node wrong" in report.rewrites[0].why


@pytest.mark.vulkan
def test_a_check_that_runs_out_of_time_is_no_pass():
    result = fixed(graphs.interrupted(), verify=True, seconds=0)
    report = result.report
    assert (report.whole, report.right, report.timed_out, report.verified_on_accelerator) == (True, False, True, None)
    assert result.content == fixed(graphs.interrupted()).content


@pytest.mark.parametrize(
    ("precision", "outcome"),
    [
        ("exact", {"verdict": AcceleratorVerdict.UNVERIFIED, "problem": "Nothing was verified."}),
        ("exact", NoVulkan("It is gone.")),
        ("fp16", {"timed_out": True}),
        ("fp16", {"verdict": AcceleratorVerdict.FAILS, "problem": "It crashed."}),
        ("fp16", NoVulkan("It is gone.")),
    ],
)
def test_a_check_that_fails_or_shows_nothing_is_no_pass_and_costs_no_rewrite(monkeypatch, precision, outcome):
    def verify(model, calls, asked, accelerator, **_):
        accelerator.driver = "a device"
        if asked != precision:
            return Verification(precision=asked, tolerance=0, verdict=AcceleratorVerdict.AGREES, agrees=True)
        if isinstance(outcome, Exception):
            raise outcome
        return Verification(precision=asked, tolerance=0, **outcome)

    monkeypatch.setattr(fixer, "verify", verify)
    report = (result := fixed(graphs.interrupted(), verify=True)).report
    assert (report.right, bool(report.problem), names(result)) == (False, True, ["spell_out_l2_normalization"])
    assert not report.verified_on_accelerator


def test_a_file_that_the_accelerator_refuses_is_not_called_right():
    report = fixed(graphs.nonzero(), verify=True).report
    assert not report.right and "refuses the file" in report.problem


@pytest.mark.parametrize(("op", "cause"), [("SQRT", "holds NaN"), ("RELU", "the same answer")])
def test_rewrites_that_no_input_can_check_are_left_out(op, cause):
    net = GraphBuilder()
    content = packed(
        net.graph(net.op(op, net.op("SUB", net.op("L2_NORMALIZATION", net.input((1, 4))), net.constant(2))))
    )
    result = fixed(content)
    assert (result.content, result.report.right) == (content, False) and cause in result.report.problem


def test_python_ends_an_endless_loop_at_its_timeout():
    result = litesplit.load(graphs.endless()).fix([1, 2], timeout=1)
    assert (result.content, result.report.right, result.report.timed_out) == (graphs.endless(), False, True)


WHOLE = (
    *(
        "modern_",
        "edge_pad3",
        "edge_addout",
        "torch_groupnorm",
        "blazeface_full_sparse",
        "torch_vit",
        "torch_resnet_v2",
    ),
    *("torchaudio_conformer", "torch_llama_dyn_int8", "torch_llama_wo_int4", "face_blendshapes", "dtln_1", "knift"),
    *("mobilenet_v1_025_224", "keras_mobilenet", "keras_unet_dynamic", "keras_transformer_dynamic", "movenet"),
)


@each_model(lambda case: case["name"].startswith(WHOLE))
def test_real_models_come_out_whole(case):
    shapes = case.get("shapes", [{}])[0] if case["name"].endswith("dynamic") else None
    report = fixed(content_of(case), shapes=shapes, allow_io_changes="int64" in case["name"]).report
    assert (report.whole, report.right, report.left_out) == (True, True, ())
    assert report.error <= (0 if case["arithmetic"] == "integer" else 1e-6)


@each_model(
    lambda case: "arithmetic" in case and case["file"].endswith(".tflite"), one_in=1000, first="keras_lstm_while"
)
def test_a_file_without_inner_shapes_is_explained_and_fixed(case):
    content = graphs.without_inner_shapes(read_model(content_of(case)))
    model = litesplit.load(content)
    before = model.advice(target="ml-drift").summary
    # MediaPipe's operators run only in XNNPACK, which needs stored shapes.
    if not model.signatures[0].problem:
        report = fixed(content).report
        assert report.before == before and report.error <= 1e-4


@needs_models
@pytest.mark.vulkan
def test_a_wrong_and_split_dinov2_is_whole_and_right_on_the_accelerator():
    report = fixed(named("modern_dinov2"), verify=True).report
    assert (report.before.whole, report.whole, report.verified_on_accelerator) == (False, True, True)


def test_a_sum_of_folded_constants_is_stored_once():
    net = GraphBuilder()
    rows = [net.op("L2_NORMALIZATION", net.constant(np.arange(64.0)[None] + shift)) for shift in range(3)]
    total = net.op("ADD", net.op("ADD", rows[0], rows[1]), rows[2])
    result = fixed(packed(net.graph(net.op("MUL", net.input((1, 64)), total))))
    assert [node.op for node in read_model(result.content).graphs[0].nodes] == ["MUL"]
