"""An edited graph is planned, checked, run and written by its own positions."""

from dataclasses import replace

import numpy as np
import pytest

from litesplit.engine.litert.delegate_check import check_delegate
from litesplit.engine.litert.normalize import normalize
from litesplit.engine.options import RunOptions, TargetOptions
from litesplit.engine.partition.report import report
from litesplit.engine.results.encoding import to_plain
from litesplit.engine.runtime.backends.targets import plan_for
from litesplit.engine.runtime.runner import ModelRunner
from litesplit.engine.tflite.builder import GraphBuilder, GraphEditor, make_node
from litesplit.engine.tflite.graph import NO_ORIGIN, TfliteModel
from litesplit.engine.tflite.origins import CONTROL_METADATA, encode_edges, numbered, stated_edges
from litesplit.engine.tflite.reader import read_model
from litesplit.engine.tflite.writer import write_model
from tests.graphs import nonzero, packed

X = np.array([[-1.5, 0.25, 2]], np.float32)


def chain(**fields):
    net = GraphBuilder()
    x = net.input(X.shape, name="x")
    for op in "NEG", "ABS", "EXP":
        x = net.op(op, x)
    return read_model(packed(net.graph(x, name="main"), **fields))


def edit(model, change):
    editor = GraphEditor(model.graphs[0])
    change(editor)
    return replace(model, graphs=(editor.graph(),))


def insert(editor):
    """Rounds the input first, which the mobile delegate cannot do."""
    rounded = editor.tensor(X.shape)
    editor.nodes[:1] = make_node("ROUND", editor.inputs, [rounded]), replace(editor.nodes[0], inputs=(rounded,))


def remove(editor):
    editor.nodes[1:] = [replace(editor.nodes[2], inputs=editor.nodes[0].outputs)]


def append(editor):
    editor.outputs = [editor.op("ROUND", editor.outputs[0])]


def reorder(editor):
    insert(editor)
    editor.nodes.reverse()


def truncate(editor):
    editor.outputs = editor.nodes.pop().inputs


def reverse(editor):
    editor.nodes.reverse()


EDITS = [
    (insert, np.exp(abs(X.round())), ["litert", "torch"]),
    (remove, np.exp(-X), ["torch"]),
    (append, np.exp(abs(X)).round(), ["torch", "litert"]),
    (reorder, np.exp(abs(X.round())), ["litert", "torch"]),
]


@pytest.mark.parametrize("target", ["torch", "litert-gpu"])
@pytest.mark.parametrize(("change", "wanted", "mobile_backends"), EDITS)
def test_an_edited_model_runs_where_its_plan_says(change, wanted, mobile_backends, target, device):
    result = ModelRunner(edit(chain(), change), device, strict=True).run(
        {"x": X}, RunOptions(target_options=TargetOptions(target))
    )
    np.testing.assert_allclose(*result.outputs.values(), wanted, rtol=1e-5)
    assert [ran.backend for ran in result.partitions] == (["torch"] if target == "torch" else mobile_backends)


@pytest.mark.parametrize("target", ["torch", "litert-gpu", "gpu-classic", "cpu", "auto"])
@pytest.mark.parametrize("change", [insert, remove, append, reorder])
def test_an_edited_model_is_reported_as_its_file_is(change, target):
    def reported(model):
        return to_plain(report(model, plan_for(model, TargetOptions(target), {0: [1]}), check_delegate(model)))

    model = edit(chain(), change)
    assert reported(model) == reported(read_model(write_model(model)))


def test_a_blocker_names_the_nodes_new_position():
    def negate_first(editor):
        negated = editor.tensor((3,), "bool")
        editor.nodes = make_node("LOGICAL_NOT", editor.inputs, [negated]), replace(editor.nodes[0], inputs=(negated,))

    (blocker,) = check_delegate(edit(read_model(nonzero()), negate_first)).blockers
    assert blocker.node == 1
    assert "node 1 (WHERE)" in blocker.message


def test_normalizing_keeps_the_edited_positions_as_origins():
    model = edit(chain(), reorder)
    assert [node.origin for node in model.graphs[0].nodes] == [2, 1, 0, NO_ORIGIN]
    (graph,) = normalize(model).graphs
    assert [(node.origin, node.op) for node in graph.nodes] == [(3, "ROUND"), (2, "NEG"), (1, "ABS"), (0, "EXP")]
    assert graph.name == "main"


def test_what_needs_no_numbering_stays_the_same_object():
    model = chain()
    assert numbered(model) is normalize(model) is model
    assert plan_for(model, TargetOptions("litert-gpu")).splits[0].nodes == model.graphs[0].nodes
    assert numbered(edit(model, append)).graphs[0].nodes[:3] == model.graphs[0].nodes


@pytest.mark.parametrize(
    ("change", "edges"),
    [(insert, [(1, 2), (2, 3)]), (remove, [(0, 1)]), (truncate, [(0, 1)]), (reverse, [(2, 1), (1, 0)])],
)
def test_control_dependencies_follow_their_nodes(change, edges):
    model = edit(chain(metadata={CONTROL_METADATA: encode_edges([[(0, 1), (1, 2)]])}), change)
    assert stated_edges(numbered(model)) == stated_edges(read_model(write_model(model))) == [edges]


def test_control_dependencies_decode_as_they_were_encoded():
    edges = [[(0, 64), (300, 70_000), (-1, -200)]]
    assert stated_edges(TfliteModel(chain().graphs, metadata={CONTROL_METADATA: encode_edges(edges)})) == edges
