"""The first request after a start, a restart and a rollout: `python -m benchmarks.first_request [MODEL...]`."""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import orjson

from benchmarks.models import benchmark_set
from benchmarks.table import Reaches, print_hardware, print_row, print_table
from litesplit.api.codec.tensors import encode_output
from litesplit.engine.tensors.measuring import random_sample
from litesplit.engine.tflite.reader import read_model
from tests.service.client import Client, ok, own_server
from tools.local_server import wait_for

MODELS = "BlazeFace", "MobileNetV1 float", "MoveNet"
LATER_REQUESTS = 40


def first_and_median(api: Client, body: bytes) -> tuple[float, float]:
    """Milliseconds. The connection is open already, so that the client's own set-up is not counted."""
    ok(api.http.get("/healthz"))
    times = []
    for _ in range(1 + LATER_REQUESTS):
        start = time.perf_counter()
        api.http.post("/infer", content=body).raise_for_status()
        times.append(1000 * (time.perf_counter() - start))
    return times[0], median(times[1:])


def measured(content: bytes, target: str) -> Iterator[tuple[float, float]]:
    """The figures after a start with --load, a restart, a rollout, and a rollout without its warm-up."""
    model = read_model(content)
    inputs = {name: encode_output(name, x, "b64") for name, x in random_sample(model, model.entry_points[0], 1).items()}
    body = orjson.dumps({"model_id": "prod", "inputs": inputs, "output_encoding": "b64"})
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "prod.tflite").write_bytes(content)
        with own_server("--load", path, target=target) as api:
            yield first_and_median(api, body)
            os.kill(killed := api.pids()[0], signal.SIGKILL)
            wait_for(lambda: api.pids()[0] not in (None, killed) and api.http.get("/readyz").is_success)
            yield first_and_median(api, body)
            for padding, warm in (16, True), (32, False):
                # Bytes after the model make it a new one, with nothing loaded or measured.
                ok(api.http.put("/names/prod", json={"model_id": api.upload(content + bytes(padding)), "warm": warm}))
                yield first_and_median(api, body)


def main(*only: str) -> None:
    print_hardware()
    events, ratios, reaches = ["After `--load`", "After a restart", "After a rollout"], [], Reaches()
    print_table(["Model", "Target", "Median, ms", *events, "With no warm-up"])
    for name, content in benchmark_set(only or MODELS):
        for target in "torch", "auto":
            figures = list(measured(content, target))
            ratios.append([first / usual for first, usual in figures])
            print_row(name, f"`{target}`", f"{figures[0][1]:.1f}", *(f"{ratio:,.1f}x" for ratio in ratios[-1]))
    for position, event in enumerate(events):
        worst = max((row[position] for row in ratios), default=None)
        reaches.add(f"{event}, the first request over the median", worst, "at most", 3)
    reaches.finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
