"""Requests a second over HTTP, beside a FastAPI process on each core: `python -m benchmarks.serving`. Needs wrk."""

import json
import os
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from benchmarks.load import Post, Spread, binary_outputs, binary_post, rates
from benchmarks.models import PUBLIC, public
from benchmarks.table import Reaches, print_hardware, print_row, print_table
from litesplit.engine.tensors.measuring import random_sample, relative_error
from litesplit.engine.tflite.reader import read_model
from tests.service.client import Client
from tools.local_server import local_server

# With the clients for each core, and the goal at the default settings. hello_world only shows what a request costs.
CASES = [
    ("BlazeFace, binary", PUBLIC["BlazeFace"], 4, 0.95),
    ("BlazeFace, JSON lists", PUBLIC["BlazeFace"], 4, 1.3),
    ("hello_world, binary", "hello_world_f32", 16, None),
]


@contextmanager
def baseline(path: Path, cores: Collection[int]) -> Iterator[list[str]]:
    """The address of each core's process. A port that they shared would deal a few connections out unevenly."""
    command = [sys.executable, "-m", "benchmarks.baseline", str(path)]
    with ExitStack() as stack:
        started = []
        for core in cores:
            started.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(started[-1].kill)
            os.sched_setaffinity(started[-1].pid, {core})
        yield [f"http://127.0.0.1:{int(process.stdout.readline())}" for process in started]


def agreeing_loads(api: Client, servers: Sequence[str], content: bytes, is_binary: bool) -> list[Spread]:
    """The baseline's load and litesplit's, which come from as many wrk processes."""
    model, model_id, url = read_model(content), api.upload(content), api.http.base_url
    ((name, x),) = random_sample(model, model.entry_points[0]).items()
    if is_binary:
        theirs = [Post(f"{server}/raw", x.tobytes()) for server in servers]
        ours = binary_post(url, model_id, {name: x})
        got, *wanted = (np.frombuffer(binary_outputs(post.send()), np.float32) for post in (ours, *theirs))
    else:
        theirs = [Post(f"{server}/json", json.dumps({"input": x.tolist()}).encode()) for server in servers]
        ours = Post(f"{url}/infer", json.dumps({"model_id": model_id, "inputs": {name: x.tolist()}}).encode())
        got = np.concatenate([output["data"] for output in ours.send().json()["outputs"].values()], None)
        wanted = [np.concatenate(post.send().json()["outputs"], None) for post in theirs]
    assert all(relative_error(got, answer) < 1e-4 for answer in wanted)
    return [Spread(theirs), Spread([ours] * len(theirs))]


def main() -> None:
    print_hardware()
    reaches, cores = Reaches(), os.sched_getaffinity(0)
    print_table(["Requests a second", "Clients", "Baseline", "litesplit", "Ratio"])
    with local_server("--device", "cpu") as server:
        for what, stem, clients_a_core, reach in CASES:
            if path := public(stem):
                clients = clients_a_core * len(cores)
                with baseline(path, cores) as servers:
                    loads = agreeing_loads(Client(server), servers, path.read_bytes(), "binary" in what)
                    theirs, ours = rates(loads, clients)
                print_row(what, clients, f"{theirs:,.0f}", f"{ours:,.0f}", f"{ours / theirs:.2f}")
                if reach:
                    reaches.add(what, ours / theirs, "at least", reach)
    reaches.finish()


if __name__ == "__main__":
    main()
