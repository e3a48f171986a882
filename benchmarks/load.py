"""Load from wrk, since a client in Python would measure itself."""

import json
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import httpx

from app.api.v2_schemas import datatype
from app.engine.dtypes import Array

JSON_LENGTH = "Inference-Header-Content-Length"


@dataclass(frozen=True)
class Post:
    url: str
    body: bytes
    headers: Mapping[str, str] = field(default_factory=lambda: {"Content-Type": "application/json"})

    def send(self) -> httpx.Response:
        return httpx.post(
            self.url, content=self.body, headers=self.headers, trust_env=False, timeout=60
        ).raise_for_status()

    def per_second(self, clients: int, seconds: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "body").write_bytes(self.body)
            Path(folder, "post.lua").write_text('wrk.method = "POST"; wrk.body = io.open("body", "rb"):read("*a")')
            headers = [f"-H{name}: {value}" for name, value in self.headers.items()]
            command = ["wrk", "-t1", f"-c{clients}", f"-d{seconds}s", "--timeout=30s", "-spost.lua", *headers, self.url]
            report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
        # The requests that wrk left behind must not run into the next measurement.
        self.send()
        assert "Non-2xx" not in report and "Socket errors" not in report, report
        return float(re.findall(r"Requests/sec:\s*(\S+)", report)[0])


def binary_post(server: object, model: str, sample: Mapping[str, Array]) -> Post:
    inputs = [
        {
            "name": name,
            "datatype": datatype(x.dtype.name),
            "shape": x.shape,
            "parameters": {"binary_data_size": x.nbytes},
        }
        for name, x in sample.items()
    ]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = head + b"".join(x.tobytes() for x in sample.values())
    return Post(f"{server}/v2/models/{model}/infer", body, {JSON_LENGTH: str(len(head))})


def binary_outputs(reply: httpx.Response) -> bytes:
    return reply.content[int(reply.headers.get(JSON_LENGTH, 0)) :]


def rates(posts: Sequence[Post], clients: int) -> list[float]:
    """They take turns, so that a busy spell of the machine slows them alike. The first round warms up."""
    rounds = [[post.per_second(clients, 2) for post in posts] for _ in range(12)]
    return [median(measured) for measured in zip(*rounds[1:], strict=True)]
