"""How fast one model runs under each plan, from arrays on the host to arrays on the host."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from litesplit.engine.autotune import tune
from litesplit.engine.backends.batch_row import Row, complete
from litesplit.engine.backends.executable import Executable
from litesplit.engine.backends.loaded_model import LoadedModel
from litesplit.engine.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.dtypes import Array
from litesplit.engine.measuring import median_seconds, relative_error
from litesplit.engine.precision import Precision
from litesplit.engine.requests import Choice, TargetName

Json = dict[str, Any]
BASELINE = TargetName.CPU, Precision.FAST


def planned(
    loaded: LoadedModel, key: str, target: str, precision: Precision, sample: Mapping[str, Array]
) -> Executable:
    choice = Choice(target)
    return loaded.executable(
        key, choice, precision, lambda: tune(loaded, key, choice, precision, sample)["ops_to_replace"]
    )


def warm_up(action: Callable[[], object], is_settled: Callable[[], bool] = lambda: True) -> None:
    for _ in range(RUNS_BEFORE_CAPTURE + 1):
        action()
    while not is_settled():
        time.sleep(0.5)
        action()


def stream(executable: Executable, row: Row, rows: int, batches: int = 1) -> None:
    """As a busy worker does it: the next batch starts while the device still has the one before."""
    in_flight: deque[Any] = deque()
    for _ in range(batches):
        in_flight.append(executable.run([Row(dict(row.values)) for _ in range(rows)]))
        next(in_flight[-1], None)
        if len(in_flight) > 1:
            complete(in_flight.popleft())
    complete(in_flight.pop())


def partition_times(executable: Executable, row: Row, seconds: float) -> list[Json]:
    values, timed = dict(row.values), []
    values.update((slot.before, executable.initial_state()[slot.key]) for slot in executable.slots)
    for segment in executable.segments:

        def run(segment: Any = segment, given: Mapping[int, Any] = values) -> Row:
            complete(segment.run([copy := Row(dict(given))]))
            return copy

        taken, done = median_seconds([run], seconds / len(executable.segments))[0], run()
        timed.append(done.ran[-1].as_dict() | {"ms": 1000 * taken})
        values = done.values
    return timed


def measure_plans(
    loaded: LoadedModel,
    key: str,
    sample: Mapping[str, Array],
    plans: Sequence[tuple[str, Precision]],
    batch_sizes: Sequence[int],
    seconds: float,
) -> list[Json]:
    """The first entry is LiteRT with XNNPACK. Errors are against LiteRT at the same precision, or `fast` for `fp16`."""
    row, outputs = loaded.row(key, sample), loaded.signatures[key].outputs.values()
    executables = {plan: planned(loaded, key, *plan, sample) for plan in dict.fromkeys([BASELINE, *plans])}
    runs = [partial(executable.run_one, row) for executable in executables.values()]
    for run in runs:
        warm_up(run)
    latencies, results = median_seconds(runs, seconds), []
    for ((target, precision), executable), latency in zip(executables.items(), latencies, strict=True):
        oracle = Precision.EXACT if precision is Precision.EXACT else Precision.FAST
        got, wanted = executable.run_one(row), planned(loaded, key, TargetName.CPU, oracle, sample).run_one(row)
        rates = {1: 1 / latency}
        for rows in batch_sizes if any(ran.backend == "torch" for ran in got.ran) else ():
            warm_up(partial(stream, executable, row, rows))
            rates[rows] = 2 * rows / median_seconds([partial(stream, executable, row, rows, 2)], seconds, rounds=1)[0]
        best = max(rates, key=rates.__getitem__)
        results.append(
            {
                "target": target,
                "precision": precision.value,
                "relative_error": max((relative_error(got.values[t], wanted.values[t]) for t in outputs), default=0),
                "latency_ms": 1000 * latency,
                "latency_over_litert": latency / latencies[0],
                "samples_per_second": rates[best],
                "best_batch_size": best,
                "partitions": partition_times(executable, row, seconds),
            }
        )
    return results
