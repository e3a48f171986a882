"""The package as users get it: from a wheel, outside the checkout, and under the image's own command."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.graphs import scaler
from tests.service.client import Client
from tools.local_server import ROOT, local_server

pytestmark = pytest.mark.xdist_group("packaging")


def install(source, site):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True)


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Built from just what the Dockerfile copies."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for line in re.findall(r"^COPY (?!--from)(.*) \S+$", (ROOT / "Dockerfile").read_text(), re.MULTILINE):
        for name in line.split():
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    install(source, site)
    return site


@pytest.fixture(scope="module")
def container(site, tmp_path_factory):
    dockerfile = (ROOT / "Dockerfile").read_text()
    health_check, command = map(json.loads, re.findall(r"CMD (\[.*\])", dockerfile))
    folder = tmp_path_factory.mktemp("data")
    environment = dict(re.findall(r"^[^#\n]*(LITESPLIT_\w+)=(\S+)", dockerfile, re.MULTILINE)) | {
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


def test_the_wheel_holds_every_file_of_the_package_and_no_other_package(site):
    assert files_in(site / "litesplit") == files_in(ROOT / "app") >= {Path("py.typed")}
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "litesplit"}


def test_a_git_url_installs_the_same(site, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "app", source / "app")
    for name in "pyproject.toml", "README.md", ".gitignore", "litesplit":
        shutil.copy(ROOT / name, source / name, follow_symlinks=False)
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", "a"],
    ):
        subprocess.run(["git", *arguments, *["--quiet"] * ("add" not in arguments)], cwd=source, check=True)
    install(f"git+{source.as_uri()}", tmp_path / "site")
    assert files_in(tmp_path / "site" / "litesplit") == files_in(site / "litesplit")


def test_it_works_in_a_project_that_has_its_own_app(site, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__init__.py").write_text("import litesplit\nmodel = litesplit.load('m.tflite')")
    (tmp_path / "m.tflite").write_bytes(scaler())
    program = "import app; print(app.litesplit.__file__, app.model.run([1, 2])['y'].tolist())"
    environment = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True)
    assert printed == f"{site / 'litesplit' / '__init__.py'} [[2.0, 4.0]]\n"


def test_the_images_health_check_passes(container):
    api, (_, *arguments) = container
    subprocess.run([sys.executable, *arguments], env={"LITESPLIT_PORT": str(api.server.port)}, check=True)


def test_compose_publishes_on_loopback_alone():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"].values()
    assert {port.split(":")[0] for service in services for port in service.get("ports", ())} == {"127.0.0.1"}


def test_compose_passes_the_operators_keys_to_every_server():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"].values()
    passed = [service["environment"].get("LITESPLIT_API_KEYS") for service in services if "ports" in service]
    assert passed == ["${LITESPLIT_API_KEYS:-}"] * 3


def test_compose_starts_only_the_services_of_the_profile_that_is_named():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    started = {
        profile: {name for name, service in services.items() if profile in service.get("profiles", [profile])}
        for profile in ("", "cpu", "cluster")
    }
    assert started == {"": {"gpu"}, "cpu": {"cpu"}, "cluster": {"head", "worker", "bucket"}}


def test_compose_requires_the_secret_of_the_clusters_services_and_of_no_other():
    compose = (ROOT / "docker-compose.yml").read_text()
    required = {
        name: re.findall(
            r"^(\w+)=\$\{CLUSTER_SECRET:\?",
            "".join((ROOT / path).read_text() for path in service.get("env_file", ())),
            re.MULTILINE,
        )
        for name, service in yaml.safe_load(compose)["services"].items()
    }
    token, key = ["RAY_AUTH_TOKEN"], ["AWS_SECRET_ACCESS_KEY"]
    assert required == {"gpu": [], "cpu": [], "head": token + key, "cpu-worker": token, "worker": token, "bucket": key}
    assert "${CLUSTER_SECRET" not in compose


def test_the_image_looks_for_the_driver_where_gke_mounts_it():
    paths = dict(re.findall(r"^(?:ENV)? +(\w*PATH)=(\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE))
    assert paths == {"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64", "PATH": "$PATH:/usr/local/nvidia/bin"}


def test_no_two_compose_services_build_one_tag():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    tags = [service.get("image", f"litesplit-{name}") for name, service in services.items() if "build" in service]
    assert len(set(tags)) == len(tags) == 5


def test_compose_gives_the_gpus_to_the_services_that_compute_on_them():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    devices = {
        name: each["deploy"]["resources"]["reservations"]["devices"]
        for name, each in services.items()
        if "deploy" in each
    }
    assert devices == {
        name: [{"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}] for name in ("gpu", "worker")
    }
