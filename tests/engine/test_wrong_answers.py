"""The warning `wrong_on_accelerator`, against LiteRT's real GPU accelerator."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from litesplit.engine.analysis import ModelAnalysis
from litesplit.engine.mobile.verify.verification import verify
from litesplit.engine.options import TargetName, TargetOptions
from litesplit.engine.partition.delegates.drift.wrong_answers.detector import FAULTS, wrong_answers
from litesplit.engine.tflite.graph import Signature, TfliteModel
from litesplit.engine.tflite.reader import read_model
from litesplit.engine.tflite.writer import write_model
from tests.engine.rewrites import in_process
from tests.engine.wrong_answer_cases import CASES, Net
from tests.graphs import packed, scaler, without_inner_shapes
from tests.shared_models import content_of, each_model
from tools.drift.graphs import SIGNATURE, Case
from tools.drift.numbers import Result, case_of, compare, is_wrong, predicted

# On these the real accelerator differs from the CPU, first at this node. The ResNet does so only on a real picture.
FIRST_WRONG = {
    "blazeface_full_sparse": 11,
    "edge_addout": 0,
    "edge_pad3": 0,
    "micro_speech_int8": 2,
    "modern_dinov2": 42,
    "modern_swin": 201,
    "random_graph_14": 11,
    "resnet8_cifar_int8": 6,
    "torch_groupnorm": 23,
}


def built(name, variant):
    net, rng = Net(), np.random.default_rng(0)
    graph = net.graph(*np.atleast_1d(CASES[name](net)[variant]()).tolist())
    inputs, outputs = ({f"t{n}": index for n, index in enumerate(side)} for side in (graph.inputs, graph.outputs))
    values = {}
    for key, index in inputs.items():
        tensor = graph.tensors[index]
        high = {"bool": 2, "int32": 4}.get(tensor.dtype)
        drawn = rng.integers(0, high, tensor.shape) if high else rng.uniform(-1, 1, tensor.shape)
        values[key] = drawn.astype(tensor.dtype.numpy)
    content = write_model(TfliteModel((graph,), (Signature(SIGNATURE, 0, inputs, outputs),)))
    return Case(0, content, read_model(content), values)


def warnings_of(model, target=TargetName.ML_DRIFT):
    return [
        each
        for each in ModelAnalysis(model).report(TargetOptions(target)).warnings
        if each.code == "wrong_on_accelerator"
    ]


@pytest.mark.parametrize("name", CASES)
def test_a_fault_is_found_and_neither_in_its_neighbour_nor_after_its_remedy(name):
    found = [[fault.slug for fault in predicted(built(name, variant).model)] for variant in range(3)]
    assert found == [[name.split("-")[0]], [], []]


@pytest.mark.parametrize("name", CASES)
def test_the_accelerator_has_the_fault_and_is_right_on_its_neighbour_and_after_its_remedy(name, vulkan):
    wrong, neighbour, remedied = (built(name, variant) for variant in range(3))
    seen = is_wrong(wrong, vulkan), is_wrong(neighbour, vulkan), is_wrong(remedied, vulkan, original=wrong)
    assert seen == (True, False, False)


@pytest.mark.parametrize("name", CASES)
def test_fix_mends_the_fault(name, vulkan):
    wrong = built(name, 0)
    fixed = in_process.fixed(wrong.content)
    assert (fixed.report.whole, fixed.report.right) == (True, True)
    assert not is_wrong(Case(0, fixed.content, read_model(fixed.content), wrong.inputs), vulkan, original=wrong)


def test_every_fault_has_a_case_and_a_row_in_the_docs():
    page = (Path(__file__).parents[2] / "docs" / "accelerator.md").read_text()
    assert {fault.slug for fault in FAULTS} == {name.split("-")[0] for name in CASES}
    assert [fault.slug for fault in FAULTS if f"| `{fault.slug}` |" not in page] == []


def test_the_warning_names_the_node_the_condition_and_the_remedy_for_this_target_alone():
    model = built("pad_before_pool-mean", 0).model
    (warning,) = warnings_of(model)
    assert (warning.subgraph, warning.node) == (0, 1)
    assert warning.message == (
        "Node 1 (AVERAGE_POOL_2D) gives wrong numbers on the accelerator: node 0 (PAD) is merged into it, so the "
        "padding is left out of each mean (pad_before_pool). Put a MUL by 1 between the two."
    )
    assert warnings_of(model, TargetName.LITERT_GPU) == []


@pytest.mark.parametrize("name", ["output_is_input", "output_listed_twice"])
@pytest.mark.parametrize("has_signature", [False, True])
def test_an_output_that_is_never_written_is_warned_of_and_mended(name, has_signature, vulkan):
    net = Net()
    y = net.op("TANH", x := net.input((1, 4)))
    first = x if name == "output_is_input" else y
    signatures = (Signature("main", 0, {"x": x}, {"a": first, "b": y}),) * has_signature
    model = read_model(packed(net.graph(first, y), signatures=signatures))
    (warning,) = warnings_of(model)
    assert name in warning.message and verify(model, accelerator=vulkan, bisect=False).verdict == "wrong"
    remedied = read_model(in_process.fixed(model.source).content)
    assert list(remedied.entry_points[0].outputs) == list(model.entry_points[0].outputs)
    assert (warnings_of(remedied), verify(remedied, accelerator=vulkan, bisect=False).verdict) == ([], "agrees")


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("pad_", "pointwise", "dense"))])
def test_a_fault_is_found_and_mended_in_any_signature_of_a_file_without_inner_shapes(name):
    wrong, first = built(name, 0).model, read_model(scaler())
    signatures = *first.entry_points, replace(wrong.signatures[0], key="second", subgraph=1)
    content = without_inner_shapes(TfliteModel((*first.graphs, *wrong.graphs), signatures))
    found = [(each.subgraph, each.message) for each in warnings_of(read_model(content))]
    assert found == [(1, each.message) for each in warnings_of(wrong)]
    assert in_process.fixed(content).report.right


def test_only_claimed_nodes_are_merged_and_what_the_cpu_reads_leaves_the_gpu():
    assert wrong_answers(built("pad_before_pool-mean", 0).model.graphs[0], [1]) == []
    net = Net()
    total = net.op("ADD", net.input((1, 4)), net.input((1, 4)))
    graph = net.graph(net.reduce("SUM", total), net.op("TANH", total))
    assert [fault.node for fault in wrong_answers(graph, [0, 1])] == [0]
    assert wrong_answers(graph, [0, 1, 2]) == []


@each_model(lambda case: "arithmetic" in case or case["name"] in FIRST_WRONG)
def test_the_first_warning_on_a_real_model_names_its_first_wrong_node(case):
    model = read_model(content_of(case))
    assert next((fault.node for fault in predicted(model) or ()), None) == FIRST_WRONG.get(case["name"])


def test_a_slice_of_the_sweep_finds_no_wrong_answer_without_a_warning(vulkan):
    results = [compare(case_of(seed), vulkan) for seed in range(16, 32)]
    assert set(results) - {Result.NOT_RUN} == {Result.RIGHT, Result.WARNED}
