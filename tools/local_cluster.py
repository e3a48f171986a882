"""A real Ray cluster and an S3-compatible server on loopback, for the tests and the benchmarks."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tools.local_server import ROOT, wait_for

BUCKET = "models"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def kill_tree(root: psutil.Process) -> None:
    """With no warning, as when a machine loses power."""
    with suppress(psutil.NoSuchProcess):
        for member in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


class Cluster:
    def __init__(self, folder: Path) -> None:
        # Without this file the head asks three clouds' metadata addresses where it is, even with statistics off.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {
            "HOME": str(folder),
            "PYTHONPATH": str(ROOT),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_TMPDIR": str(folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Makes every part of Ray listen on loopback alone. `ray start` would then refuse a second node.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        command, variables = [sys.executable, "-u", "-m", __name__], os.environ | self.environment
        self.keeper = psutil.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.address, self.nodes = "", list[psutil.Process]()

    def add_node(self) -> psutil.Process:
        print(file=self.keeper.stdin, flush=True)
        self.address = next(line for line in self.keeper.stdout if line.startswith("127.")).strip()
        (node,) = (child for child in self.keeper.children() if child.name() == "raylet" and child not in self.nodes)
        self.nodes.append(node)
        return node


def _keep_cluster() -> None:
    """Ray reads its settings when it is imported, so this is a process of its own. Each line of input adds a node."""
    from ray import cluster_utils

    cluster = cluster_utils.Cluster()
    for _ in sys.stdin:
        cluster.add_node(wait=False, num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=256 << 20)
        print(cluster.address)


@contextmanager
def local_cluster(nodes: int = 2) -> Iterator[Cluster]:
    # Not within a test's own folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        cluster = Cluster(Path(folder))
        with cluster.keeper:
            try:
                for _ in range(nodes):
                    cluster.add_node()
                yield cluster
            finally:
                kill_tree(cluster.keeper)


class Bucket:
    def __init__(self, process: "subprocess.Popen[bytes]", port: int) -> None:
        self.process, self.endpoint = process, f"http://127.0.0.1:{port}"

    @property
    def environment(self) -> Mapping[str, str]:
        """With credentials and an endpoint given, no client asks a cloud's metadata address for them."""
        credentials = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
        return credentials | {"AWS_REGION": "us-east-1", "AWS_ENDPOINT_URL": self.endpoint}

    def is_made(self) -> bool:
        with suppress(httpx.TransportError):
            return httpx.put(f"{self.endpoint}/{BUCKET}", trust_env=False).is_success
        return False


@contextmanager
def local_bucket() -> Iterator[Bucket]:
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port := free_port())]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            bucket = Bucket(process, port)
            wait_for(bucket.is_made)
            yield bucket
        finally:
            process.kill()


if __name__ == "__main__":
    _keep_cluster()
