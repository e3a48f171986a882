import pytest

from tests.cli.command import litesplit
from tests.graphs import scaler
from tests.service.client import ok, own_server, refused

pytestmark = pytest.mark.xdist_group("access")


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def keyed():
    with own_server(api_keys="admin:boss, inference:user", headers=bearer("boss")) as api:
        api.upload(scaler(), name="twice")
        yield api


def routes(api):
    paths = ok(api.http.get("/openapi.json"))["paths"]
    return [(method, path.format(id="twice", name="twice")) for path in paths for method in paths[path]]


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer bos", "Basic boss"])
def test_only_health_answers_without_a_key(keyed, header):
    replies = {path: keyed.http.request(verb, path, headers={"Authorization": header}) for verb, path in routes(keyed)}
    open_routes = {path for path, reply in replies.items() if reply.status_code != 401}
    assert open_routes == {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}
    assert replies["/infer"].headers["WWW-Authenticate"] == "Bearer"


def test_an_inference_key_changes_nothing(keyed):
    forbidden = {r for r in routes(keyed) if keyed.http.request(*r, headers=bearer("user")).status_code == 403}
    assert forbidden == {
        ("post", "/models"),
        ("delete", "/models/twice"),
        ("post", "/models/twice/fix"),
        ("put", "/models/twice/settings"),
        ("get", "/models/twice/content"),
        ("put", "/names/twice"),
        ("delete", "/names/twice"),
        ("post", "/names/twice/rollback"),
        ("post", "/v2/repository/models/twice/load"),
        ("post", "/v2/repository/models/twice/unload"),
    }
    ok(keyed.http.post("/infer", json={"model_id": "twice", "inputs": {"x": [[1, 2]]}}, headers=bearer("user")))
    assert "boss" not in keyed.server.log


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
    ],
    ids=str,
)
def test_without_keys_another_site_can_do_nothing(api, headers):
    model = api.upload(scaler())
    for method, path in ("POST", "/models"), ("GET", "/models"), ("DELETE", f"/models/{model}"), ("POST", "/infer"):
        refused(api.http.request(method, path, headers=headers), 403, "forbidden")


@pytest.mark.parametrize("host", ["localhost:8000", "[::1]:8000", "litesplit", "api.default.svc.cluster.local"])
def test_the_servers_own_names_are_answered(api, host):
    ok(api.http.get("/models", headers={"Host": host, "Origin": f"http://{host}"}))


def test_another_address_needs_keys_or_consent(tmp_path):
    result = litesplit("serve", "--host", "0.0.0.0", "--port", 0, "--device", "cpu", "--store", tmp_path, status=1)
    assert "--allow-open-access" in result.stderr
