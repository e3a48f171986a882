"""Load from wrk, since a client in Python would measure itself."""

import json
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import httpx

from litesplit.api.codec.schemas.v2 import datatype
from litesplit.engine.tflite.dtypes import Array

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
        return Spread([self]).per_second(clients, seconds)


@dataclass(frozen=True)
class Spread:
    """Posts that are sent at the same time, each by a wrk of its own with an equal share of the clients."""

    posts: Sequence[Post]

    def per_second(self, clients: int, seconds: int) -> float:
        share, left_over = divmod(clients, len(self.posts))
        assert share and not left_over, f"{clients} clients cannot be split evenly {len(self.posts)} ways"
        with ThreadPoolExecutor(len(self.posts)) as threads:
            rate = sum(threads.map(lambda post: _wrk(post, share, seconds), self.posts))
        # The requests that wrk left behind must not run into the next measurement.
        for post in self.posts:
            post.send()
        return rate


def _wrk(post: Post, clients: int, seconds: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "body").write_bytes(post.body)
        Path(folder, "post.lua").write_text('wrk.method = "POST"; wrk.body = io.open("body", "rb"):read("*a")')
        headers = [f"-H{name}: {value}" for name, value in post.headers.items()]
        command = ["wrk", "-t1", f"-c{clients}", f"-d{seconds}s", "--timeout=30s", "-spost.lua", *headers, post.url]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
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


def form_post(url: str, *contents: bytes, **fields: object) -> Post:
    """A form with these files."""
    request = httpx.Request("POST", url, data=fields, files=[("file", ("input", content)) for content in contents])
    return Post(url, request.read(), {"Content-Type": request.headers["content-type"]})


def binary_outputs(reply: httpx.Response) -> bytes:
    return reply.content[int(reply.headers.get(JSON_LENGTH, 0)) :]


def rates(loads: Sequence[Post | Spread], clients: int) -> list[float]:
    """They take turns, so that a busy spell of the machine slows them alike. The first round warms up."""
    rounds = [[load.per_second(clients, 2) for load in loads] for _ in range(12)]
    return [median(measured) for measured in zip(*rounds[1:], strict=True)]
