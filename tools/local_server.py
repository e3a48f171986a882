"""A real server on a free port, for the demo, the tests and the benchmarks."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import httpx

T = TypeVar("T")
ROOT = Path(__file__).parents[1]
LITESPLIT = (sys.executable, "-m", "litesplit")


def wait_for(found: Callable[[], T | None], seconds: float = 90) -> T:
    give_up = time.monotonic() + seconds
    while not (result := found()):
        if time.monotonic() > give_up:
            raise TimeoutError(f"nothing came of {seconds} s of waiting")
        time.sleep(0.05)
    return result


@dataclass
class Server:
    process: "subprocess.Popen[bytes]"
    folder: Path
    http: httpx.Client

    @property
    def log(self) -> str:
        """Its finished lines: the file can be read in the middle of a write."""
        written = (self.folder / "log").read_bytes()
        return written[: written.rfind(b"\n") + 1].decode()

    @property
    def port(self) -> int | None:
        return self.http.base_url.port

    @property
    def grpc_address(self) -> str:
        return f"127.0.0.1:{re.findall(r'gRPC on [^ ]+:([0-9]+)', self.log)[0]}"

    def is_settled(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"the server ended:\n{self.log}")
        if not self.port and (port := re.search(r"Serving http://\S+:(\d+)", self.log)):
            self.http.base_url = httpx.URL(f"http://127.0.0.1:{port[1]}")
        with suppress(httpx.TransportError):
            if self.port and self.http.get("/readyz").is_success:
                return all(worker["state"] == "ready" for worker in self.http.get("/workers").json())
        return False


@contextmanager
def local_server(
    *flags: object,
    environment: Mapping[str, object] = {},
    command: Sequence[str] = (*LITESPLIT, "serve"),
    headers: Mapping[str, str] = {},
    cwd: Path = ROOT,
) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("wb") as log:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("LITESPLIT_")}
        settings = {"LITESPLIT_PORT": 0, "LITESPLIT_STORE": Path(folder) / "store", **environment}
        variables = inherited | {name: str(value) for name, value in settings.items()}
        with (
            subprocess.Popen([*command, *map(str, flags)], cwd=cwd, env=variables, stdout=log, stderr=log) as process,
            httpx.Client(timeout=120, trust_env=False, headers=headers) as http,
        ):
            try:
                server = Server(process, Path(folder), http)
                wait_for(server.is_settled)
                yield server
            finally:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(20)
                process.kill()
