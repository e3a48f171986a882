"""A bucket that is slow, busy or gone, played by a small server on loopback, and the settings in `~/.aws`."""

import io
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from obstore.store import S3Store

from litesplit.errors import BadConfiguration, StoreUnavailable
from litesplit.store.aws_profile import profile_settings
from litesplit.store.models import ModelStore
from litesplit.store.objects import open_objects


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
    """An empty `~/.aws`, and no variables."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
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


def test_a_profile_signs_the_requests_and_variables_come_first(s3, aws, monkeypatch):
    def credential():
        open_objects("s3://models").get("a")
        key, _, region, *_ = s3.signatures[-1].partition("Credential=")[2].split("/")
        return key, region

    other = "[profile b]\r\naws_access_key_id=other\r\naws_secret_access_key=x\r\nregion=eu-north-1\r\n"
    (aws / "config").write_text(f"[default]\r\nregion = eu-west-3\r\ns3 =\r\n  a = 1\r\n{other}", "utf-8-sig")
    assert credential() == ("mine", "eu-west-3")
    monkeypatch.setenv("AWS_PROFILE", "b")
    assert credential() == ("other", "eu-north-1")
    for name, value in {"ACCESS_KEY_ID": "set", "SECRET_ACCESS_KEY": "x", "DEFAULT_REGION": "us-west-2"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    assert credential() == ("set", "us-west-2")


def test_a_profile_that_cannot_be_followed_is_named(aws, monkeypatch, caplog):
    (aws / "config").write_text("[default]\nsso_session=a\nendpoint_url=http://127.0.0.1:1\n[profile b]\nrole_arn=r")
    assert profile_settings() == {"endpoint": "http://127.0.0.1:1"} and "sso_session" in caplog.text
    for name, cause in ("b", "role_arn"), ("c", "no such profile"):
        monkeypatch.setenv("AWS_PROFILE", name)
        with pytest.raises(BadConfiguration, match=cause):
            profile_settings()
    (aws / "credentials").write_text("aws_secret_access_key = hidden")
    with pytest.raises(BadConfiguration, match="credentials is not an INI") as raised:
        profile_settings()
    assert "hidden" not in str(raised.value)
