"""The Open Inference Protocol over gRPC, through NVIDIA's own client."""

import queue
import re
import socket
import threading
from contextlib import ExitStack, contextmanager
from functools import partial

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tritonclient import http
from tritonclient.grpc import InferenceServerClient, InferInput, InferRequestedOutput, service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from litesplit.api.grpc.calls import STATUS_CODES
from litesplit.api.http.errors import STATUSES
from litesplit.api.server import reserve_port
from litesplit.engine.litert.description import is_stateful
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import BadConfiguration
from tests.files import zipped
from tests.graphs import GraphBuilder, accumulator, counting_loop, echo, handle, initializer, packed, read, scaler
from tests.service.client import ok, own_server
from tools.local_server import wait_for

pytestmark = pytest.mark.xdist_group("grpc")
X = np.array([[1, 2]], np.float32)
ADMIN, USER = {"authorization": "Bearer boss"}, {"authorization": "Bearer user"}
MAX_REQUEST, BUFFERED = 4 << 20, 6 << 20
INFER = "/inference.GRPCInferenceService/ModelInfer"


@pytest.fixture
def triton(api):
    api.upload(scaler(), name="twice")
    with InferenceServerClient(api.server.grpc_address) as client:
        yield client


@pytest.fixture(scope="module")
def guarded():
    """A server with keys, small limits and two HTTP processes."""
    limits = {"max_request_bytes": MAX_REQUEST, "max_buffered_bytes": BUFFERED, "timeout": 20}
    keys = "admin:boss,inference:user,inference:other"
    with own_server(grpc_port=0, http_workers=2, api_keys=keys, headers=ADMIN, target="cpu", **limits) as api:
        api.upload(scaler(), name="twice")
        yield api


def given(array, name="x"):
    return [InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)]


def looping(limit):
    return given(np.float32([1, 2])) + given(np.array(limit, np.int32), "limit")


def message(model="twice", raw=(bytes(8),), tensor=(), **fields):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 2], **dict(tensor)}]
    request = service_pb2.ModelInferRequest(model_name=model, inputs=inputs, raw_input_contents=raw, **fields)
    return request.SerializeToString()


def call(api, sent, path=INFER, **metadata):
    with grpc.insecure_channel(api.server.grpc_address) as channel:
        return channel.unary_unary(path)(sent, metadata=list(metadata.items()), timeout=60)


@contextmanager
def failing(status, mentioned=""):
    with pytest.raises((grpc.RpcError, InferenceServerException)) as caught:
        yield caught
    assert f"StatusCode.{status}" in str(caught.value) and mentioned in str(caught.value)


@contextmanager
def stream(client, **options):
    """Gives a function that returns the next result or error."""
    replies = queue.Queue()
    client.start_stream(lambda result, error: replies.put(error or result), **options)
    try:
        yield lambda: replies.get(timeout=60)
    finally:
        client.stop_stream(cancel_requests=True)


def test_health_metadata_and_configuration(api, triton):
    assert triton.is_server_live() and triton.is_server_ready() and triton.is_model_ready("twice", "1")
    assert not triton.is_model_ready("nothing") and not triton.is_model_ready("twice", "2")
    assert triton.get_server_metadata(as_json=True) == ok(api.http.get("/v2"))
    (x,) = triton.get_model_metadata("twice").inputs
    assert (x.name, x.datatype, x.shape) == ("x", "FP32", [-1, 2])
    config = triton.get_model_config("twice", as_json=True)["config"]
    assert config["output"] == [{"name": "y", "data_type": "TYPE_FP32", "dims": ["2"]}]
    assert config["max_batch_size"] > 1 and "dynamic_batching" in config and "sequence_batching" not in config
    assert triton.get_model_metadata(api.upload(accumulator()), headers={"signature": "peek"}).inputs[0].name == "x"


def test_health_knows_only_the_services_that_there_are(api):
    with grpc.insecure_channel(api.server.grpc_address) as channel:
        health, status = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckResponse
        known, unknown = (health_pb2.HealthCheckRequest(service=x) for x in ("inference.GRPCInferenceService", "other"))
        assert health.Check(known).status == next(health.Watch(known)).status == status.SERVING
        assert next(health.Watch(unknown)).status == status.SERVICE_UNKNOWN
        with failing("NOT_FOUND", "'other'"):
            health.Check(unknown)


def test_reflection_describes_every_service_to_those_with_a_key(api, guarded):
    with grpc.insecure_channel(api.server.grpc_address) as channel:
        reflected = ProtoReflectionDescriptorDatabase(channel)
        files = {name: reflected.FindFileContainingSymbol(name) for name in reflected.get_services()}
    assert "ModelInfer" in [method.name for method in files["inference.GRPCInferenceService"].service[0].method]
    assert "grpc.health.v1.Health" in files
    with grpc.insecure_channel(guarded.server.grpc_address) as channel, failing("UNAUTHENTICATED"):
        ProtoReflectionDescriptorDatabase(channel).get_services()


def test_an_empty_sequence_id_means_no_sequence(api, triton):
    answer = service_pb2.ModelInferResponse.FromString(
        call(api, message(raw=[X.tobytes()], parameters={"sequence_id": {"string_param": ""}}))
    )
    assert answer.raw_output_contents == [(2 * X).tobytes()]


def test_a_stateful_models_configuration_has_sequence_batching_on_both_transports(api, triton):
    model = api.upload(accumulator())
    assert triton.get_model_config(model).config.sequence_batching.max_sequence_idle_microseconds == 300_000_000
    over_http = ok(api.http.get(f"/v2/models/{model}/config"))
    assert over_http["sequence_batching"] == {"max_sequence_idle_microseconds": 300_000_000}
    assert "dynamic_batching" not in over_http


def test_a_variable_that_only_its_initialiser_writes_is_no_state():
    net = GraphBuilder()
    net.node("CALL_ONCE", [], [], init_subgraph_index=1)
    frozen = packed(net.graph(net.op("MUL", read(net, handle(net)), net.input((1,)))), initializer())
    assert [is_stateful(read_model(each)) for each in (frozen, counting_loop(), accumulator())] == [False, False, True]


@pytest.mark.parametrize(
    ("dtype", "field"),
    [
        ("bool", "bool"),
        ("uint8", "uint"),
        ("int8", "int"),
        ("int64", "int64"),
        ("float32", "fp32"),
        ("string", "bytes"),
    ],
)
def test_raw_and_typed_contents_come_back_as_they_went(api, triton, dtype, field):
    x = np.array(["é".encode(), b""], object) if dtype == "string" else np.array([1, 0, 100]).astype(dtype)
    result = triton.infer(model := api.upload(echo(dtype)), given(x), request_id="é" * 200)
    assert (result.as_numpy("y").dtype, result.as_numpy("y").tolist()) == (x.dtype, x.tolist())
    assert result.get_response().id == "é" * 200
    typed = {"datatype": np_to_triton_dtype(x.dtype), "shape": x.shape, "contents": {f"{field}_contents": x.tolist()}}
    response = service_pb2.ModelInferResponse.FromString(call(api, message(model, (), typed)))
    assert response.raw_output_contents == result.get_response().raw_output_contents


@pytest.mark.parametrize("algorithm", [None, "gzip"])
def test_a_message_may_pass_grpcs_usual_4_mb(api, triton, algorithm):
    x = np.tile(np.arange(1000, dtype=np.float32), 1100)[None]
    result = triton.infer(api.upload(scaler(shape=x.shape)), given(x), compression_algorithm=algorithm)
    assert np.array_equal(result.as_numpy("y"), 2 * x)


def test_parameters_choose_the_plan_and_classes(api, triton):
    model, outputs = api.upload(zipped({"labels.txt": "cat\ndog"}, scaler())), [InferRequestedOutput("y", 1)]
    result = triton.infer(model, given(np.float32([[1, 2], [4, 3]])), outputs=outputs, parameters={"target": "cpu"})
    assert result.as_numpy("y").tolist() == [[b"4.000000:1:dog"], [b"8.000000:0:cat"]]
    ran = result.get_response().parameters
    assert (ran["partitions"].string_param, ran["batch_size"].int64_param) == ("litert/cpu/eager", 2)
    assert ran["compute_ms"].double_param > 0


@pytest.mark.parametrize(
    ("sent", "status", "mentioned"),
    [
        (message("nothing"), "NOT_FOUND", "'nothing'"),
        (message(model_version="2"), "NOT_FOUND", "one version"),
        (message(tensor={"datatype": "FP64"}), "INVALID_ARGUMENT", "takes FP32"),
        (message(tensor={"name": "é" * 5000}), "INVALID_ARGUMENT", "'x'"),
        (message(tensor={"shape": [-1, 2]}), "INVALID_ARGUMENT", "shape"),
        (message(raw=[b"abc"]), "INVALID_ARGUMENT", "needs 8"),
        (message(raw=[X.tobytes()] * 2), "INVALID_ARGUMENT", "2 raw_input_contents"),
        (message(tensor={"contents": {"fp32_contents": [1, 2]}}), "INVALID_ARGUMENT", "contents alone"),
        (message(raw=(), tensor={"contents": {"fp64_contents": [1, 2]}}), "INVALID_ARGUMENT", "in its fp32_contents"),
        (message(tensor={"parameters": {"shared_memory_region": {"string_param": "a"}}}), "INVALID_ARGUMENT", "shared"),
        (message(outputs=[{"name": "z"}]), "INVALID_ARGUMENT", "['y']"),
        (message(parameters={"target": {"string_param": "tpu"}}), "INVALID_ARGUMENT", "target"),
        (message()[:-1], "INVALID_ARGUMENT", "not the protobuf"),
        (b"\x2a\x01\xff", "INVALID_ARGUMENT", "not the protobuf"),
        (b"\x1a\x01\xff", "INVALID_ARGUMENT", "not the protobuf"),
        (b"\x2a\x00" * 20_000, "RESOURCE_EXHAUSTED", "LITESPLIT_MAX_JSON_FIELDS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_its_status_and_cause(api, triton, sent, status, mentioned):
    with failing(status, mentioned):
        call(api, sent)


def test_a_typed_value_is_refused_and_never_wrapped(api):
    typed = {"datatype": "INT8", "shape": [1], "contents": {"int_contents": [300]}}
    with failing("INVALID_ARGUMENT", "holds 300") as caught:
        call(api, message(api.upload(echo("int8")), (), typed), **{"x-request-id": "mine"})
    assert dict(caught.value.trailing_metadata()) == {"x-request-id": "mine", "litesplit-code": "input_mismatch"}
    assert '"request_id":"mine","method":"gRPC"' in api.server.log


def test_every_error_has_a_status():
    assert set(STATUSES.values()) <= STATUS_CODES.keys()


def test_a_stream_keeps_each_sequence_in_order_and_outlives_an_error(api, triton):
    model, steps = api.upload(accumulator()), 100
    with stream(triton) as reply:
        for step in range(steps):
            for sequence_id, i in (7, 0), ("seven", 2):
                place = {"sequence_id": sequence_id, "sequence_start": not step, "sequence_end": step == steps - 1}
                triton.async_stream_infer(model, given(np.int32([i]), "i"), request_id=f"{step} {i}", **place)
        triton.async_stream_infer(model, given(np.int32([0]), "i"), sequence_id=7)
        triton.async_stream_infer("twice", given(X))
        results = [reply() for _ in range(2 * steps)]
        assert [(result.get_response().id, result.as_numpy("total").item()) for result in results] == [
            (f"{step} {i}", 100 + (step + 1) * (i + 1)) for step in range(steps) for i in (0, 2)
        ]
        assert "has ended" in reply().message()
        last = reply()
        assert last.as_numpy("y").tolist() == [[2, 4]]
        assert last.get_response().parameters["triton_final_response"].bool_param


def test_a_streams_sequence_ends_on_its_model_after_a_rollout(api, triton):
    old, new = api.upload(accumulator(), name="streamed"), api.upload(accumulator(start=200))
    with stream(triton) as reply:

        def step(**place):
            triton.async_stream_infer("streamed", given(np.int32([0]), "i"), sequence_id=8, **place)
            result = reply()
            return result.get_response().parameters["model_id"].string_param, result.as_numpy("total").item()

        assert step(sequence_start=True) == (old, 101)
        ok(api.http.put("/names/streamed", json={"model_id": new}))
        assert [step(sequence_end=True), step(sequence_start=True, sequence_end=True)] == [(old, 102), (new, 201)]


def test_a_stream_can_ask_to_end_at_an_error(triton):
    with stream(triton, headers={"triton_grpc_error": "true"}) as reply:
        triton.async_stream_infer("nothing", given(X))
        assert reply().status() == "StatusCode.NOT_FOUND"


@pytest.mark.parametrize("deadline", [{"client_timeout": 0.3}, {"timeout": 300_000}], ids=["of the call", "parameter"])
def test_a_deadline_stops_the_work_and_is_counted(api, triton, deadline):
    model, late = api.upload(counting_loop()), {"route": INFER, "status": "504"}
    triton.infer(model, looping(1))
    before, workers = api.metric("requests_total", **late), api.pids()
    with failing("DEADLINE_EXCEEDED"):
        triton.infer(model, looping(2**31 - 1), **deadline)
    wait_for(lambda: api.metric("requests_total", **late) == before + 1, 10)
    triton.infer(model, looping(1))
    assert api.pids() == workers


def test_the_repository_loads_counts_and_unloads_for_both_transports(api, triton):
    def states():
        listed = {entry.name: (entry.state, entry.reason) for entry in triton.get_model_repository_index().models}
        with http.InferenceServerClient(f"127.0.0.1:{api.server.port}") as other:
            assert other.is_model_ready("twelve") == triton.is_model_ready("twelve") == (listed["twelve"][0] == "READY")
        assert listed["dozen"] == ("READY", "")
        return listed["twelve"]

    triton.load_model("twelve", config="{}", files={"file:1/model.tflite": (content := scaler(12.5))})
    api.upload(content, name="dozen")
    for bring_back in (
        lambda: triton.load_model("twelve"),
        lambda: triton.infer("twelve", given(np.ones((3, 2), np.float32))),
        lambda: api.upload(content),
    ):
        triton.unload_model("twelve")
        assert states() == ("UNAVAILABLE", "unloaded")
        assert "twelve" not in api.http.post("/v2/repository/index", json={"ready": True}).text
        bring_back()
        assert states() == ("READY", "")
    (counts,) = triton.get_inference_statistics("twelve").model_stats
    assert (counts.inference_count, counts.inference_stats.queue.count) == (3, 1)
    assert counts in triton.get_inference_statistics().model_stats


def test_keys_guard_all_but_health(guarded):
    methods = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods

    def answering(*statuses, **metadata):
        found = set()
        for method in methods:
            try:
                call(guarded, b"", f"/inference.GRPCInferenceService/{method.name}", **metadata)
                status = "OK"
            except grpc.RpcError as error:
                status = error.code().name
            found |= {method.name} if status in statuses else set()
        return found

    served = {method.name for method in methods} - answering("UNIMPLEMENTED")
    assert len(served) == 12
    for metadata in {}, {"authorization": "Bearer bos"}:
        assert served - answering("UNAUTHENTICATED", **metadata) == {"ServerLive", "ServerReady"}
    assert answering("PERMISSION_DENIED", "UNAUTHENTICATED", **USER) == {"RepositoryModelLoad", "RepositoryModelUnload"}
    assert not answering("PERMISSION_DENIED", "UNAUTHENTICATED", "INTERNAL", "UNKNOWN", **ADMIN)
    with grpc.insecure_channel(guarded.server.grpc_address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING


def test_the_limits_hold(guarded):
    with failing("RESOURCE_EXHAUSTED", str(MAX_REQUEST)):
        call(guarded, message(raw=[bytes(MAX_REQUEST)]), **USER)
    with failing("RESOURCE_EXHAUSTED", "raw_input_contents"):
        call(guarded, message(raw=(), tensor={"contents": {"fp32_contents": [0] * (MAX_REQUEST // 16)}}), **USER)


def test_held_bytes_are_bounded_and_given_back(guarded):
    x = np.zeros((1, MAX_REQUEST // 5), np.float32)
    model = guarded.upload(scaler(shape=x.shape))
    with InferenceServerClient(guarded.server.grpc_address) as client:
        for _ in range(3):
            client.infer(model, given(x), headers=USER)
        with stream(client, headers=USER) as reply:
            # Its answer comes first, so those behind it are held.
            loop = guarded.upload(counting_loop())
            client.async_stream_infer(loop, looping(2**31 - 1), timeout=1_500_000, parameters={"target": "torch"})
            for _ in range(2):
                client.async_stream_infer(model, given(x))
            assert "deadline" in reply().message() and reply().as_numpy("y").shape == x.shape
            assert "LITESPLIT_MAX_BUFFERED_BYTES" in reply().message()
        client.infer(model, given(x), headers=USER)


def test_both_http_processes_serve_one_sequence_and_sum_their_metrics(guarded):
    model, totals, pids = guarded.upload(accumulator()), [], set()
    before = guarded.metric("requests_total", method="gRPC", route=INFER, status="200")
    while len(pids) < 2 and len(totals) < 2000:
        own_connection = [("grpc.use_local_subchannel_pool", 1)]
        with InferenceServerClient(guarded.server.grpc_address, channel_args=own_connection) as client:
            place = {"sequence_id": 1, "sequence_start": not totals, "headers": USER}
            totals.append(client.infer(model, given(np.int32([0]), "i"), **place).as_numpy("total").item())
            client.get_server_metadata(headers=USER | {"x-request-id": "which"})
        pids = {line.split('"pid":')[1].split(",")[0] for line in guarded.server.log.splitlines() if '"which"' in line}
    assert len(pids) == 2 and totals == list(range(101, 101 + len(totals)))
    assert guarded.metric("requests_total", method="gRPC", route=INFER, status="200") == before + len(totals)


def stepper(api, protocol, reference, key):
    """A function that takes a step, on a new connection and so through either process, and gives its total or code."""
    headers = {"authorization": f"Bearer {key}"}

    def over_http(**place):
        closing = headers | {"connection": "close"}
        if protocol == "infer":
            body = {"model_id": reference, "inputs": {"i": [0]}, "signature": "add", **place}
            reply = api.http.post("/infer", json=body, headers=closing)
            return reply.json()["outputs"]["total"]["data"][0] if reply.is_success else reply.status_code
        body = {"inputs": [{"name": "i", "datatype": "INT32", "shape": [1], "data": [0]}], "parameters": place}
        reply = api.http.post(f"/v2/models/{reference}/infer", json=body, headers=closing)
        return reply.json()["outputs"][0]["data"][0] if reply.is_success else reply.status_code

    def over_grpc(**place):
        inputs = given(np.int32([0]), "i")
        with InferenceServerClient(api.server.grpc_address, channel_args=[("grpc.use_local_subchannel_pool", 1)]) as c:
            try:
                if protocol == "grpc":
                    return c.infer(reference, inputs, headers=headers, **place).as_numpy("total").item()
                with stream(c, headers=headers | {"triton_grpc_error": "true"}) as reply:
                    c.async_stream_infer(reference, inputs, **place)
                    if isinstance(result := reply(), Exception):
                        raise result
                return result.as_numpy("total").item()
            except InferenceServerException as error:
                return {"StatusCode.NOT_FOUND": 404, "StatusCode.FAILED_PRECONDITION": 409}[error.status()]

    return over_http if protocol in ("infer", "v2") else over_grpc


@pytest.mark.parametrize("protocol", ["infer", "v2", "grpc", "stream"])
def test_a_sequence_belongs_to_the_key_that_started_it(guarded, protocol):
    guarded.upload(accumulator(), name=protocol)
    mine = partial(stepper(guarded, "infer", protocol, "user"), sequence_id=protocol)
    theirs, admins, also_mine = (
        partial(stepper(guarded, protocol, protocol, key), sequence_id=protocol) for key in ("other", "boss", "user")
    )
    assert [mine(sequence_start=True), theirs(), theirs(sequence_end=True), admins()] == [101, 404, 404, 404]
    assert [also_mine(), theirs(sequence_start=True), mine(), theirs(sequence_end=True)] == [102, 101, 103, 102]
    ok(guarded.http.put(f"/names/{protocol}", json={"model_id": guarded.upload(accumulator(start=200))}))
    assert [theirs(), theirs(sequence_start=True), also_mine(), theirs()] == [404, 201, 104, 202]


def test_no_worker_is_given_a_key(guarded):
    for pid in *guarded.pids(), *guarded.pids("inspection"):
        assert "boss" not in psutil.Process(pid).environ().get("LITESPLIT_API_KEYS", "")


def test_no_two_servers_share_a_port(guarded):
    with socket.create_server(("127.0.0.1", 0)) as listener, reserve_port(listener, 0) as starting:
        taken = listener.getsockname()[1], starting.getsockname()[1], int(guarded.server.grpc_address.split(":")[1])
        for port in taken:
            with pytest.raises(BadConfiguration, match="in use"):
                reserve_port(listener, port)


def test_sigterm_finishes_what_was_accepted_and_ends_idle_streams(guarded):
    """This stops the module's server, so it comes last."""
    loop, outcomes, done = guarded.upload(counting_loop()), [], threading.Event()
    with ExitStack() as stack:
        client = stack.enter_context(InferenceServerClient(guarded.server.grpc_address))
        reply = stack.enter_context(stream(client, headers=USER))
        client.async_stream_infer("twice", given(X))
        reply()
        slow = {"timeout": 2_000_000, "parameters": {"target": "torch"}, "headers": USER}
        client.async_infer(loop, looping(2**31 - 1), lambda result, error: (outcomes.append(error), done.set()), **slow)
        wait_for(lambda: guarded.metric("queue_depth"))
        channel = stack.enter_context(grpc.insecure_channel(guarded.server.grpc_address))
        watched = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watched).status == health_pb2.HealthCheckResponse.SERVING
        guarded.server.process.terminate()
        assert next(watched).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert "The server is stopping" in reply().message()
        # The worker and the HTTP process both watch the request's own deadline, and either may say so first.
        assert done.wait(30) and re.match("The deadline passed .*: raise timeout_ms", outcomes[0].message())
    assert guarded.server.process.wait(15) == 0
    assert "Traceback" not in guarded.server.log
