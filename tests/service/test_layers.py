import subprocess
import sys

from tests.graphs import scaler
from tests.service.client import ok, refused

IMPORTS = """
import importlib, pkgutil, sys
from litesplit.api import codec, service
for package in codec, service:
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
print(sorted({"fastapi", "starlette", "uvicorn"} & sys.modules.keys()))
"""


def test_the_service_imports_no_web_framework():
    assert subprocess.check_output([sys.executable, "-c", IMPORTS], text=True) == "[]\n"


def test_the_inference_routes_are_routed_and_counted_like_any_other(api):
    model, labels = api.upload(scaler()), {"route": "/v2/models/{name}/infer", "status": "200"}
    before = api.metric("requests_total", **labels)
    body = {"inputs": [{"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [1, 2]}]}
    for path in f"/v2/models/{model}/infer", f"/v2/models/{model}/versions/1/infer":
        assert ok(api.http.post(path, json=body))["outputs"][0]["data"] == [2, 4]
    assert api.metric("requests_total", **labels) == before + 2
    refused(api.http.get("/infer"), 405, "method_not_allowed")
