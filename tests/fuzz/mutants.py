"""Mutated models through upload, partition and inference: `python -m tests.fuzz.mutants COUNT [FIRST_SEED]`."""

import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from math import prod

from litesplit.config import MIB
from tests.fuzz.mutation import mutated_model
from tests.service.client import ok, own_server


def _inputs(signature, rng):
    def tensor(dtype, shape):
        values = {"string": ["a", ""], "bool": [False, True]}.get(
            dtype, [[1, 0]] if "complex" in dtype else [0, 1, 1, 2]
        )
        return {"dtype": dtype, "shape": shape, "data": rng.choices(values, k=min(prod(shape), 100_000))}

    return {t["name"]: tensor(t["dtype"], [2 if n < 0 else n for n in t["shape"]]) for t in signature["inputs"]}


def _replies(api, seed):
    rng = random.Random(seed)
    yield "upload", (uploaded := api.http.post("/models", content=mutated_model(rng)))
    if not uploaded.is_success:
        return
    model = uploaded.json()
    for route, target in ("partitions", "torch"), ("advice", "litert-gpu"), ("partitions", "gpu-classic"):
        yield "partition", api.http.get(f"/models/{model['id']}/{route}", params={"target": target})
    for signature in model["signatures"][:1]:
        how = rng.choice(
            [{}, {}, {"precision": "fp16"}, {"precision": "fast"}, {"target": "litert-gpu"}, {"target": "cpu"}]
        )
        yield (
            "inference",
            api.infer(model["id"], _inputs(signature, rng), signature=signature["key"], timeout_ms=5000, **how),
        )


def send_mutants(seeds):
    """How often each step gave each reply, and the seeds that gave a 500. A hang or a dead server raises."""
    counts, bugs = Counter(), []
    with own_server(timeout=20, max_model_memory_bytes=256 * MIB) as api, ThreadPoolExecutor(3) as threads:
        for seed, replies in zip(seeds, threads.map(lambda seed: list(_replies(api, seed)), seeds), strict=True):
            counts.update((step, "ok" if reply.is_success else reply.json()["code"]) for step, reply in replies)
            bugs += [seed] * any(reply.status_code == 500 for _, reply in replies)
        ok(api.http.get("/healthz"))
        counts["workers", "replaced"] = int(api.metric("worker_restarts_total"))
        print(*(line for line in api.server.log.splitlines() if '"error"' in line or "Replacing" in line), sep="\n")
        assert "ended with exit status 1" not in api.server.log, "an exception of our own ended a worker"
    return counts, bugs


if __name__ == "__main__":
    count, first, *_ = *map(int, sys.argv[1:]), 0
    counts, bugs = send_mutants(range(first, first + count))
    for (step, code), times in sorted(counts.items()):
        print(f"{step:<10} {code:<20} {times:>6}")
    sys.exit(f"These seeds gave a 500: {bugs}" if bugs else 0)
