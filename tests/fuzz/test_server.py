import subprocess
import sys

import pytest

from examples.model import demo_model
from tests.fuzz.mutants import send_mutants
from tests.service.client import own_server


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 250), marks=pytest.mark.long)], ids=str)
def test_mutated_models_give_no_500(seeds):
    counts, bugs = send_mutants(seeds)
    assert bugs == []
    assert min(counts["upload", "invalid_model"], counts["inference", "ok"]) > 0.08 * len(seeds)


@pytest.mark.parametrize("examples", [5, pytest.param(16, marks=pytest.mark.long)])
def test_generated_requests_give_no_500_and_no_reply_outside_the_schema(examples, tmp_path):
    checks = (
        "not_a_server_error",
        *(f"{part}_conformance" for part in ("status_code", "content_type", "response_schema")),
    )
    (tmp_path / "schemathesis.toml").write_text(
        """
        # A request with a timeout_ms of 1 asks for its 504.
        checks.not_a_server_error.expected-statuses = ["2xx", "3xx", "4xx", "504"]
        [[operations]]
        include-method = ["GET", "POST"]
        parameters = {"path.id" = "demo", "path.name" = "demo", "path.version" = "1"}
        [[operations]]
        include-method = "DELETE"
        parameters = {"path.id" = "spare", "path.name" = "spare"}
        # Each of these takes two new processes and a Vulkan driver.
        [[operations]]
        include-path = ["/models/{id}/verify", "/models/{id}/fix"]
        enabled = false
        """
    )
    with own_server() as api:
        api.upload(demo_model(), name="demo")
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{api.http.base_url}/openapi.json"]
        options = ["--checks", ",".join(checks), "--seed", "1", "--max-examples", str(examples), "--no-color"]
        run = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True, check=False)
        assert run.returncode == 0, run.stdout[-8000:] + run.stderr
        assert api.metric("requests_total", route="/models/{id}/partitions", status="200") > 10
