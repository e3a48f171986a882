"""A bucket that is slow, busy or gone, played by a small server on loopback, and the settings in `~/.aws`."""

import io
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pytest
from botocore.utils import InstanceMetadataFetcher
from obstore.store import S3Store

from litesplit.errors import BadConfiguration, StoreUnavailable
from litesplit.store.models import ModelStore
from litesplit.store.objects import open_objects

NO_METADATA = "AWS_EC2_METADATA_DISABLED"


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.signatures.append(self.headers["Authorization"])
        status, code = self.server.outcome(self.command) or (200, None)
        body = f'<?xml version="1.0"?>\n<Error><Code>{code}</Code><Message>A &amp; B</Message></Error>' if code else "1"
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", self.date_time_string())
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body.encode())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer


@pytest.fixture
def aws(tmp_path, monkeypatch):
    """An empty `~/.aws`, and no variables but the one that keeps boto3 from a cloud's metadata address."""
    for name in [name for name in os.environ if name.startswith("AWS_") and name != NO_METADATA]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".aws").mkdir()
    return tmp_path / ".aws"


@pytest.fixture
def s3(aws, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.outcome, server.signatures = lambda method: None, []
        # Whatever a fault makes of the profile, neither AWS nor a cloud's metadata address is asked.
        for name in "AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT":
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        (aws / "credentials").write_text("[default]\naws_access_key_id = mine\naws_secret_access_key = a%b\n")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_write_may_outlast_the_timeout_of_reads(s3, monkeypatch):
    from_url = S3Store.from_url

    def hasty(url, client_options, retry_config, **settings):
        shorter = {"read_timeout": "200ms"} if "read_timeout" in client_options else {}
        return from_url(url, client_options=client_options | shorter, retry_config={"max_retries": 0}, **settings)

    monkeypatch.setattr(S3Store, "from_url", hasty)
    objects, s3.outcome = open_objects("s3://models"), lambda method: time.sleep(0.5)
    objects.put("a", io.BytesIO(b"1"))
    with pytest.raises(StoreUnavailable, match="TimedOut"):
        objects.get("a")


@pytest.mark.parametrize("use", [lambda o: o.get("a"), lambda o: o.put("a", b"1")], ids=["read", "write"])
def test_slow_down_is_waited_out(s3, use):
    until = time.monotonic() + 1.5
    s3.outcome = lambda method: (503, "SlowDown") if time.monotonic() < until else None
    use(open_objects("s3://models"))
    assert len(s3.signatures) > 2


@pytest.mark.parametrize("failure", [(403, "SignatureDoesNotMatch"), (404, "NoSuchBucket")], ids=str)
def test_the_services_code_and_message_are_passed_on(s3, failure):
    store, s3.outcome = ModelStore("s3://models"), lambda method: failure
    uses = [store.prepare, store.ids, lambda: store.resolve("a"), lambda: store.objects.delete("a")]
    for use in [*uses, lambda: store.objects.has("a")] if failure[0] == 404 else uses:
        with pytest.raises(StoreUnavailable, match=f"failed: {failure[1]}: A & B"):
            use()


def test_a_missing_key_is_no_failure_nor_a_bucket_that_its_first_write_makes(s3):
    store, s3.outcome = ModelStore("s3://models"), lambda method: (404, "NoSuchKey")
    assert (store.resolve("a"), store.objects.has("a")) == (None, False)
    s3.outcome = lambda method: (404, "NoSuchBucket") if method == "GET" else None
    store.prepare()


def credential(s3):
    """The key and the region with which a store that is opened now signs a request."""
    open_objects("s3://models").get("a")
    key, _, region, *_ = s3.signatures[-1].partition("Credential=")[2].split("/")
    return key, region


def test_a_profile_signs_the_requests_and_variables_come_first(s3, aws, monkeypatch):
    other = "[profile b]\r\naws_access_key_id=other\r\naws_secret_access_key=x\r\nregion=eu-north-1\r\n"
    (aws / "config").write_text(f"[default]\r\nregion = eu-west-3\r\ns3 =\r\n  a = 1\r\n{other}")
    assert credential(s3) == ("mine", "eu-west-3")
    monkeypatch.setenv("AWS_PROFILE", "b")
    assert credential(s3) == ("other", "eu-north-1")
    for name, value in {"ACCESS_KEY_ID": "set", "SECRET_ACCESS_KEY": "x", "DEFAULT_REGION": "us-west-2"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    assert credential(s3) == ("set", "us-west-2")


def test_a_profile_may_name_the_endpoint_and_a_program_that_gives_its_keys(s3, aws, monkeypatch):
    (aws / "keys").write_text('{"Version": 1, "AccessKeyId": "printed", "SecretAccessKey": "x"}')
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    (aws / "config").write_text(f"[profile b]\ncredential_process = cat {aws}/keys\nendpoint_url = {endpoint}\n")
    monkeypatch.setenv("AWS_PROFILE", "b")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    # Checked before any request, which would otherwise go to AWS.
    assert open_objects("s3://models").backend.config["endpoint"] == endpoint
    assert credential(s3)[0] == "printed"


def test_a_profile_that_cannot_be_followed_is_named(s3, aws, monkeypatch):
    # The stand-in for AWS refuses the role.
    s3.outcome = lambda method: (403, "AccessDenied")
    (aws / "config").write_text("[profile b]\nrole_arn = arn:aws:iam::123456789012:role/r\nsource_profile = default")
    for name, cause in ("b", "AssumeRole"), ("c", r"profile \(c\) could not be found"):
        monkeypatch.setenv("AWS_PROFILE", name)
        with pytest.raises(StoreUnavailable, match=cause):
            open_objects("s3://models").get("a")
    (aws / "credentials").write_text("aws_secret_access_key = hidden")
    with pytest.raises(StoreUnavailable, match=r"parse .*credentials") as raised:
        open_objects("s3://models")
    assert "hidden" not in str(raised.value)


def test_with_no_keys_the_machines_role_is_used_and_its_lack_is_named(s3, aws, monkeypatch):
    keys = {"access_key": "machine", "secret_key": "x", "token": "t", "expiry_time": "2999-01-01T00:00:00Z"}
    fetch = Mock(return_value=keys | {"role_name": "r"})
    monkeypatch.setattr(InstanceMetadataFetcher, "retrieve_iam_role_credentials", fetch)
    (aws / "credentials").unlink()
    assert credential(s3)[0] == "machine"
    fetch.return_value = {}
    with pytest.raises(BadConfiguration, match="no AWS keys"):
        open_objects("s3://models")


def test_a_public_bucket_needs_no_keys(s3, aws, monkeypatch):
    (aws / "credentials").unlink()
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    assert (open_objects("s3://models").get("a"), s3.signatures) == (b"1", [None])
