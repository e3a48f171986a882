import base64
import json

import numpy as np
import pytest

from litesplit.api.codec.schemas.inference import InferReply
from litesplit.engine.tflite.builder import GraphBuilder
from litesplit.engine.tflite.graph import Signature
from tests.graphs import accumulator, echo, handle, interrupted, lookup, packed, scaler
from tests.service.client import at_once, ok, refused


@pytest.mark.parametrize(
    "x",
    [
        [[1.5, 2]],
        [1.5, 2],
        {"dtype": "float32", "shape": [1, 2], "data": [1.5, 2]},
        {"shape": [1, 2], "data": [[1.5, 2]]},
        {"dtype": "float32", "shape": [1, 2], "b64": base64.b64encode(np.float32([1.5, 2])).decode()},
    ],
)
def test_every_form_of_an_input_gives_the_same(api, x):
    reply = ok(api.infer(api.upload(scaler()), {"x": x}))
    InferReply.model_validate(reply)
    assert reply["outputs"] == {"y": {"dtype": "float32", "shape": [1, 2], "data": [[3, 4]]}}


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("float32", ["NaN", "Infinity", "-Infinity", 0.25]),
        ("int64", [2**63 - 1, -(2**63), 2**53 + 1]),
        ("int64", [2**53 + 1, 1.0]),
        ("uint8", [0, 255, 1.0]),
        ("bool", [True, False]),
        ("complex64", [[1, -2], [0.5, 0]]),
        ("string", ["", "é\0<b>"]),
        ("float32", []),
    ],
)
def test_values_come_back_as_they_went(api, dtype, values):
    model = api.upload(echo(dtype))
    assert api.answer(model, {"x": values}) == values
    encoded = ok(api.infer(model, {"x": values}, output_encoding="b64"))["outputs"]["y"]
    assert api.answer(model, {"x": encoded}) == values


@pytest.mark.parametrize("padding", [0, 5000])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 256),
        ("uint8", -1),
        ("int32", 1.5),
        ("int64", 2**63),
        ("float32", 1e39),
        ("float32", "1"),
        ("float32", None),
        ("float32", True),
        ("bool", 2),
        ("int8", [1]),
    ],
)
def test_a_value_that_the_type_cannot_hold_is_refused(api, dtype, value, padding):
    refused(api.infer(api.upload(echo(dtype)), {"x": [0] * (padding + 1) + [value]}), 422, "input_mismatch", "'x'")


@pytest.mark.parametrize(
    ("inputs", "status", "mentioned"),
    [
        ({"z": [[1, 2]]}, 422, ["'x'", "'z'"]),
        ({"x": [[1, 2, 3]]}, 422, ["[1, 3]", "[1, 2]"]),
        ({"x": [[1, 2], [3]]}, 422, ["rectangular"]),
        ({"x": {"dtype": "int8", "shape": [1, 2], "data": [1, 2]}}, 422, ["int8", "float32"]),
        ({"x": {"shape": [1, 2], "b64": "AAAA"}}, 422, ["3 bytes", "8"]),
        ({"x": {"shape": [1, 2], "b64": "!"}}, 400, ["base64"]),
        ({"x": {"shape": "-1", "data": [1, 2]}}, 400, ["shape"]),
    ],
)
def test_a_bad_input_names_what_was_expected_and_what_came(api, inputs, status, mentioned):
    code = "input_mismatch" if status == 422 else "malformed_request"
    refused(api.infer(api.upload(scaler()), inputs), status, code, *mentioned)


def test_a_mistyped_field_and_a_missing_signature_are_refused(api):
    refused(api.infer(api.upload(scaler()), {"x": [[1, 2]]}, precison="fp16"), 400, "malformed_request", "precison")
    refused(api.infer(api.upload(accumulator()), {"i": [0]}), 422, "unknown_signature", "add", "peek")


@pytest.mark.parametrize("prefix", [b"", b"\xef\xbb\xbf"])
def test_a_body_is_read_as_curl_and_notepad_send_it(api, prefix):
    body = json.dumps({"model_id": api.upload(scaler()), "inputs": {"x": [[1, 2]]}}, indent=1).replace("\n", "\r\n")
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert ok(api.http.post("/infer", content=prefix + body.encode(), headers=form))["outputs"]["y"]["data"] == [[2, 4]]


@pytest.mark.parametrize("target", ["torch", "cpu"])
def test_32_callers_at_once_each_get_their_own_answer(api, target):
    model = api.upload(scaler())
    answers = at_once(lambda n: api.answer(model, {"x": [[n, -n]]}, target=target), range(32))
    assert answers == [[[2 * n, -2 * n]] for n in range(32)]


def test_a_bad_index_fails_its_own_request_alone(api):
    model = api.upload(lookup())
    for n, reply in enumerate(at_once(lambda n: api.infer(model, {"i": [n % 4]}), range(32))):
        if n % 4 == 3:
            refused(reply, 422, "execution_fault", "node 0 (GATHER)")
        else:
            assert ok(reply)["outputs"]["y"]["data"] == [10 * (n % 4 + 1)]


def test_the_reply_says_what_ran(api):
    execution = ok(api.infer(api.upload(interrupted()), {"x": np.ones((3, 8, 8, 4)).tolist()}, target="litert-gpu"))[
        "execution"
    ]
    assert (execution["batch_size"], execution["precision"]) == (3, "exact")
    assert [(p["backend"], p["mapped"], p["nodes"]) for p in execution["partitions"]] == [
        ("litert", False, 2),
        ("torch", True, 4),
    ]


def test_large_tensors_cross_whole(api):
    x = np.random.default_rng(0).random(3_000_000, np.float32)
    encoded = {"shape": [len(x)], "b64": base64.b64encode(x).decode()}
    reply = ok(api.infer(api.upload(scaler(shape=(-1,))), {"x": encoded}, output_encoding="b64"))
    assert base64.b64decode(reply["outputs"]["y"]["b64"]) == (2 * x).tobytes()


def test_operands_of_a_type_that_no_converter_writes_give_a_422(api):
    order, text = GraphBuilder(), GraphBuilder()
    turned = order.op("TRANSPOSE", order.input((1, 2), name="x"), order.input((2,), name="order"))
    spelled = text.op("RESHAPE", text.input((1,), "int64", name="x"), text.constant([1], "int32"), dtype="string")
    for graph, inputs in (order.graph(turned), {"x": [[1, 2]], "order": [1, 0]}), (text.graph(spelled), {"x": [0]}):
        assert api.infer(api.upload(packed(graph)), inputs).status_code == 422


def test_every_integer_field_takes_a_whole_float(api):
    model, x = api.upload(scaler()), {"shape": [1.0, 2.0], "data": [1, 2]}
    fields = {"max_delegated_partitions": 1.0, "sequence_id": 7.0, "sequence_start": True}
    assert api.answer(model, {"x": x}, top_k=1.0, **fields) == [[2, 4]]
    assert api.answer(model, {"x": x}, sequence_id=7, sequence_end=True) == [[2, 4]]
    body = {"inputs": [x | {"name": "x", "datatype": "FP32"}], "parameters": {"timeout": 6e7}}
    assert ok(api.http.post(f"/v2/models/{model}/infer", json=body))["outputs"][0]["data"] == [2, 4]
    refused(api.infer(model, {"x": x | {"shape": [1, 2.5]}}), 400, "malformed_request", "shape")


@pytest.mark.parametrize("target", ["torch", "cpu", "auto"])
def test_an_output_that_no_node_computes_is_empty_or_named_as_the_fault(api, target):
    def reply(make):
        net = GraphBuilder()
        y, odd = net.op("TANH", x := net.input((1,))), make(net)
        net.node("ASSIGN_VARIABLE", [handle(net), y], [])
        content = packed(net.graph(y), signatures=(Signature("s", 0, {"x": x}, {"y": y, "odd": odd}),))
        return api.infer(api.upload(content), {"x": [1]}, target=target)

    assert ok(reply(lambda net: net.tensor((0, 3))))["outputs"]["odd"]["shape"] == [0, 3]
    refused(reply(lambda net: net.tensor((2,), name="stray")), 422, "execution_fault", "'stray'")
    refused(reply(handle), 422, "execution_fault", "resource")
