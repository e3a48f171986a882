"""Rollouts, through two servers on one folder. The second has two HTTP processes."""

import base64
import os
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import count

import httpx
import pytest

from litesplit.api.service.names.rollouts import signature_differences
from litesplit.store.models import ModelStore
from tests.cli.command import saved
from tests.files import zipped
from tests.graphs import accumulator, echo, one_node, scaler
from tests.service.client import Client, at_once, ok, own_server, refused
from tools.local_server import ROOT, Server, wait_for

pytestmark = pytest.mark.xdist_group("names")
ONE = {"x": [[1, 2]]}
FACTORS = count(1000)


@pytest.fixture(scope="module")
def other(shared_server, tmp_path_factory):
    loaded = saved(tmp_path_factory.mktemp("load") / "at-start.tflite", scaler(999))
    listed = Client(shared_server).upload(scaler(998), name="listed")
    flags = "--load", loaded, "--warm", "listed", "--warm", "absent"
    with own_server(*flags, store=shared_server.folder / "store", http_workers=2) as api:
        api.held_when_ready, api.listed = held(api), listed
        # A new connection for each request, so that both HTTP processes get some.
        with httpx.Client(
            base_url=api.http.base_url, headers={"connection": "close"}, trust_env=False, timeout=120
        ) as http:
            api.http = http
            yield api


@pytest.fixture
def name():
    return f"Name.{next(FACTORS)}"


def held(api):
    """The models that every inference worker holds."""
    return set.intersection(*(set(w["models"]) for w in ok(api.http.get("/workers")) if w["role"] == "inference"))


def scalers(api, how_many):
    return {api.upload(scaler(factor := next(FACTORS))): factor for _ in range(how_many)}


def put(api, name, model_id, **fields):
    return api.http.put(f"/names/{name}", json={"model_id": model_id, **fields})


def history(reply):
    described = ok(reply)
    assert described["model_id"] == described["history"][0]["model_id"]
    return [entry["model_id"] for entry in described["history"]]


def test_a_server_is_ready_once_it_has_warmed_what_it_started_with_and_so_is_a_restarted_worker(other):
    loaded = ok(other.http.get("/names/at-start"))["model_id"]
    assert other.held_when_ready == {loaded, other.listed}
    assert "cannot warm model absent" in other.server.log
    other.answer(used := other.upload(scaler(997)), ONE)
    with httpx.Client(base_url=other.http.base_url, trust_env=False, timeout=120) as http:
        one_process = Client(Server(other.server.process, other.server.folder, http))
        one_process.answer(used, ONE)
        os.kill(killed := one_process.pids()[0], signal.SIGKILL)
        wait_for(lambda: one_process.pids()[0] not in (None, killed) and http.get("/readyz").is_success)
        assert held(one_process) >= {loaded, other.listed, used}


def test_a_rollout_warms_every_worker_and_rollbacks_retrace_it(api, name):
    first, second, third = factors = scalers(api, 3)
    start = datetime.now(UTC).replace(microsecond=0)
    for model in first, second, second, third:
        assert ok(put(api, name, model))["notes"] == [] and model in held(api)
    read = api.http.get(f"/names/{name}")
    assert history(read) == [third, second, first] and read.json()["name"] == name
    assert start <= datetime.fromisoformat(read.json()["history"][0]["at"]) <= datetime.now(UTC)
    for left in [second, first], [first]:
        assert history(api.http.post(f"/names/{name}/rollback")) == left
        reply = ok(api.infer(name, ONE))
        assert (reply["model_id"], reply["outputs"]["y"]["data"][0][0]) == (left[0], factors[left[0]])
    refused(api.http.post(f"/names/{name}/rollback"), 409, "no_earlier_model")
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}
    assert ok(api.http.post(f"/v2/models/{name}/infer", json={"inputs": [tensor]}))["parameters"]["model_id"] == first


def test_the_manuals_walk_through_runs(api, tmp_path):
    script = re.findall(r"## Rollouts.*?```sh\n(.*?)```", (ROOT / "docs" / "operations.md").read_text(), re.DOTALL)[0]
    for version in 1, 2:
        saved(tmp_path / f"v{version}.tflite", scaler(990 + version))
    script = script.replace("curl", "curl --noproxy '*'").replace("localhost:8000", f"127.0.0.1:{api.server.port}")
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, capture_output=True, check=True)
    assert api.answer("prod", ONE) == [[991, 1982]]


def test_the_targets_that_callers_use_are_warmed_too(api, name):
    first, second = scalers(api, 2)
    ok(put(api, name, first))
    api.answer(name, ONE, target="auto")
    ok(put(api, name, second))
    assert list((api.server.folder / "store" / "tuned" / second).iterdir())


@pytest.mark.parametrize(
    ("content", "why"),
    [(scaler(shape=(1, 3)), "shape of input 'x' would be [1, 3]"), (one_node("FlexErf"), "cannot run")],
    ids=["another shape", "not runnable"],
)
def test_a_model_that_would_break_callers_needs_force_and_can_be_rolled_back(api, name, content, why):
    good, bad = api.upload(scaler(), name=name), api.upload(content)
    refused(put(api, name, bad), 409, "incompatible_model", why)
    assert history(api.http.get(f"/names/{name}")) == [good]
    assert history(put(api, name, bad, force=True)) == [bad, good]
    assert history(api.http.post(f"/names/{name}/rollback")) == [good]


UPLOADS = {
    "raw": lambda api, name, content: api.http.post("/models", content=content, params={"name": name}),
    "form": lambda api, name, content: api.http.post("/models", files={"file": content}, data={"name": name}),
    "v2": lambda api, name, content: api.http.post(
        f"/v2/repository/models/{name}/load", json={"parameters": {"file:1/m": base64.b64encode(content).decode()}}
    ),
}


@pytest.mark.parametrize("way", UPLOADS)
def test_an_upload_that_cannot_run_is_stored_and_takes_no_name_from_one_that_runs(api, name, way):
    good = api.upload(scaler(), name=name)
    reply = UPLOADS[way](api, name, one_node(f"Flex{name}"))
    assert reply.status_code == 409 and (way == "v2" or reply.json()["code"] == "incompatible_model")
    stored = ok(api.http.get(f"/models/{re.search('[0-9a-f]{64}', reply.text)[0]}"))
    assert (stored["names"], stored["runnable"], f"Flex{name}" in stored["problem"]) == ([], False, True)
    assert history(api.http.get(f"/names/{name}")) == [good]


def test_an_upload_that_cannot_run_takes_a_free_name_or_one_whose_model_cannot_run(api, name):
    first, second = (api.upload(one_node(operator), name=name) for operator in ("FlexA", "FlexB"))
    assert history(api.http.get(f"/names/{name}")) == [second, first]


def test_a_bundle_with_a_model_that_cannot_run_moves_none_of_its_names(api, name):
    def upload(**members):
        bundle = zipped({f"{stem}.tflite": content for stem, content in members.items()})
        return api.http.post("/models", content=bundle, params={"name": name})

    ok(upload(a=scaler(2), b=scaler(3)))
    refused(upload(a=scaler(4), b=one_node("FlexErf"), c=scaler(5)), 409, "incompatible_model", f"{name}.b")
    assert [api.answer(f"{name}.{stem}", ONE) for stem in "ab"] == [[[2, 4]], [[3, 6]]]
    refused(api.http.get(f"/names/{name}.c"), 404, "unknown_model")


def bundle_names(api, name, members):
    models = ok(api.http.post("/models", content=zipped(dict(members)), params={"name": name}))["models"]
    return {model["path"]: model["names"] for model in models}


def test_the_names_of_a_bundles_models_do_not_depend_on_their_order(api, name):
    paths = "a/model.tflite", "b/model.tflite", "b/head.tflite", "x y.tflite", "x_y.tflite"
    members = [(path, scaler(next(FACTORS))) for path in paths]
    names = bundle_names(api, name, members)
    assert names == bundle_names(api, name, members[::-1])
    assert [names[path] for path in paths[:3]] == [[f"{name}.{end}"] for end in ("a.model", "b.model", "head")]
    assert all(len(history(api.http.get(f"/names/{own}"))) == 1 for (own,) in names.values())


@pytest.mark.parametrize("length", [45, 63])
def test_bundles_and_members_whose_long_names_start_alike_share_no_name(api, name, length):
    paths = "a.tflite", *(f"{'m' * 70}{middle}{'m' * 70}.tflite" for middle in "12")
    names = [
        bundle_names(api, name.ljust(length - 3, "x") + version, [(path, scaler(next(FACTORS))) for path in paths])
        for version in ("-v1", "-v2")
    ]
    every = {own for bundle in names for (own,) in bundle.values()}
    assert len(every) == 6 and all(len(history(api.http.get(f"/names/{own}"))) == 1 for own in every)
    assert names[1]["a.tflite"][0].endswith("x-v2.a")


def test_a_bundle_with_two_models_at_one_path_is_refused(api, name):
    bundle = zipped({"a.tflite": scaler(2), "b.tflite": scaler(3)}).replace(b"b.tflite", b"a.tflite")
    refused(api.http.post("/models", content=bundle, params={"name": name}), 422, "invalid_model", "two different")


def test_what_counts_as_another_signature():
    x = {"name": "x", "dtype": "int8", "shape": [1], "quantization": {"scale": [0.5]}}
    a = {"key": "a", "subgraph": 0, "inputs": [x, x | {"name": "z"}], "outputs": [x]}
    b = a | {"key": "b"}
    assert not any(signature_differences([a, b], [a | {"subgraph": 3, "inputs": a["inputs"][::-1]}, b]))
    changes = {"dtype": "uint8"}, {"shape": [-1]}, {"quantization": {"scale": [0.25]}}, {"name": "y"}
    for new in [a], [b, a], [a | {"problem": "no"}, b], *([a | {"outputs": [x | each]}, b] for each in changes):
        assert len(list(signature_differences([a, b], new))) == 1


def test_a_model_with_damaged_bytes_takes_no_name(api, name):
    (model,) = scalers(api, 1)
    blob = api.server.folder / "store" / "blobs" / model
    blob.write_bytes(blob.read_bytes()[::-1])
    refused(put(api, name, model), 409, "incompatible_model", "no longer have that hash")
    refused(api.http.get(f"/names/{name}"), 404, "unknown_model")
    api.http.delete(f"/models/{model}").raise_for_status()


def test_a_rollback_to_a_deleted_model_moves_nothing_until_it_is_uploaded_again(api, name):
    first, second = factors = scalers(api, 2)
    for model in factors:
        ok(put(api, name, model, warm=False))
    api.http.delete(f"/models/{first}").raise_for_status()
    refused(api.http.post(f"/names/{name}/rollback"), 409, "no_earlier_model", first)
    assert ok(api.infer(name, ONE))["model_id"] == second
    api.upload(scaler(factors[first]))
    assert history(api.http.post(f"/names/{name}/rollback")) == [first]


def test_deleting_a_name_leaves_its_model_and_a_model_with_several_names_goes_only_by_force(api, name):
    (model,) = scalers(api, 1)
    for each in "abc":
        ok(put(api, name + each, name + "a" if each != "a" else model))
    assert api.http.delete(f"/names/{name}a").status_code == 204
    refused(api.infer(name + "a", ONE), 404, "unknown_model")
    page = ok(api.http.get("/names", params={"after": name, "limit": 1}))
    assert page == {"names": [{"name": name + "b", "model_id": model}], "next": name + "b"}
    for reference in f"{name}b", model, f"{model}?force=false":
        refused(api.http.delete(f"/models/{reference}"), 409, "model_in_use", f"{name}b", f"{name}c", "force=true")
    assert ok(api.infer(name + "c", ONE))["model_id"] == model
    assert api.http.delete(f"/models/{name}b?force=true").status_code == 204
    for reply in api.http.get(f"/names/{name}c"), api.http.delete(f"/names/{name}c"), put(api, name, model):
        refused(reply, 404, "unknown_model")


@pytest.mark.parametrize("deleter", ["the same server", "another server"])
def test_the_metrics_drop_a_deleted_model_and_count_it_anew_if_it_returns(api, other, deleter):
    gone, kept = factors = scalers(other, 2)
    at_once(lambda model: other.answer(model, ONE), [gone, kept] * 6)
    assert other.metric("samples_total", model=gone) == 6
    (other if deleter == "the same server" else api).http.delete(f"/models/{gone}").raise_for_status()
    wait_for(lambda: gone not in other.http.get("/metrics").text, 20)
    other.answer(other.upload(scaler(factors[gone])), ONE)
    for _ in range(4):
        assert [other.metric("samples_total", model=model) for model in (gone, kept)] == [1, 6]


def test_a_change_can_depend_on_what_the_name_holds(api, name):
    first, second = scalers(api, 2)
    ok(put(api, name, first, if_model_id=""))
    refused(put(api, name, second, if_model_id=""), 409, "name_moved", first)
    ok(put(api, name, second, if_model_id=first))
    ok(api.http.post(f"/names/{name}/rollback", json={"if_model_id": second}))
    refused(api.http.post(f"/names/{name}/rollback", json={"if_model_id": second}), 409, "name_moved")


@pytest.mark.parametrize(
    ("bad_name", "body"),
    [
        *((each, b'{"model_id": "m"}') for each in ("stats", "a" * 64, "-a", "%C3%A9", "a%0A")),
        *(("a", each) for each in (b"", b"[]", b'{"model_id": 1}', b'{"model_id": "m", "forse": true}')),
        ("a", b'{"model_id": "m", "force": "no"}'),
    ],
)
def test_a_bad_name_or_body_is_refused(api, bad_name, body):
    refused(api.http.put(f"/names/{bad_name}", content=body), 400, "malformed_request")


def test_two_servers_move_one_name_at_once_under_load_and_no_request_is_lost(api, other, name):
    factors, stop = scalers(api, 5), threading.Event()
    first, *rest = factors
    ok(put(api, name, first))

    def client(server):
        """Goes on until it has been answered by the model that ends up with the name."""
        seen = []
        while not (stop.is_set() and seen[-1:] == ids[:1]):
            reply = ok(server.infer(name, {"x": [[len(seen), 1]]}))
            factor = factors[reply["model_id"]]
            assert reply["outputs"]["y"]["data"] == [[factor * len(seen), factor]]
            seen.append(reply["model_id"])
            stop.wait(0.01)

    ids = []
    with ThreadPoolExecutor(2) as threads:
        clients = [threads.submit(client, server) for server in (api, other)]
        try:
            at_once(lambda pair: ok(put(pair[0], name, pair[1])), zip([api, other] * 2, rest, strict=True))
        finally:
            ids = history(other.http.get(f"/names/{name}"))
            stop.set()
    assert [each.result() for each in clients] == [None, None]
    assert sorted(ids) == sorted(factors) and ids == history(api.http.get(f"/names/{name}"))


def test_a_server_warms_what_another_has_announced(api, other, name):
    first, second = scalers(api, 2)
    ok(put(api, name, first))
    ModelStore(str(api.server.folder / "store")).naming.set_upcoming(name, second)
    wait_for(lambda: ok(other.infer(name, ONE))["model_id"] == first and second in held(other))


@pytest.fixture(params=["two workers", "two HTTP processes"])
def either(request, api):
    return api if request.param == "two workers" else request.getfixturevalue("other")


def step(api, reference, sequence, **fields):
    reply = ok(api.infer(reference, {"i": [0]}, signature="add", sequence_id=sequence, **fields))
    return reply["model_id"], reply["outputs"]["total"]["data"][0]


def test_sequences_end_on_the_model_that_they_began_on(either, name):
    old, new = either.upload(accumulator(), name=name), either.upload(accumulator(start=200))
    early, late = [f"{name} early {n}" for n in range(4)], [f"{name} late {n}" for n in range(4)]
    assert {step(either, name, each, sequence_start=True) for each in early} == {(old, 101)}
    ok(put(either, name, new))
    assert {step(either, name, each, sequence_start=True) for each in late} == {(new, 201)}
    assert {step(either, name, each) for each in early} == {(old, 102)}
    # One is started again, and leaves its first state behind on the model that the name then returns to.
    assert step(either, name, again := early.pop(), sequence_start=True) == (new, 201)
    ok(either.http.post(f"/names/{name}/rollback"))
    assert {step(either, name, each, sequence_end=True) for each in [*late, again]} == {(new, 202)}
    assert {step(either, name, each, sequence_end=True) for each in early} == {(old, 103)}
    refused(either.infer(name, {"i": [0]}, signature="add", sequence_id=late[0]), 404, "unknown_sequence")


def test_a_sequence_is_not_mistaken_for_one_of_the_same_id_on_the_new_model(either, name):
    old, new = either.upload(accumulator(), name=name), either.upload(accumulator(start=200))
    step(either, name, name, sequence_start=True)
    step(either, new, name, sequence_start=True)
    ok(put(either, name, new))
    assert [step(either, name, name), step(either, new, name)] == [(old, 102), (new, 202)]


def test_a_sequence_outlives_a_forced_move_to_other_signatures(either, name):
    old = either.upload(accumulator(), name=name)
    step(either, name, name, sequence_start=True)
    ok(put(either, name, either.upload(echo("string")), force=True))
    assert step(either, name, name) == (old, 102)
    tensor = {"name": "i", "datatype": "INT32", "shape": [1], "data": [0]}
    request = {"inputs": [tensor], "parameters": {"sequence_id": name, "sequence_end": True}}
    assert ok(either.http.post(f"/v2/models/{name}/infer", json=request))["outputs"][0]["data"] == [103]
