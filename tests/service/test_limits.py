import gzip
import json

import numpy as np
import pytest

from tests.files import picture, zipped
from tests.graphs import GraphBuilder, chain, echo, packed, scaler, sharing_one_vector, weighty
from tests.service.client import own_server, refused
from tools.local_server import wait_for

pytestmark = pytest.mark.xdist_group("limits")
LIMITS = {
    "max_upload_bytes": 500_000,
    "max_request_bytes": 100_000,
    "max_reply_bytes": 1000,
    "max_json_lists": 5000,
    "max_json_fields": 500,
    "max_strings": 100,
    "max_nodes": 50,
    "max_call_depth": 2,
    "max_bundle_bytes": 1_000_000,
    "max_bundle_files": 4,
    "max_image_pixels": 10_000,
    "max_samples": 8,
}


@pytest.fixture(scope="module")
def strict():
    with own_server(**LIMITS) as api:
        api.upload(scaler(), name="twice")
        yield api


def nested_calls(depth):
    graphs = []
    for index in range(depth + 1):
        net = GraphBuilder()
        x, branches = net.input((1,)), {"then_subgraph_index": index + 1, "else_subgraph_index": index + 1}
        y = net.op("IF", net.constant([True], "bool"), x, dtype="float32", **branches) if index < depth else x
        graphs.append(net.graph(y))
    return packed(*graphs)


def post(route, content, **options):
    return lambda api: api.http.post(route, content=content, **options)


def asking(x):
    return json.dumps({"model_id": "twice", "inputs": {"x": x}}).encode()


EXCESSES = [
    ("max_upload_bytes", post("/models", weighty(1))),
    ("max_upload_bytes", lambda api: api.http.post("/models", content=iter([bytes(100_000)] * 6))),
    ("max_upload_bytes", lambda api: api.http.post("/models", files={"file": weighty(1)})),
    ("max_request_bytes", post("/infer", bytes(100_001))),
    ("max_request_bytes", post("/infer", gzip.compress(bytes(10**7)), headers={"Content-Encoding": "gzip"})),
    ("max_reply_bytes", lambda api: api.infer(api.upload(echo("int32")), {"x": [1] * 251})),
    ("max_json_depth", post("/infer", asking(json.loads("[" * 40 + "]" * 40)))),
    ("max_json_depth", post("/infer", b"[" * 4000)),
    ("max_json_lists", post("/infer", asking([[]] * 6000))),
    ("max_json_fields", lambda api: api.infer("twice", {f"x{n}": 0 for n in range(2000)})),
    ("max_strings", lambda api: api.infer(api.upload(echo("string")), {"x": ["a"] * 3000})),
    ("max_samples", lambda api: api.send("twice", *[b""] * 9)),
    ("max_nodes", post("/models", chain(51))),
    ("max_call_depth", post("/models", nested_calls(3))),
    ("max_model_memory_bytes", post("/models", scaler(shape=(25_000, 1_000_000)))),
    ("max_bundle_bytes", post("/models", zipped({"a.task": zipped({"a.tflite": bytes(2_000_000)})}))),
    ("max_bundle_files", post("/models", zipped({f"{n}.tflite": scaler(n) for n in range(5)}))),
    ("max_image_pixels", lambda api: api.send("twice", picture(np.zeros((101, 100))))),
    ("max_samples", post("/infer", asking([[1, 2]] * 9))),
]


@pytest.mark.parametrize(("limit", "exceed"), EXCESSES, ids=[limit for limit, _ in EXCESSES])
def test_what_passes_a_limit_is_refused_with_its_name(strict, limit, exceed):
    refused(exceed(strict), 413, "too_large", f"LITESPLIT_{limit.upper()}")
    assert strict.metric("worker_restarts_total") == 0


def test_what_just_meets_the_limits_is_taken(strict):
    for model in chain(50), nested_calls(2):
        strict.upload(model)
    assert strict.answer("twice", {"x": [[1, 2]] * 8}) == [[2, 4]] * 8


def test_tables_that_all_point_at_one_vector_are_refused(api):
    refused(api.http.post("/models", content=sharing_one_vector()), 422, "invalid_model", "unfold past the limit")


@pytest.mark.parametrize("target", ["torch", "cpu"])
def test_a_shape_that_a_request_makes_cannot_take_the_memory(api, target):
    net = GraphBuilder()
    filled = net.op("FILL", net.input((2,), "int32", name="size"), net.constant(1), shape=(-1, -1), dtype="float32")
    model = api.upload(packed(net.graph(filled)))
    assert api.infer(model, {"size": [1_000_000, 25_000]}, target=target).status_code in (413, 422)
    assert api.answer(model, {"size": [1, 2]}, target=target) == [[1, 1]]


def test_models_leave_a_worker_least_recently_used_first():
    with own_server(worker_memory_bytes=250 << 20) as api:
        first, second, third = (api.upload(weighty(96, seed)) for seed in range(3))
        api.answer(api.upload(echo("float32")), {"x": [1]})
        for model in first, second, first, third:
            api.answer(model, {"x": [[0] * 1024]})
        held = wait_for(lambda: third in (models := api.http.get("/workers").json()[0]["models"]) and models)
        assert set(held) == {first, third}
