"""The package as users get it: from a wheel, outside the checkout, and under the image's own command."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.graphs import scaler
from tests.service.client import Client
from tools.local_server import ROOT, local_server

pytestmark = pytest.mark.xdist_group("packaging")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Built from just what the Dockerfile copies."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for line in re.findall(r"^COPY (.*) \S+$", (ROOT / "Dockerfile").read_text(), re.MULTILINE):
        for name in line.split():
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site,
        source,
    ]
    subprocess.run(pip, check=True)
    return site


@pytest.fixture(scope="module")
def container(site, tmp_path_factory):
    dockerfile = (ROOT / "Dockerfile").read_text()
    health_check, command = map(json.loads, re.findall(r"CMD (\[.*\])", dockerfile))
    folder = tmp_path_factory.mktemp("data")
    environment = dict(re.findall(r"(LITESPLIT_\w+)=(\S+)", dockerfile)) | {
        "LITESPLIT_PORT": 0,
        "LITESPLIT_STORE": folder / "store",
        "PYTHONPATH": site,
        "PATH": f"{site / 'bin'}:{os.environ['PATH']}",
    }
    with local_server(command=command, environment=environment, cwd=folder) as server:
        yield Client(server), health_check


def test_the_installed_command_serves(container):
    api, _ = container
    assert api.answer(api.upload(scaler()), {"x": [[1, 2]]}) == [[2, 4]]


def test_the_wheel_holds_every_file_of_the_package(site):
    def files(root):
        return {p.relative_to(root) for p in (root / "app").rglob("*") if p.is_file() and p.suffix != ".pyc"}

    assert files(site) == files(ROOT)


def test_the_images_health_check_passes(container):
    api, (_, *arguments) = container
    subprocess.run([sys.executable, *arguments], env={"LITESPLIT_PORT": str(api.server.port)}, check=True)


def test_compose_publishes_on_loopback_alone():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"].values()
    assert {port.split(":")[0] for service in services for port in service.get("ports", ())} == {"127.0.0.1"}
