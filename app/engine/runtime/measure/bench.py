"""How fast one model runs under each plan, from arrays on the host to arrays on the host."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from litesplit.engine.options import Precision, TargetName, TargetOptions
from litesplit.engine.results.encoding import json_fields
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.runtime.backends.batch import Batch
from litesplit.engine.runtime.backends.executable import Executable, complete
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.runtime.runner import ModelRunner, Request
from litesplit.engine.tensors.measuring import median_seconds, relative_error

BASELINE = TargetName.CPU, Precision.FAST


@dataclass(frozen=True, slots=True)
class PartitionTime(PartitionRun):
    ms: float = 0


@dataclass(frozen=True, slots=True)
class PlanSpeed:
    target: str
    precision: Precision
    # Against LiteRT at the same precision, or at `fast` for `fp16`.
    relative_error: float
    latency_ms: float
    latency_over_litert: float
    samples_per_second: float
    best_batch_size: int
    partitions: Sequence[PartitionTime]


def executable_for(runner: ModelRunner, request: Request, target: str, precision: Precision) -> Executable:
    """The segments that would run the request under that target and precision."""
    return runner.executable(replace(request, target_options=TargetOptions(target), precision=precision))


def warm_up(action: Callable[[], object], is_settled: Callable[[], bool] = lambda: True) -> None:
    for _ in range(RUNS_BEFORE_CAPTURE + 1):
        action()
    while not is_settled():
        time.sleep(0.5)
        action()


def stream(executable: Executable, single: Batch, rows: int, batches: int = 1) -> None:
    """Runs batches of copies of the sample as a busy worker does: each starts while the device has the one before."""
    in_flight: deque[Any] = deque()
    for _ in range(batches):
        in_flight.append(executable.run([Batch.of_sample(single.sample(), rows)]))
        next(in_flight[-1], None)
        if len(in_flight) > 1:
            complete(in_flight.popleft())
    complete(in_flight.pop())


def partition_times(executable: Executable, single: Batch, seconds: float) -> list[PartitionTime]:
    values = single.sample()
    timed = []
    values.update((slot.before, executable.initial_state()[slot.key]) for slot in executable.slots)
    for segment in executable.segments:

        def run(segment: Any = segment, given: Mapping[int, Any] = values) -> Batch:
            complete(segment.run([copy := Batch.of_sample(given)]))
            return copy

        taken = median_seconds([run], seconds / len(executable.segments))[0]
        done = run()
        timed.append(PartitionTime(**json_fields(done.ran[-1]), ms=1000 * taken))
        values = done.sample()
    return timed


def measure_plans(
    runner: ModelRunner,
    request: Request,
    plans: Sequence[tuple[str, Precision]],
    batch_sizes: Sequence[int],
    seconds: float,
) -> list[PlanSpeed]:
    """The speed of each plan on the request's one sample, after that of LiteRT with XNNPACK."""
    single = request.batch
    outputs = request.signature.outputs.values()
    executables = {plan: executable_for(runner, request, *plan) for plan in dict.fromkeys([BASELINE, *plans])}
    runs = [partial(executable.run_one, single) for executable in executables.values()]
    for run in runs:
        warm_up(run)
    latencies = median_seconds(runs, seconds)
    results = []
    for ((target, precision), executable), latency in zip(executables.items(), latencies, strict=True):
        oracle = Precision.EXACT if precision is Precision.EXACT else Precision.FAST
        got, wanted = (
            executable.run_one(single),
            executable_for(runner, request, TargetName.CPU, oracle).run_one(single),
        )
        rates = {1: 1 / latency}
        for rows in batch_sizes if any(ran.backend == "torch" for ran in got.ran) else ():
            warm_up(partial(stream, executable, single, rows))
            rates[rows] = (
                2 * rows / median_seconds([partial(stream, executable, single, rows, 2)], seconds, rounds=1)[0]
            )
        best = max(rates, key=rates.__getitem__)
        error = max((relative_error(got.values[t], wanted.values[t]) for t in outputs), default=0)
        speed = PlanSpeed(
            target=target,
            precision=precision,
            relative_error=error,
            latency_ms=1000 * latency,
            latency_over_litert=latency / latencies[0],
            samples_per_second=rates[best],
            best_batch_size=best,
            partitions=partition_times(executable, single, seconds),
        )
        results.append(speed)
    return results
