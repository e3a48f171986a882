"""The Dockerfile's own steps, run by buildah on stand-ins for its base images: `make test-image`.

It needs root, buildah, debootstrap and micromamba, and neither a container engine nor an image registry.
`BUILD_FLAGS` is passed to `buildah build`, such as a `--volume` with pip's settings.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from tritonclient.grpc import InferenceServerClient, InferInput

from tests.graphs import scaler
from tests.service.client import Client
from tools.local_server import ROOT, local_server

CONTAINER = "litesplit-container"


def output(*command):
    return subprocess.check_output(list(map(str, command)), text=True).strip()


def make_base(root):
    """A bare Debian with Python and micromamba. The Python is of our own version, for which torch may be at hand."""
    output("debootstrap", "--variant=minbase", "--include=ca-certificates", "stable", root)
    python = f"python={sys.version_info.major}.{sys.version_info.minor}"
    # Under its own path, which its scripts remember. The base image has no other libraries on its PATH either.
    prefix = root.parent / "python"
    output(
        "micromamba", "create", "--yes", "--quiet", "--always-copy", "-p", prefix, "-c", "conda-forge", python, "pip"
    )
    shutil.copytree(prefix, root / prefix.relative_to("/"), symlinks=True)
    shutil.copy(shutil.which("micromamba"), root / "usr/local/bin")
    return f"PATH={prefix}/bin:/usr/local/bin:/usr/sbin:/usr/bin"


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """The command, with a storage of its own that holds the image and a container of it."""
    folder = tmp_path_factory.mktemp("image")
    command = ["buildah", "--root", folder / "storage", "--runroot", folder / "run", "--storage-driver", "overlay"]
    try:
        path, base = make_base(folder / "base"), output(*command, "from", "scratch")
        output(*command, "add", "--quiet", base, folder / "base", "/")
        output(*command, "config", "--env", path, base)
        output(*command, "commit", "--quiet", base, "base")
        output(*command, "tag", "base", *re.findall(r"^FROM (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE))
        flags = [
            "--isolation=chroot",
            "--pull-never",
            "--format=docker",
            *shlex.split(os.environ.get("BUILD_FLAGS", "")),
        ]
        subprocess.run([*command, "build", *flags, "--tag", "litesplit", ROOT], check=True)
        output(*command, "from", "--pull-never", "--name", CONTAINER, "litesplit")
        yield command
    finally:
        subprocess.run([*command, "rm", "--all"], check=True)
        subprocess.run([*command, "rmi", "--all", "--force"], check=True)
        for made in "base", "python":
            shutil.rmtree(folder / made, ignore_errors=True)


def inside(buildah, *flags):
    return [*map(str, buildah), "run", "--isolation=chroot", *flags, CONTAINER, "--"]


def test_its_command_serves_both_protocols_and_passes_its_health_check(buildah):
    config = json.loads(output(*buildah, "inspect", "--type=image", "litesplit"))["Docker"]["config"]
    assert output(*inside(buildah), "id", "-u") == "10001"
    settings = [f"--env=LITESPLIT_{setting}" for setting in ("HOST=127.0.0.1", "PORT=0", "GRPC_PORT=0")]
    with local_server(command=[*inside(buildah, *settings), *config["Cmd"]]) as server:
        api = Client(server)
        assert api.answer(api.upload(scaler(), name="twice"), {"x": [[1, 2]]}) == [[2, 4]]
        with InferenceServerClient(server.grpc_address) as client:
            x = InferInput("x", [1, 2], "FP32").set_data_from_numpy(np.float32([[3, 4]]))
            assert client.infer("twice", [x]).as_numpy("y").tolist() == [[6, 8]]
        health_check = [*inside(buildah, f"--env=LITESPLIT_PORT={server.port}"), *config["Healthcheck"]["Test"][1:]]
        output(*health_check)
        verified = api.http.post("/models/twice/verify").json()
        assert verified.get("agrees") and "llvmpipe" in verified["driver"], verified
    assert subprocess.run(health_check, check=False).returncode


def test_its_doctor_finds_nothing_wrong(buildah):
    assert json.loads(output(*inside(buildah), "litesplit", "doctor", "--json"))["ok"]
