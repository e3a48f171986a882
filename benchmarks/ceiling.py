"""The host's CPU time for a sample, which bounds what any GPU can be fed: `python -m benchmarks.ceiling`. Needs wrk.

The models compute next to nothing. Further arguments are flags of the server, such as `--device cuda`.
"""

import io
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from PIL import Image, ImageFilter

from benchmarks.load import Post, binary_post, form_post
from benchmarks.serving import baseline
from benchmarks.table import Reaches, print_hardware, print_row, print_table
from litesplit.engine.tflite.builder import GraphBuilder, affine
from tests.graphs import packed
from tests.service.client import Client
from tools.local_server import local_server

CLIENTS, SECONDS, ROUNDS = 64, 3, 3


class Case(NamedTuple):
    what: str
    post: Post
    samples: int
    # In requests to the plain server.
    worker_goal: float
    server_goal: float


def vector_model() -> bytes:
    net = GraphBuilder()
    return bytes(packed(net.graph(net.op("RELU", net.input((1, 64), name="x")))))


def picture_model() -> bytes:
    """A classifier that looks at eight pixels."""
    net = GraphBuilder()
    pixels = net.input((1, 224, 224, 3), "uint8", quantization=affine(1 / 255), name="x")
    corner = net.op(
        "SLICE", pixels, net.constant([0] * 4, "int32"), net.constant([1, 1, 8, 3], "int32"), shape=(1, 1, 8, 3)
    )
    flat = net.op("RESHAPE", corner, net.constant([1, 24], "int32"), shape=(1, 24))
    return bytes(packed(net.graph(net.op("SOFTMAX", net.op("DEQUANTIZE", flat, dtype="float32"), beta=1.0))))


def photo() -> bytes:
    """A JPEG of 768 by 1,024 pixels, which has about as many bytes as a portrait."""
    noise = np.random.default_rng(0).integers(0, 256, (1024, 768, 3), np.uint8)
    Image.fromarray(noise).filter(ImageFilter.GaussianBlur(1.7)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def cases(api: Client) -> list[Case]:
    url = api.http.base_url
    vector, picture = api.upload(vector_model()), api.upload(picture_model())
    pixels = np.ones((1, 224, 224, 3), np.uint8)
    return [
        Case("64 floats", binary_post(url, vector, {"x": np.ones((1, 64), np.float32)}), 1, 0.15, 1.5),
        Case(
            "The same, 256 a request", binary_post(url, vector, {"x": np.ones((256, 64), np.float32)}), 256, 0.01, 0.025
        ),
        Case("A picture as pixels", binary_post(url, picture, {"x": pixels}), 1, 0.5, 3),
        Case("A JPEG to `/predict`", form_post(f"{url}/models/{picture}/predict", photo()), 1, 5, 55),
    ]


def cost(post: Post, processes: list[psutil.Process]) -> tuple[dict[int, float], float]:
    """Each process's microseconds for a request, and the requests a second, in the cheapest round after a warm-up."""
    rounds = []
    for _ in range(ROUNDS + 1):
        before = [sum(process.cpu_times()[:2]) for process in processes]
        rate = post.per_second(CLIENTS, SECONDS)
        requests = rate * SECONDS
        spent = (sum(process.cpu_times()[:2]) - earlier for process, earlier in zip(processes, before, strict=True))
        rounds.append(
            ({each.pid: 1e6 * seconds / requests for each, seconds in zip(processes, spent, strict=True)}, rate)
        )
    return min(rounds[1:], key=lambda each: sum(each[0].values()))


def plain_request_cost() -> float:
    """Of a FastAPI process that runs the model of 64 floats itself."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "vector.tflite")).write_bytes(vector_model())
        with baseline(path, [max(os.sched_getaffinity(0))]) as (address,):
            spent, _ = cost(Post(f"{address}/raw", bytes(256)), psutil.Process().children())
    return sum(spent.values())


def main() -> None:
    print_hardware()
    reaches = Reaches()
    unit = plain_request_cost()
    print(f"A request to the plain server takes {unit:.0f} µs.")
    flags = "--workers", 1, "--threads", 1, "--target", "torch", "--device", "cpu", *sys.argv[1:]
    with local_server(*flags) as server:
        api, root = Client(server), psutil.Process(server.process.pid)
        (worker,) = api.pids()
        print_table(["For a sample", "Worker, µs", "In requests", "Server, µs", "In requests", "Samples a second"])
        for what, post, samples, *goals in cases(api):
            spent, rate = cost(post, [root, *root.children()])
            figures = spent[worker] / samples, sum(spent.values()) / samples
            print_row(
                what, *(x for each in figures for x in (f"{each:.4g}", f"{each / unit:.3g}")), f"{rate * samples:,.0f}"
            )
            for where, figure, goal in zip(("worker", "whole server"), figures, goals, strict=True):
                reaches.add(f"{what}, {where}", figure / unit, "at most", goal, "")
    reaches.finish()


if __name__ == "__main__":
    main()
