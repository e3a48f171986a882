"""Requests a second over HTTP, beside a plain FastAPI server: `python -m benchmarks.serving`. Needs wrk."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from app.engine.runtime.measuring import random_sample, relative_error
from app.engine.tflite.reader import read_model
from benchmarks.load import Post, binary_outputs, binary_post, rates
from benchmarks.models import PUBLIC, public
from benchmarks.table import Reaches, print_hardware, print_row, print_table
from tests.service.client import Client
from tools.local_server import local_server

CASES = [
    ("BlazeFace, binary", PUBLIC["BlazeFace"], 8, 1.3),
    ("BlazeFace, JSON lists", PUBLIC["BlazeFace"], 8, 8),
    ("hello_world, binary", "hello_world_f32", 32, 0.6),
]


@contextmanager
def baseline(path: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "benchmarks.baseline", str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def agreeing_posts(api: Client, theirs: str, content: bytes, is_binary: bool) -> list[Post]:
    model, model_id, ours = read_model(content), api.upload(content), api.http.base_url
    ((name, x),) = random_sample(model, model.entry_points[0]).items()
    if is_binary:
        posts = [Post(f"{theirs}/raw", x.tobytes()), binary_post(ours, model_id, {name: x})]
        wanted, got = (np.frombuffer(binary_outputs(post.send()), np.float32) for post in posts)
    else:
        bodies = {
            f"{theirs}/json": {"input": x.tolist()},
            f"{ours}/infer": {"model_id": model_id, "inputs": {name: x.tolist()}},
        }
        posts = [Post(url, json.dumps(body).encode()) for url, body in bodies.items()]
        plain, named = (post.send().json()["outputs"] for post in posts)
        wanted, got = np.concatenate(plain, None), np.concatenate([output["data"] for output in named.values()], None)
    assert relative_error(got, wanted) < 1e-4
    return posts


def main() -> None:
    print_hardware()
    reaches = Reaches()
    print_table(["Requests a second", "Clients", "Baseline", "litesplit, `auto`"])
    with local_server("--device", "cpu", "--target", "auto") as server:
        for what, stem, clients, reach in CASES:
            if path := public(stem):
                with baseline(path) as url:
                    posts = agreeing_posts(Client(server), url, path.read_bytes(), "binary" in what)
                    theirs, ours = rates(posts, clients)
                print_row(what, clients, f"{theirs:,.0f}", f"{ours:,.0f}")
                reaches.add(what, ours / theirs, "at least", reach)
    reaches.finish()


if __name__ == "__main__":
    main()
