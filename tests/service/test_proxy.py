"""A server behind a real nginx, with the configuration in deploy/, and under the variables that Kubernetes sets."""

import http.client
import os
import shutil
import socket
import subprocess
import time
from contextlib import closing, suppress

import httpx
import numpy as np
import pytest
import typer
from playwright.sync_api import expect
from tritonclient import grpc as triton_grpc
from tritonclient import http as triton_http
from typer.testing import CliRunner

from litesplit.api import server
from litesplit.cli.commands.serve import serve
from tests.graphs import scaler
from tests.service.client import ok, own_server, refused
from tests.service.page.browser import chromium, drop, press, says, settled, watched_tab
from tools.local_server import ROOT, wait_for

pytestmark = pytest.mark.xdist_group("proxy")
NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
KEY = {"authorization": "Bearer boss"}
# A prefix that is also a route shows any mix-up of the path with and without it.
PREFIX = "/models"
TIMEOUT, KEEP_ALIVE = 4, 9


@pytest.fixture(scope="module")
def direct():
    settings = {"root_path": f"{PREFIX}/", "timeout": TIMEOUT, "keep_alive": KEEP_ALIVE, "target": "cpu"}
    with own_server(grpc_port=0, api_keys="admin:boss,inference:user", headers=KEY, **settings) as api:
        api.upload(scaler(), name="twice")
        yield api


@pytest.fixture(scope="module")
def proxy(direct, tmp_path_factory):
    """nginx's addresses for HTTP and for gRPC."""
    if not NGINX:
        (pytest.fail if "CI" in os.environ else pytest.skip)("needs nginx")
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        for_http, for_grpc = (f"127.0.0.1:{each.getsockname()[1]}" for each in (one, other))
    folder, example = tmp_path_factory.mktemp("nginx"), (ROOT / "deploy" / "nginx.conf").read_text()
    for shown, ours in {
        "127.0.0.1:8000;": f"127.0.0.1:{direct.server.port};",
        "127.0.0.1:8001;": f"{direct.server.grpc_address};",
        "listen 8080": f"listen {for_http}",
        "listen 8081": f"listen {for_grpc}",
        "location /litesplit/": f"location {PREFIX}/",
    }.items():
        assert shown in example
        example = example.replace(shown, ours)
    paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    whole = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {paths}\n{example} }}"
    (folder / "nginx.conf").write_text(whole)

    def answers():
        with suppress(httpx.ConnectError):
            return httpx.get(f"http://{for_http}{PREFIX}/readyz", trust_env=False).is_success

    with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        try:
            wait_for(answers, 20)
            yield for_http, for_grpc
        finally:
            nginx.terminate()


@pytest.fixture
def outside(proxy):
    with httpx.Client(base_url=f"http://{proxy[0]}{PREFIX}", trust_env=False) as client:
        yield client


def test_keys_errors_and_metrics_are_the_same_under_a_prefix(direct, outside):
    user = {"authorization": "Bearer user"}
    ok(outside.post("/infer", json={"model_id": "twice", "inputs": {"x": [[1, 2]]}}, headers=user))
    refused(outside.get("/models"), 401, "unauthorized")
    refused(outside.get("/models/healthz"), 401, "unauthorized")
    refused(outside.get("/models/twice/content", headers=user), 403, "forbidden")
    refused(outside.get("/nowhere", headers=user), 404, "unknown_route", f"see {PREFIX}/docs")
    assert list(outside.get("/v2/models/nothing", headers=user).json()) == ["error"]
    assert outside.get("/models/?limit=1", headers=user).headers["location"] == f"{PREFIX}/models?limit=1"
    assert direct.metric("requests_total", route="/infer", status="200") >= 1


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/"])
def test_head_is_get_without_the_body(direct, path):
    with socket.create_connection(("127.0.0.1", direct.server.port)) as connection:
        connection.sendall(f"HEAD {path} HTTP/1.1\r\nConnection: close\r\n\r\n".encode())
        head, body = connection.makefile("rb").read().split(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200") and not body
    assert b"content-length: %d\r\n" % len(direct.http.get(path).content) in head


def test_both_stock_clients_pass_through(direct, proxy):
    x = np.arange(400_000, dtype=np.float32)[None]
    model = direct.upload(scaler(shape=x.shape))
    for triton, address in (triton_http, proxy[0] + PREFIX), (triton_grpc, proxy[1]):
        with triton.InferenceServerClient(address) as client:
            assert all(client.is_server_ready() for _ in range(20))
            given = triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
            assert np.array_equal(client.infer(model, [given], headers=dict(KEY)).as_numpy("y"), 2 * x)
            with pytest.raises(triton.InferenceServerException, match="no valid key"):
                client.get_model_metadata(model)


@pytest.fixture
def blank():
    with chromium() as browser, watched_tab(browser) as page:
        yield page


def test_the_page_and_the_docs_work_under_a_prefix_and_with_a_key(proxy, blank):
    blank.goto(f"http://{proxy[0]}{PREFIX}")
    says(blank, "#key-status", "needs an API key")
    for key, refusal in ("“boss”", "not ASCII"), ("wrong", "not valid"):
        blank.fill("#key", key)
        press(blank, "Use")
        says(blank, "#key-status", refusal)
    blank.select_option("[name=target]", "ml-drift")
    settled(blank)
    says(blank, "#key-status", "not valid")
    blank.fill("#key", " boss ")
    press(blank, "Use")
    drop(blank, {"twice.tflite": scaler()})
    blank.reload()
    says(blank, "#graph", "MUL")
    expect(blank.locator(".problem:visible")).to_have_count(0)
    blank.click("a[href=docs]")
    expect(blank.get_by_role("button", name="Authorize")).to_be_visible()
    blank.click("[data-path='/healthz']")
    blank.get_by_role("button", name="Try it out").click()
    with blank.expect_response(f"http://{proxy[0]}{PREFIX}/healthz") as tried:
        blank.get_by_role("button", name="Execute").click()
    assert tried.value.ok


def test_an_idle_connection_lasts_as_long_as_keep_alive_says(direct):
    def connected():
        return closing(http.client.HTTPConnection("127.0.0.1", direct.server.port, timeout=30))

    with connected() as plain, connected() as answered_early, connected() as forgotten:
        for connection in plain, forgotten:
            connection.request("GET", "/healthz")
            connection.getresponse().read()
        answered_early.request("POST", "/infer", headers={"Content-Length": "2"})
        answered_early.getresponse().read()
        answered_early.send(b"{}")
        # Longer than uvicorn's usual 5 s, and than the time that headers may take.
        time.sleep(5.5)
        for part in b"GET /heal", b"thz HTTP/1.1\r\n\r\n":
            for connection in plain, answered_early:
                connection.send(part)
            time.sleep(0.6)
        assert [each.sock.recv(12) for each in (plain, answered_early, forgotten)] == [b"HTTP/1.1 200"] * 2 + [b""]


@pytest.fixture
def started(monkeypatch):
    """Gives a function from flags and variables to the server's configuration, or to the refusal."""
    configs, command = [], typer.Typer()
    command.command()(serve)
    monkeypatch.setattr(server, "run_server", configs.append)
    monkeypatch.setattr("litesplit.cli.commands.serve.configure_logging", lambda: None)

    def start(*flags, **variables):
        result = CliRunner().invoke(command, flags, env=variables)
        return configs.pop() if configs else " ".join(result.output.replace("│", "").split())

    return start


def test_a_kubernetes_services_address_is_no_port(started, caplog):
    links = {"LITESPLIT_PORT": "tcp://127.0.0.9:80", "LITESPLIT_GRPC_PORT": "tcp://[::1]:81"}
    config = started(**links)
    assert (config.port, config.grpc_port) == (8000, None)
    assert "Ignoring LITESPLIT_PORT=tcp://127.0.0.9:80" in caplog.text
    config = started("--port=1", "--grpc-port=2", **links)
    assert (config.port, config.grpc_port) == (1, 2)
    assert started(LITESPLIT_PORT=" 9000\n").port == 9000
    for refusal in started("--port=tcp://127.0.0.9:80"), started(LITESPLIT_PORT="80a"), started("--grpc-port=65536"):
        assert "is not a port" in refusal


def test_a_root_path_is_read_as_it_is_typed(started):
    assert [started("--root-path", given).root_path for given in ("a/b", "/a/b/", "//a/b", "/")] == ["/a/b"] * 3 + [""]
    for given in "https://example.com/a", "/a/../b", "/a'b", "/é":
        assert "is not a path" in started("--root-path", given)
