"""A server's folder through kills, full disks and upgrades."""

import hashlib
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.cli.command import saved
from tests.graphs import scaler, weighty
from tests.service.client import Client, ok, own_server, refused
from tools.local_server import LITESPLIT, local_server

ONE = {"x": [[1, 2]]}
STORES = Path(__file__).parent / "stores"
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_a_kill_keeps_what_was_acknowledged_and_nothing_else(tmp_path):
    store, temporary = tmp_path / "store", tmp_path / "tmp"
    temporary.mkdir()
    with own_server(store=store, environment={"TMPDIR": temporary}) as api:
        api.upload(scaler(), name="kept")
        acknowledged, content = files(store), weighty(8)
        with socket.create_connection(("127.0.0.1", api.server.port)) as half:
            head = f"POST /models HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
            half.sendall(head.encode() + content[:-1])
            api.server.process.kill()
    # What a kill leaves within a write, and between a blob and its record.
    saved(store / "staging" / ("a" * 32 + "#1"), content[:100])
    saved(store / "blobs" / hashlib.sha256(content).hexdigest(), content)
    saved(store / "uploading" / hashlib.sha256(content).hexdigest(), b"")
    with own_server(store=store) as api:
        assert api.answer("kept", ONE) == [[2, 4]]
    assert (files(store), files(temporary)) == (acknowledged, set())


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_a_file_is_synced_before_it_takes_its_name_and_its_folder_after(tmp_path):
    script = "import sys; from litesplit.store.objects import Folder; Folder(sys.argv[1]).put('blobs/b', b'1')"
    trace = ["strace", "-fy", "-e", "trace=fsync,/^rename", LITESPLIT[0], "-c", script, tmp_path]
    calls = subprocess.run(trace, capture_output=True, text=True, check=True).stderr.splitlines()
    (named,) = (position for position, call in enumerate(calls) if '/blobs/b"' in call and call.endswith("= 0"))
    assert any("fsync" in call and "/staging/" in call for call in calls[:named])
    assert any("fsync" in call and "/blobs>" in call for call in calls[named:])


@pytest.mark.parametrize("variable", ["LITESPLIT_STORE", "TMPDIR"])
def test_a_full_disk_gives_a_clear_error_and_keeps_the_rest(tmp_path, variable):
    mounting = [*OWN_MOUNTS, "sh", "-c", 'mount -t tmpfs -o size=3m none "$0" && exec "$@"', str(tmp_path)]
    if not shutil.which("unshare") or subprocess.run([*mounting, "true"], check=False).returncode:
        pytest.skip("this user cannot mount a small disk in a namespace")
    with local_server(
        "--workers", 1, command=[*mounting, *LITESPLIT, "serve"], environment={variable: tmp_path}
    ) as server:
        api = Client(server)
        api.upload(scaler(), name="kept")
        refused(api.http.post("/models?name=kept", content=weighty(4)), 507, "disk_full", "no space")
        refused(api.http.post("/models", files={"file": weighty(4)}), 507, "disk_full", "no space")
        assert api.answer("kept", ONE) == [[2, 4]]
        api.upload(weighty(2))
        assert len(ok(api.http.get("/models"))["models"]) == 2


def test_a_damaged_blob_is_reported_until_it_is_uploaded_again(api):
    model = api.upload(scaler(77))
    saved(api.server.folder / "store" / "blobs" / model, scaler(78))
    refused(api.infer(model, ONE), 409, "damaged_model", "upload it again")
    assert api.answer(api.upload(scaler(77)), ONE) == [[77, 154]]


@pytest.mark.parametrize("released", sorted(STORES.iterdir()), ids=lambda path: path.name)
def test_a_store_of_each_released_format_opens_whole(released, tmp_path):
    with own_server(store=shutil.copytree(released, tmp_path / "store")) as api:
        models = ok(api.http.get("/models"))["models"]
        assert sorted(model["names"] for model in models) == [[], ["Double", "double.v2"], ["moved"], ["stuck"]]
        assert api.answer("Double", ONE, target="auto") == [[2, 4]]
        assert api.answer("moved", ONE) == [[4, 8]]
        assert [model["takes"] for model in models] == ["array"] * 4
        assert ok(api.http.get("/models/moved/settings")) == {}
        assert [api.answer(model["id"], ONE) for model in models if not model["names"]] == [[[3, 6]]]
        refused(api.infer("stuck", {}), 422, "model_quarantined")
