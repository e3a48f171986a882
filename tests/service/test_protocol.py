"""The Open Inference Protocol, through NVIDIA's own client on its defaults."""

import json

import numpy as np
import pytest
from tritonclient import grpc
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.files import zipped
from tests.graphs import accumulator, echo, one_node, scaler
from tests.service.client import ok

X = np.array([[1, 2]], np.float32)
AS_JSON = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}


@pytest.fixture
def triton(api):
    api.upload(scaler(), name="twice")
    with InferenceServerClient(f"127.0.0.1:{api.server.port}") as client:
        yield client


def given(array, name="x", binary=True):
    tensor = InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return [tensor.set_data_from_numpy(array, binary)]


def test_health_metadata_and_configuration(triton):
    assert triton.is_server_live() and triton.is_server_ready() and triton.is_model_ready("twice", "1")
    assert not triton.is_model_ready("nothing") and not triton.is_model_ready("twice", "2")
    assert "binary_tensor_data" in triton.get_server_metadata()["extensions"]
    assert triton.get_model_metadata("twice")["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]
    configuration = triton.get_model_config("twice")
    assert configuration["max_batch_size"] > 1
    assert configuration["output"] == [{"name": "y", "data_type": "TYPE_FP32", "dims": [2]}]


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int16", "int32", "int64", "float32", "string"])
def test_values_come_back_as_they_went(api, triton, dtype, binary):
    x = np.array(["é".encode(), b""], object) if dtype == "string" else np.array([1, 0, 100]).astype(dtype)
    result = triton.infer(api.upload(echo(dtype)), given(x, binary=binary), outputs=[InferRequestedOutput("y", binary)])
    y = result.as_numpy("y")
    assert y.dtype == x.dtype
    assert [value.encode() if isinstance(value, str) else value for value in y] == list(x)


@pytest.mark.parametrize("algorithm", [None, "gzip", "deflate"])
def test_a_model_of_batch_1_takes_any_batch(triton, algorithm):
    x = np.arange(60_000, dtype=np.float32).reshape(-1, 2)[:300]
    options = {"request_compression_algorithm": algorithm, "response_compression_algorithm": algorithm}
    result = triton.infer("twice", given(x), request_id="mine", **options)
    assert np.array_equal(result.as_numpy("y"), 2 * x)
    assert result.get_response()["id"] == "mine"


@pytest.mark.parametrize(("target", "backend"), [("torch", "torch"), ("cpu", "litert")])
def test_parameters_choose_the_plan(triton, target, backend):
    ran = triton.infer("twice", given(X), parameters={"target": target, "precision": "fast"}).get_response()
    assert (ran["parameters"]["precision"], ran["parameters"]["partitions"]) == ("fast", f"{backend}/cpu/eager")


def test_classification_has_scores_indices_and_labels(api, triton):
    model = api.upload(zipped({"labels.txt": "cat\r\ndog\r\n"}, scaler()))
    result = triton.infer(
        model, given(np.float32([[1, 2], [4, 3]])), outputs=[InferRequestedOutput("y", class_count=1)]
    )
    assert result.as_numpy("y").tolist() == [[b"4.000000:1:dog"], [b"8.000000:0:cat"]]


@pytest.mark.parametrize("sequence_id", [7, "seven"])
def test_a_sequence_carries_state(api, triton, sequence_id):
    def step(**place):
        result = triton.infer(api.upload(accumulator()), given(np.int32([0]), "i"), sequence_id=sequence_id, **place)
        return result.as_numpy("total").item()

    assert [step(sequence_start=True), step(), step(sequence_end=True)] == [101, 102, 103]
    with pytest.raises(InferenceServerException, match="has ended"):
        step()


def test_the_repository_loads_lists_counts_and_unloads(triton):
    triton.load_model("eleven", config="{}", files={"file:1/model.tflite": scaler(11.5)})
    assert {"name": "eleven", "version": "1", "state": "READY", "reason": ""} in triton.get_model_repository_index()
    triton.infer("eleven", given(np.ones((3, 2), np.float32)))
    triton.unload_model("eleven")
    triton.load_model("eleven")
    assert triton.infer("eleven", given(X)).as_numpy("y").tolist() == [[11.5, 23]]
    (counts,) = triton.get_inference_statistics("eleven")["model_stats"]
    assert (counts["inference_count"], counts["execution_count"]) == (4, 2)
    assert counts in triton.get_inference_statistics()["model_stats"]


@pytest.mark.parametrize("sequence_id", [0, ""])
def test_an_empty_sequence_id_means_no_sequence(api, sequence_id):
    tensor, model = {"name": "i", "datatype": "INT32", "shape": [1], "data": [0]}, api.upload(accumulator())
    request = {"inputs": [tensor], "parameters": {"sequence_id": sequence_id, "sequence_start": False}}
    replies = [ok(api.http.post(f"/v2/models/{model}/infer", json=request)) for _ in range(2)]
    assert [reply["outputs"][0]["data"] for reply in replies] == [[101], [101]]


@pytest.fixture(params=["http", "grpc"])
def either(request, api, triton):
    with grpc.InferenceServerClient(api.server.grpc_address) as client:
        yield client if request.param == "grpc" else triton


def test_a_config_that_is_the_models_own_is_taken(either):
    is_grpc = isinstance(either, grpc.InferenceServerClient)
    own = either.get_model_config("twice", as_json=True)["config"] if is_grpc else either.get_model_config("twice")
    either.load_model("twice", config=json.dumps(own))
    short = {"backend": "tflite", "maxBatchSize": own["max_batch_size"], "input": [{"name": "x"}], "instance_group": []}
    either.load_model("configured", config=json.dumps(short), files={"file:1/model.tflite": scaler(13.5)})
    assert either.is_model_ready("configured")


@pytest.mark.parametrize(
    ("config", "label", "mentioned"),
    [
        ('{"max_batch_size": 8}', None, "'max_batch_size'"),
        ('{"instance_group": [{"count": 2}]}', None, "'instance_group'"),
        ('{"sequence_batching": {}}', None, "'sequence_batching'"),
        ('{"input": [{"name": "x", "dims": [3]}]}', "file:1/model.tflite", "'input'"),
        ("max_batch_size: 8", None, "config is not JSON"),
        ("{}", "file:2/model.tflite", "version 2"),
    ],
)
def test_a_load_that_cannot_be_honoured_is_refused_and_stores_nothing(api, either, config, label, mentioned):
    before = ok(api.http.get("/models/twice"))["id"], len(ok(api.http.post("/v2/repository/index")))
    with pytest.raises(InferenceServerException, match=mentioned):
        either.load_model("twice", config=config, files=label and {label: scaler(14.5)})
    assert (ok(api.http.get("/models/twice"))["id"], len(ok(api.http.post("/v2/repository/index")))) == before


def test_a_model_that_cannot_run_is_listed_with_its_reason(api, triton):
    api.upload(one_node("Mystery"), name="mystery")
    (entry,) = (entry for entry in triton.get_model_repository_index() if entry["name"] == "mystery")
    assert entry["state"] == "UNAVAILABLE" and "Mystery" in entry["reason"]
    assert not triton.is_model_ready("mystery")


def test_a_body_may_be_the_bare_input(api, triton):
    reply = api.http.post(
        "/v2/models/twice/infer", content=X.tobytes(), headers={"Inference-Header-Content-Length": "0"}
    )
    assert reply.content[int(reply.headers["Inference-Header-Content-Length"]) :] == (2 * X).tobytes()


def test_plain_json_gets_plain_json(api, triton):
    reply = ok(api.http.post("/v2/models/twice/versions/1/infer", json={"inputs": [AS_JSON]}))
    assert reply["outputs"] == [AS_JSON | {"name": "y", "data": [2, 4]}]


@pytest.mark.parametrize(
    ("body", "mentioned"),
    [
        ({"inputs": [AS_JSON | {"datatype": "FP64"}]}, "takes FP32"),
        ({"inputs": [AS_JSON | {"name": "z"}]}, "['x']"),
        ({"inputs": [AS_JSON | {"data": [1]}]}, "needs 2"),
        ({"inputs": [AS_JSON | {"parameters": {"binary_data_size": 8}}]}, "0 bytes follow"),
        ({"inputs": [AS_JSON | {"parameters": {"shared_memory_region": "a"}}]}, "shared_memory_region"),
        ({"inputs": [AS_JSON], "outputs": [{"name": "z"}]}, "['y']"),
        ({"inputs": [AS_JSON], "parameters": {"target": "tpu"}}, "target"),
    ],
)
def test_errors_have_the_protocols_shape(api, triton, body, mentioned):
    reply = api.http.post("/v2/models/twice/infer", json=body)
    assert (reply.status_code, list(reply.json())) == (400, ["error"])
    assert mentioned in reply.json()["error"]


@pytest.mark.parametrize(
    ("is_binary", "compression"), [(True, None), (True, "gzip"), (False, None), (False, "deflate")]
)
def test_a_reply_that_is_streamed_reads_as_any_other(api, is_binary, compression):
    x = np.arange(600_000, dtype=np.float32)[None]
    given = InferInput("x", x.shape, "FP32").set_data_from_numpy(x, is_binary)
    with InferenceServerClient(f"127.0.0.1:{api.server.port}") as client:
        result = client.infer(
            api.upload(scaler(shape=x.shape)),
            [given],
            outputs=[InferRequestedOutput("y", is_binary)],
            request_compression_algorithm=compression,
            response_compression_algorithm=compression,
        )
    np.testing.assert_array_equal(result.as_numpy("y"), 2 * x)
