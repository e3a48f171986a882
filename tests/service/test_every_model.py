"""Every route and every command on every shared model. Each may refuse a model, and none may meet a bug."""

import json
import subprocess
import sys

import numpy as np

from benchmarks.models import FOLDER
from litesplit.cli.main import cli
from litesplit.config import Limits
from litesplit.engine.options import FixTarget, TargetName
from litesplit.engine.tflite.reader import read_model
from tests.files import bundled_models, picture
from tests.service.client import ok
from tests.shared_models import content_of, each_model, sample_for
from tools.local_server import ROOT

# The slice is one small model with integer outputs.
EVERY_MODEL = each_model(lambda _: True, one_in=1000, first="tf_nms")
PICTURE = picture(np.random.default_rng(0).integers(0, 256, (48, 64, 3)))
# Enough for all but a few models, on which running out of time is tried instead.
SECONDS = 20
# One process runs a model's commands, since importing torch takes longer than most of them.
PROGRAM = """
import json, sys
from litesplit.cli.main import cli

for arguments in json.load(sys.stdin):
    print("litesplit", *arguments, file=sys.stderr, flush=True)
    assert cli(arguments, standalone_mode=False) in (None, 1, 3, 4)
"""


def first_sample(case):
    """The key of the first signature of the file's first model, and inputs for it."""
    content = content_of(case)
    model = read_model(next(iter((bundled_models(content, Limits()) or {"": content}).values())))
    signature = model.entry_points[0]
    tensors = model.graphs[signature.subgraph].tensors
    texts = {
        name: np.full(tensors[i].shape, "a") for name, i in signature.inputs.items() if tensors[i].dtype == "string"
    }
    return signature.key, sample_for(case | {"values": case.get("values", {}) | texts}, model, signature, 0) | texts


def requests(model_id, key, inputs):
    """Each route's method and path, with the arguments of one request."""
    tensors = {name: {"shape": x.shape, "data": x.ravel().tolist()} for name, x in inputs.items()}
    run, patience = {"signature": key, "inputs": tensors}, {"timeout_ms": 1000 * SECONDS}
    yield "PUT", "/names/{name}", {"json": {"model_id": model_id}}
    for target in TargetName:
        yield "GET", "/models/{id}/partitions", {"params": {"target": target.value}}
        yield "GET", "/models/{id}/advice", {"params": {"target": target.value}}
        yield "POST", "/infer", {"json": {"model_id": model_id, "target": target.value, **run}}
    yield "POST", "/models/{id}/compare", {"json": {"signature": key}}
    yield "PUT", "/models/{id}/settings", {"json": {}}
    yield "POST", "/models/{id}/predict", {"files": {"file": PICTURE}, "data": {"mean": 0, "std": 255}}
    yield "POST", "/models/{id}/verify", {"json": patience}
    for target in FixTarget:
        yield "POST", "/models/{id}/fix", {"json": {"target": target.value, **patience}}


def open_protocol_request(api, model_id, inputs):
    declared = api.http.get(f"/v2/models/{model_id}").json().get("inputs", ())
    given = ((each, inputs[each["name"]]) for each in declared if each["name"] in inputs)
    return {"inputs": [each | {"shape": x.shape, "data": x.ravel().tolist()} for each, x in given]}


@EVERY_MODEL
def test_no_route_meets_a_bug(api, case):
    uploaded, (key, inputs) = ok(api.http.post("/models", content=content_of(case))), first_sample(case)
    model_id = uploaded.get("models", [uploaded])[0]["id"]
    planned = list(requests(model_id, key, inputs))
    planned.append(("POST", "/v2/models/{name}/infer", {"json": open_protocol_request(api, model_id, inputs)}))
    routes = {
        (verb.upper(), path) for path, verbs in ok(api.http.get("/openapi.json"))["paths"].items() for verb in verbs
    }
    others = routes - {each[:2] for each in planned} - {("POST", "/models")}
    # The others need no body. Those that delete come last, and the name goes before its model.
    planned += [
        (*route, {}) for route in sorted(others, key=lambda route: (route[0] == "DELETE", "{id}" in route[1], route))
    ]
    bugs = []
    for verb, path, arguments in planned:
        reply = api.http.request(verb, path.format(id=model_id, name=f"every-{model_id[:8]}"), **arguments)
        if reply.status_code == 500 or "worker_lost" in reply.text[:1000]:
            bugs.append((verb, path, arguments.get("params"), reply.text))
        assert reply.status_code != 400 or path.startswith("/v2") or "predict" in path, (path, reply.text)
    assert not bugs, api.server.log[-3000:]


@EVERY_MODEL
def test_no_command_meets_a_bug(case, tmp_path):
    model, (key, inputs) = FOLDER / case["file"], first_sample(case)
    np.savez(tmp_path / "x.npz", **inputs)
    (tmp_path / "x.png").write_bytes(PICTURE)
    patience, signature = ("--timeout", SECONDS), ("--signature", key)
    commands = [
        *(["partition", model, "--target", target, "--whole"] for target in TargetName),
        ["partition", model, "--target", "ml-drift", "--json"],
        ["verify", model, *patience],
        ["verify", model, tmp_path / "x.npz", "--precision", "fp16", "--json", *signature, *patience],
        ["fix", model, "-o", tmp_path / "fixed", *patience],
        ["fix", model, "-o", tmp_path / "fixed", "--target", "litert-gpu", "--allow-io-changes", "--json", *patience],
        ["run", model, tmp_path / "x.npz", "-o", tmp_path / "results", *signature],
        ["predict", model, tmp_path / "x.png", "--mean", 0, "--std", 255, *signature],
        ["compare", model, *signature],
        ["bench", model, "--seconds", 0.001, "--batch-size", 2, *signature],
    ]
    assert {each.callback.__name__ for each in cli.registered_commands} - {each[0] for each in commands} == {
        "serve",
        "doctor",
    }
    listed = json.dumps([list(map(str, each)) for each in commands])
    done = subprocess.run([sys.executable, "-c", PROGRAM], input=listed, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr[-4000:]
