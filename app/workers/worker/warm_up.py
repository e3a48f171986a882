"""The runs that warm a model, so that no caller waits for it to be traced, tuned or captured."""

import sys
from collections.abc import Generator, Sequence
from weakref import WeakKeyDictionary

from litesplit.engine.options import RunOptions
from litesplit.engine.runtime.backends.executable import Executable
from litesplit.engine.runtime.backends.torch.segment import TorchSegment
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.runtime.runner import ModelRunner
from litesplit.engine.tensors.measuring import random_sample
from litesplit.workers.ipc.messages import Warm
from litesplit.workers.worker.trial_runs import (
    RANDOM_INPUT_ERRORS,
    may_loop_on_an_input,
    preparing_for_timing,
    trial_run,
)

# The samples in each run. A pair sets up mapping, and the singles reach the capture and then replay it.
_RUNS_PER_BUCKET = RUNS_BEFORE_CAPTURE + 1
_RUNS = (1, 2, *[1] * _RUNS_PER_BUCKET)
# A model that takes longer than this for each sample gains nothing from a capture.
_SLOW_SECONDS = 2.0
# A worker makes no batch that takes longer than this, so a larger bucket would never be used.
_LONGEST_BATCH_SECONDS = 0.25
# The share of a worker's memory that graphs may have pinned, before larger buckets are left to the requests.
_PINNED_SHARE = 0.25
# Each HTTP process asks for itself, and they share the runs.
_runs_done: WeakKeyDictionary[Executable, int] = WeakKeyDictionary()


def warming(job: Warm, runner: ModelRunner) -> Generator[object, None, list[str]]:
    """Warm each signature under each plan. Returns why any could not be, as random inputs may not suit a model."""
    notes = []
    for key in job.signatures:
        if may_loop_on_an_input(runner.model, runner.signature(key)):
            notes.append(f"The signature {key!r} is not warm, as a random integer might keep its loop from ending.")
            continue
        for target_options, precision in job.plans:
            try:
                yield from _warming_one(runner, RunOptions(key, target_options, precision), job.timeout)
            except RANDOM_INPUT_ERRORS as error:
                notes.append(
                    f"The signature {key!r} is not warm on {target_options.target}, as random inputs failed: {error}"
                )
    return notes


def _warming_one(runner: ModelRunner, options: RunOptions, timeout: float) -> Generator[object, None, None]:
    sample = random_sample(runner.model, runner.signature(options.signature))
    yield from preparing_for_timing(runner, options, timeout)
    request = runner.request(sample, options)
    executable = runner.executable(request)
    while (done := _runs_done.get(executable, 0)) < len(runs := (*_RUNS, *_larger_runs(executable))):
        seconds = yield from trial_run(runner, executable, request, runs[done], timeout)
        # The last run of each bucket is a replay.
        ends_a_bucket = done + 1 >= len(_RUNS) and (done + 1 - len(_RUNS)) % _RUNS_PER_BUCKET == 0
        if ends_a_bucket:
            is_over = seconds > _LONGEST_BATCH_SECONDS or not _has_room_for_graphs(runner, executable)
        else:
            is_over = 1 < done < len(_RUNS) and seconds > _SLOW_SECONDS
        _runs_done[executable] = max(_runs_done.get(executable, 0), sys.maxsize if is_over else done + 1)


def _larger_runs(executable: Executable) -> list[int]:
    """The runs that tune, capture and replay each batch bucket past the first. Only a GPU has any."""
    segments = [segment for segment in _torch_segments(executable) if segment.device.graph_api]
    most = max((tiers.max_rows for segment in segments for tiers in segment.tiers.values()), default=1)
    return [1 << power for power in range(1, most.bit_length()) for _ in range(_RUNS_PER_BUCKET)]


def _torch_segments(executable: Executable) -> Sequence[TorchSegment]:
    return [segment for segment in executable.segments if isinstance(segment, TorchSegment)]


def _has_room_for_graphs(runner: ModelRunner, executable: Executable) -> bool:
    """Whether another bucket can be captured without evicting a graph, or a model."""
    runner.device.drop_orphaned_graphs()
    graphs = runner.device.graphs
    fits = len(graphs) + len(_torch_segments(executable)) <= graphs.maxsize
    return fits and runner.device.pinned_bytes <= _PINNED_SHARE * runner.limits.worker_memory_bytes
