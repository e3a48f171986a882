"""Ten times the model, the request and the store, over HTTP: `python -m benchmarks.growth`."""

import http.client
import json
import re
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import psutil

from benchmarks.load import Post, binary_post
from benchmarks.table import Reaches, print_hardware, print_row, print_table
from tests.graphs import scaler, weighty
from tests.service.client import Client, ok, own_server

# Each sets up a server at a scale, and gives the work to measure.
Work = Callable[[], object]


def sent(post: Post) -> bytes:
    """httpx copies what is left of a body after every write, and that square would be all that is measured."""
    url = httpx.URL(post.url)
    with closing(http.client.HTTPConnection(url.host, url.port)) as connection:
        connection.request("POST", url.path, post.body, post.headers)
        reply = connection.getresponse()
        assert reply.status in (200, 201), reply.read()
        return reply.read()


def model_size(api: Client, scale: int) -> Work:
    upload = Post(f"{api.http.base_url}/models", weighty(50 * scale), {})

    def work() -> None:
        ok(api.infer(model := json.loads(sent(upload))["id"], {"x": [[0] * 1024]}))
        api.http.delete(f"/models/{model}").raise_for_status()

    return work


def binary_request(api: Client, scale: int) -> Work:
    shape = 1, 5_000_000 * scale
    model = api.upload(scaler(shape=shape))
    return partial(sent, binary_post(api.http.base_url, model, {"x": np.ones(shape, np.float32)}))


def json_request(api: Client, scale: int) -> Work:
    model, row = api.upload(scaler(shape=(500 * scale, 1000))), [0.123456] * 1000
    body = f'{{"model_id":"{model}","inputs":{{"x":{[row] * 500 * scale}}}}}'
    return partial(sent, Post(f"{api.http.base_url}/infer", body.encode()))


def stored_models(api: Client, scale: int) -> Work:
    for factor in range(200 * scale):
        api.upload(scaler(factor), name=f"m{factor}")

    def work() -> None:
        after: str | None = ""
        while after is not None:
            after = ok(api.http.get("/models", params={"after": after}))["next"]

    return work


CASES = {
    "Upload, run and delete a model of 50 MB": model_size,
    "A binary request of 20 MB": binary_request,
    "A JSON request of 500,000 numbers": json_request,
    "List 200 models in pages": stored_models,
}


def _kilobytes(processes: list[psutil.Process], field: str) -> int:
    return sum(int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{p.pid}/status").read_text())[0]) for p in processes)


def measure(prepare: Callable[[Client, int], Work], scale: int) -> tuple[float, float]:
    """Seconds, and the megabytes by which the peaks of the server's processes pass their idle sizes."""
    with own_server() as api:
        processes = [server := psutil.Process(api.server.process.pid), *server.children()]
        idle, work, times = _kilobytes(processes, "VmRSS"), prepare(api, scale), []
        for _ in range(3):
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        return median(times), (_kilobytes(processes, "VmHWM") - idle) / 1000


def main() -> None:
    print_hardware()
    reaches = Reaches()
    print_table(["Work", "s", "Ten times as much, s", "MB", "Ten times as much, MB"])
    for what, prepare in CASES.items():
        (seconds, memory), (more_seconds, more_memory) = measure(prepare, 1), measure(prepare, 10)
        print_row(what, f"{seconds:.2f}", f"{more_seconds:.2f}", f"{memory:,.0f}", f"{more_memory:,.0f}")
        # Linear growth is 10. The rest is room for caches that the larger case outgrows.
        reaches.add(f"{what}: time", more_seconds / seconds, "at most", 15)
        reaches.add(f"{what}: memory", more_memory / memory, "at most", 11)
    reaches.finish()


if __name__ == "__main__":
    main()
