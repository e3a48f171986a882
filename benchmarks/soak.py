"""64 clients over HTTP and gRPC, while names move and processes are killed: `python -m benchmarks.soak [SECONDS]`."""

import random
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import cycle
from statistics import median
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.soak_clients import CUT_OFF, Answer, OverGrpc, OverHttp, Refusal
from benchmarks.table import Reaches, print_hardware, print_table
from examples.model import demo_model
from litesplit.engine.tensors.measuring import random_sample, relative_error
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.reader import read_model
from tests.files import picture
from tests.graphs import accumulator, counting_loop, interrupted, scaler, weighty
from tests.service.client import Client, ok
from tests.shared_models import Oracle
from tests.task_models import colours
from tools.local_server import Server, local_server, wait_for

CLIENTS, SAMPLES, STEPS = 64, 50, 5
TRANSPORTS = {"HTTP": OverHttp, "gRPC": OverGrpc}
RIGHT, WRONG = "the right answer", "WRONG"
STRADDLED = "sequences that outlived a move of their name"
PREDICTED = "the right predictions"
# A killed process may cost these. Any other refusal would be a request that a rollout has lost.
EXCUSED = "sequence_lost", "worker_lost", CUT_OFF
ROLES = "inference", "decoder", "http", "inference", "decoder", "inspection"
COLOURS = "red", "green", "blue"
Outputs = Mapping[str, Array]


class Case(NamedTuple):
    name: str
    inputs: Mapping[str, Array]
    # LiteRT's answer for each model that the name may hold.
    wanted: Mapping[str, Outputs]


@dataclass
class Name:
    versions: list[str]
    # The model that it holds, or None during a move. Each move makes a new list, so a request can tell if one came.
    holder: list[str] | None = None


def published(api: Client, name: str, *versions: bytes) -> Name:
    ids = [api.upload(content) for content in versions]
    ok(api.http.put(f"/names/{name}", json={"model_id": ids[0]}))
    return Name(ids, ids[:1])


def stateless_cases(api: Client, names: dict[str, Name]) -> Iterator[Case]:
    """Requests whose answers all differ, so that a reply to another request, or from another model, shows."""
    contents = {
        "demo": [demo_model()],
        "split": [interrupted()],
        "scaled": [scaler(2), scaler(3)],
        "loop": [counting_loop(4)],
        "weighty": [weighty(4)],
    }
    for name, versions in contents.items():
        names[name], models = published(api, name, *versions), list(map(read_model, versions))
        oracles = [Oracle(content, model.entry_points[0]) for content, model in zip(versions, models, strict=True)]
        for sample in (random_sample(models[0], models[0].entry_points[0], seed) for seed in range(SAMPLES)):
            yield Case(name, sample, dict(zip(names[name].versions, [run(sample) for run in oracles], strict=True)))


def plain_pictures() -> Iterator[tuple[bytes, str, float]]:
    """Pictures of one colour for the model `colours`, whose scores are the softmax of the channels' means."""
    rng = np.random.default_rng(0)
    for _ in range(SAMPLES):
        levels = rng.choice(256, 3, replace=False)
        scores = np.exp(levels / 255) / np.exp(levels / 255).sum()
        # Uncompressed and of several sizes, so that some cross within a message and some in a slot.
        side = rng.choice([8, 100, 400])
        yield picture(np.full((side, side, 3), levels), "BMP"), COLOURS[scores.argmax()], scores.max()


def judged(reply: Answer | Refusal, wanted: Mapping[str, Outputs]) -> str:
    if isinstance(reply, Refusal):
        return reply.code if reply.is_documented and reply.code in EXCUSED else f"{WRONG}: {reply.code}"
    if reply.model_id not in wanted:
        return f"{WRONG}: another model"
    errors = (relative_error(reply.outputs[name], array) for name, array in wanted[reply.model_id].items())
    return RIGHT if all(error < 1e-5 for error in errors) else f"{WRONG}: other numbers"


@dataclass
class Soak:
    server: Server
    names: dict[str, Name]
    cases: list[Case]
    # The first total of each stateful model.
    starts: dict[str, int]
    # Pictures that all differ, each with its colour and that colour's score.
    pictures: list[tuple[bytes, str, float]]
    until: float

    def client(self, number: int, transport: str) -> Counter[str]:
        rng, outcomes = random.Random(number), Counter[str]()
        with closing(TRANSPORTS[transport](self.server)) as api:
            while time.monotonic() < self.until:
                target = rng.choice(["torch", "cpu", "litert-gpu"])
                for name, inputs, wanted in rng.sample(self.cases, 4 * STEPS):
                    holder = self.names[name].holder
                    reply = api.infer(name, inputs, target=target)
                    has_stayed = holder and holder is self.names[name].holder
                    outcomes[judged(reply, {holder[0]: wanted[holder[0]]} if has_stayed else wanted)] += 1
                for _ in range(STEPS) if isinstance(api, OverHttp) else ():
                    outcomes[self.prediction(api, rng, target)] += 1
                outcomes.update(self.sequence(api, rng, sequence_id=str(number), target=target, signature="add"))
        return outcomes

    def prediction(self, api: OverHttp, rng: random.Random, target: str) -> str:
        sent = rng.sample(self.pictures, rng.choice([1, 1, 1, 5]))
        reply = api.predict("colours", [content for content, _, _ in sent], target=target)
        if isinstance(reply, Refusal):
            return judged(reply, {})
        best = [each.get("classes", [{}])[0] for each in reply]
        is_right = len(best) == len(sent) and all(
            got.get("label") == label and abs(got["score"] - score) < 1e-5
            for got, (_, label, score) in zip(best, sent, strict=False)
        )
        return PREDICTED if is_right else f"{WRONG}: other predictions"

    def sequence(self, api: OverHttp | OverGrpc, rng: random.Random, **fields: str) -> Iterator[str]:
        starts, gained = self.starts, 0
        for step in range(STEPS):
            gained += (added := rng.randrange(3)) + 1
            holder, place = self.names["total"].holder, {"sequence_start": not step, "sequence_end": step == STEPS - 1}
            reply = api.infer("total", {"i": np.int32([added])}, **fields, **place)
            yield (outcome := judged(reply, {m: {"total": np.float32([at + gained])} for m, at in starts.items()}))
            if outcome != RIGHT or isinstance(reply, Refusal):
                return
            starts = {reply.model_id: starts[reply.model_id]}
        if holder and holder[0] not in starts:
            yield STRADDLED

    def operator(self) -> Counter[str]:
        """Roll each name that has two versions out and back, in turn."""
        outcomes, moving = Counter[str](), cycle([each for each in self.names.items() if len(each[1].versions) > 1])
        with closing(OverHttp(self.server)) as api:
            while time.monotonic() < self.until:
                name, state = next(moving)
                before, state.holder = state.holder, None
                if before == state.versions[:1]:
                    reply = api.send("PUT", f"/names/{name}", json={"model_id": state.versions[1]})
                else:
                    reply = api.send("POST", f"/names/{name}/rollback")
                while isinstance(named := api.send("GET", f"/names/{name}"), Refusal):
                    outcomes[judged(named, {})] += 1
                state.holder = [named["model_id"]]
                has_moved = state.holder != before
                outcomes[judged(reply, {}) if isinstance(reply, Refusal) else "moved" if has_moved else WRONG] += 1
                time.sleep(0.5)
        return outcomes


def kill_processes(server: Server, until: float) -> tuple[list[int], Counter[str]]:
    """Kill one every 5 to 15 s, of each role in turn.

    Returns the memory just before each kill, when all have had the longest to grow, and the kills by role.
    """
    rng, root, roles = random.Random(0), psutil.Process(server.process.pid), cycle(ROLES)
    memory: list[int] = []
    killed = Counter[str]()
    while time.monotonic() < until - 15:
        time.sleep(rng.uniform(5, 15))
        wait_for(server.is_settled)
        with suppress(psutil.NoSuchProcess):
            # Memory that several share counts once.
            memory.append(sum(process.memory_full_info().pss for process in [root, *root.children()]))
            role = next(roles)
            rng.choice([child for child in root.children() if child.cmdline()[-1].startswith(role)]).kill()
            killed[role] += 1
    return memory, killed


def main(seconds: int = 300) -> None:
    print_hardware()
    reaches, transports = Reaches(), list(TRANSPORTS) * (CLIENTS // len(TRANSPORTS))
    with (
        local_server("--device", "cpu", "--grpc-port", 0, "--http-workers", 2) as server,
        ThreadPoolExecutor(CLIENTS + 1) as threads,
    ):
        api = Client(server)
        names = {"total": published(api, "total", accumulator(100), accumulator(200))}
        cases, starts = list(stateless_cases(api, names)), dict(zip(names["total"].versions, (100, 200), strict=True))
        published(api, "colours", colours())
        soak = Soak(server, names, cases, starts, list(plain_pictures()), time.monotonic() + seconds)
        running = [(each, threads.submit(soak.client, number, each)) for number, each in enumerate(transports)]
        running.append(("Rollouts", threads.submit(soak.operator)))
        memory, killed = kill_processes(server, soak.until)
        counts = {column: Counter[str]() for column, _ in running}
        for column, finished in running:
            counts[column] += finished.result()
    outcomes = sum(counts.values(), Counter[str]())
    print_table(
        ["Outcome", *counts],
        ((what, *(f"{column[what]:,}" for column in counts.values())) for what, _ in outcomes.most_common()),
    )
    print(f"\nKilled: {dict(killed)}")
    wrong = sum(count for what, count in outcomes.items() if what.startswith(WRONG))
    reaches.add("Wrong answers, and errors that no kill explains", wrong, "at most", 0, "")
    cut_off = outcomes[CUT_OFF] / max(killed["http"], 1)
    reaches.add("Requests cut off for each HTTP process killed", cut_off, "at most", 2 * CLIENTS, "")
    reaches.add("Sequences that outlived a move of their name", outcomes[STRADDLED], "at least", 1, "")
    # The first reading is taken while plans are still being built. A short run has too few to show a trend.
    early, growth = memory[1 : len(memory) // 3], None
    if early:
        growth = max(memory[len(memory) // 5 :]) / median(early)
    print(f"\nMemory before each kill, in MB: {[round(size / 1e6) for size in memory]}")
    reaches.add("Peak memory, over its level in the first third", growth, "at most", 1.1)
    reaches.finish()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
