import hashlib
import io
import re
import zipfile

import pytest
from pydantic import TypeAdapter

from litesplit.api.codec.schemas.models import AdviceReply, ReportReply
from litesplit.engine.results.encoding import to_plain
from tests.graphs import EXTERNAL_WEIGHTS, beside, interrupted, one_node, scaler, with_external_weights
from tests.service.client import ok, own_server, refused


def test_an_upload_is_known_by_its_bytes_in_either_form(api):
    content = scaler(11)
    first = api.http.post("/models", files={"file": ("naïve model.tflite", content)})
    again = api.http.post("/models", content=content, params={"name": "Eleven"})
    assert (first.status_code, first.json()["names"], again.status_code) == (201, [], 200)
    tensor = {"dtype": "float32", "shape": [1, 2], "quantization": None}
    signature = {
        "key": "default",
        "subgraph": 0,
        "inputs": [{"name": "x", **tensor}],
        "outputs": [{"name": "y", **tensor}],
    }
    wanted = {"id": hashlib.sha256(content).hexdigest(), "names": ["Eleven"], "size_bytes": len(content)}
    wanted |= {"task": None, "tasks": ["classification", "embedding"], "takes": "array", "metadata": None}
    assert (
        ok(api.http.get("/models/Eleven"))
        == again.json()
        == wanted | {"runnable": True, "problem": None, "quarantined": False, "signatures": [signature]}
    )


def test_a_name_moves_to_other_bytes_and_goes_with_its_model(api):
    old = api.upload(scaler(12), name="moving")
    assert api.answer("moving", {"x": [[1, 1]]}) == [[12, 12]]
    api.upload(scaler(13), name="moving")
    assert api.answer("moving", {"x": [[1, 1]]}) == [[13, 13]]
    assert ok(api.http.get(f"/models/{old}"))["names"] == []
    assert api.http.delete("/models/moving").status_code == 204
    refused(api.infer("moving", {"x": [[1, 1]]}), 404, "unknown_model", "moving")
    assert ok(api.http.post("/models", content=scaler(13)))["names"] == []


def test_pages_list_every_model_once(api):
    uploaded = {api.upload(scaler(factor)) for factor in range(20, 25)}
    listed, after = [], ""
    while after is not None:
        page = ok(api.http.get("/models", params={"limit": 2, "after": after}))
        listed, after = listed + [model["id"] for model in page["models"]], page["next"]
    assert listed == sorted(set(listed))
    assert uploaded <= set(listed)


@pytest.mark.parametrize("name", ["stats", "../up", "a b", "-a", "a" * 64, "a\n"])
def test_a_bad_name_is_refused(api, name):
    refused(api.http.post("/models", content=scaler(), params={"name": name}), 400, "malformed_request", "name")


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "empty"), (b"<html>404", "a web page"), (scaler()[:300], "cut short")]
)
def test_a_file_that_is_no_model_is_refused(api, content, cause):
    refused(api.http.post("/models", content=content), 422, "invalid_model", cause)


def test_a_model_that_cannot_run_can_be_partitioned_and_says_why(api):
    model = ok(api.http.post("/models", content=one_node("FlexErf")))
    assert not model["runnable"]
    refused(api.infer(model["id"], {}), 422, "model_not_runnable", "FlexErf")
    assert ok(api.http.get(f"/models/{model['id']}/partitions"))["summary"]["delegated_nodes"] == 0


@pytest.mark.parametrize(
    ("query", "claimed"),
    [("", 6), ("target=cpu", 0), ("target=litert-gpu", 4), ("target=litert-gpu&max_delegated_partitions=0", 5)],
)
def test_reports_and_advice_follow_their_schemas(api, query, claimed):
    model = api.upload(interrupted())
    for route, schema in ("partitions", ReportReply), ("advice", AdviceReply):
        reply = ok(api.http.get(f"/models/{model}/{route}?{query}"))
        assert to_plain(TypeAdapter(schema).validate_python(reply)) == reply
        assert reply["summary"]["delegated_nodes"] == claimed


@pytest.mark.parametrize(
    ("query", "named"), [("target=gpu", "litert-gpu"), ("targt=cpu", "targt"), ("max_delegated_partitions=-1", "-1")]
)
def test_a_bad_query_is_refused(api, query, named):
    refused(api.http.get(f"/models/{api.upload(scaler())}/partitions?{query}"), 400, "malformed_request", named)


def test_the_docs_page_loads_nothing_from_elsewhere(api):
    links = re.findall(r"""(?:src|href)="(.*?)"|url: '(.*?)'""", api.http.get("/docs").text)
    assert len(links) >= 3
    assert all(link.startswith("/") and api.http.get(link).is_success for link in map("".join, links))


def test_models_and_names_survive_a_restart(tmp_path):
    with own_server(store=tmp_path) as api:
        api.upload(scaler(3), name="kept")
    with own_server(store=tmp_path) as api:
        assert api.answer("kept", {"x": [[1, 2]]}) == [[3, 6]]


def test_a_signature_that_cannot_run_is_refused_and_its_neighbour_served(api):
    model = api.http.post("/models", content=beside(lambda net, x: net.op("FlexErf", x))).json()
    assert (model["runnable"], ["problem" in each for each in model["signatures"]]) == (True, [False, True])
    request = {"model_id": model["id"], "inputs": {"x": [1, 2]}}
    assert api.http.post("/infer", json=request | {"signature": "double"}).json()["outputs"]["y"]["data"] == [2, 4]
    refused(api.http.post("/infer", json=request | {"signature": "other"}), 422, "model_not_runnable", "Flex")


def test_external_weights_are_uploaded_in_a_zip_with_their_model(api):
    alone = api.http.post("/models", content=with_external_weights()).json()
    assert "upload the two as one zip" in alone["problem"]
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr("model.tflite", with_external_weights())
        archive.writestr("data/weights.bin", EXTERNAL_WEIGHTS)
    (model,) = api.http.post("/models", content=zipped.getvalue()).json()["models"]
    reply = api.http.post("/infer", json={"model_id": model["id"], "inputs": {"t0": [1, 2]}})
    assert reply.json()["outputs"]["y"]["data"] == [11, 22]
