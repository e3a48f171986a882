"""64 clients and five models, while workers are killed at random: `python -m benchmarks.soak [SECONDS]`."""

import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import median

import httpx
import numpy as np
import psutil

from benchmarks.table import Reaches, print_hardware, print_table
from examples.model import demo_model
from litesplit.api.codec.tensors import encode_output
from litesplit.api.http.errors import STATUSES
from litesplit.engine.measuring import random_sample, relative_error
from litesplit.engine.tflite.reader import read_model
from tests.graphs import accumulator, counting_loop, interrupted, weighty
from tests.service.client import Client
from tests.shared_models import Oracle
from tools.local_server import local_server

CLIENTS, SAMPLES, STEPS = 64, 50, 5
DOCUMENTED = {(status, error.code) for error, status in STATUSES.items() if status != 500}
RIGHT, WRONG = "the right answer", "WRONG"


def stateless_cases(api: Client) -> list[tuple[dict, dict]]:
    """Requests with their answers from LiteRT, all different, so that a reply to another request shows."""
    cases = []
    for content in demo_model(), interrupted(), counting_loop(4), weighty(4):
        model, model_id = read_model(content), api.upload(content)
        oracle = Oracle(content, model.entry_points[0])
        for sample in (random_sample(model, model.entry_points[0], seed) for seed in range(SAMPLES)):
            inputs = {name: encode_output(name, array, "b64") for name, array in sample.items()}
            cases.append(({"model_id": model_id, "inputs": inputs}, oracle(sample)))
    return cases


def judged(reply: httpx.Response, wanted: dict) -> str:
    body = reply.json()
    if not reply.is_success:
        return f"{reply.status_code} {body['code']}" if (reply.status_code, body["code"]) in DOCUMENTED else WRONG
    errors = (relative_error(np.array(body["outputs"][name]["data"]), np.array(wanted[name])) for name in wanted)
    return RIGHT if max(errors) < 1e-5 else WRONG


def client(url: httpx.URL, number: int, cases: list[tuple[dict, dict]], stateful: str, until: float) -> Counter[str]:
    rng, outcomes = random.Random(number), Counter[str]()
    with httpx.Client(base_url=url, trust_env=False, timeout=90) as http:
        while time.monotonic() < until:
            target = rng.choice(["torch", "cpu", "litert-gpu"])
            for request, wanted in rng.sample(cases, 4 * STEPS):
                outcomes[judged(http.post("/infer", json=request | {"target": target}), wanted)] += 1
            total = 100
            for step in range(STEPS):
                total += (added := rng.randrange(3)) + 1
                request = {"model_id": stateful, "signature": "add", "inputs": {"i": [added]}, "target": target}
                request |= {"sequence_id": str(number), "sequence_start": not step, "sequence_end": step == STEPS - 1}
                outcomes[outcome := judged(http.post("/infer", json=request), {"total": [total]})] += 1
                if outcome != RIGHT:
                    break
    return outcomes


def main(seconds: int = 300) -> None:
    print_hardware()
    rng, memory, reaches = random.Random(0), [], Reaches()
    with local_server("--device", "cpu") as server, ThreadPoolExecutor(CLIENTS) as threads:
        api, root = Client(server), psutil.Process(server.process.pid)
        shared = stateless_cases(api), api.upload(accumulator()), (start := time.monotonic()) + seconds
        clients = [threads.submit(client, server.http.base_url, number, *shared) for number in range(CLIENTS)]
        while time.monotonic() < start + seconds - 20:
            time.sleep(rng.uniform(10, 20))
            with suppress(psutil.NoSuchProcess):
                # Just before a kill, when every worker has had the longest to grow.
                memory.append((time.monotonic() - start, sum(p.memory_info().rss for p in [root, *root.children()])))
                rng.choice(root.children()).kill()
        outcomes = sum((finished.result() for finished in clients), Counter[str]())
    print_table(
        [f"Replies, with {len(memory)} workers killed", "Count"],
        ((what, f"{n:,}") for what, n in outcomes.most_common()),
    )
    level = median(size for at, size in memory if seconds / 10 < at < seconds / 3)
    reaches.add("Wrong answers and undocumented errors", outcomes[WRONG], "at most", 0, "")
    peak = max(size for at, size in memory if at > seconds / 5)
    reaches.add(
        f"Peak memory over its level of {level / 1e6:.0f} MB around the first minute", peak / level, "at most", 1.1
    )
    reaches.finish()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
