"""Running a model on random inputs, so that no caller waits for it to be traced, tuned or captured."""

import logging
import sys
import time
from collections.abc import Generator, Sequence
from weakref import WeakKeyDictionary

from litesplit.engine.options import RunOptions, TargetName
from litesplit.engine.runtime.autotune import BATCH_ROWS
from litesplit.engine.runtime.backends.batch_row import PAUSE, Pause, Row, Work
from litesplit.engine.runtime.backends.executable import Executable
from litesplit.engine.runtime.backends.torch.segment import TorchSegment
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.runtime.runner import ModelRunner, Request
from litesplit.engine.tensors.measuring import random_sample
from litesplit.engine.tflite.graph import Signature, TfliteModel
from litesplit.errors import DeadlineExceeded, ExecutionFault, InputMismatch, TooLarge
from litesplit.workers.ipc.messages import Warm

log = logging.getLogger(__name__)
# The samples in each run. A pair sets up mapping, and the singles reach the capture and then replay it.
_RUNS_PER_BUCKET = RUNS_BEFORE_CAPTURE + 1
_RUNS = (1, 2, *[1] * _RUNS_PER_BUCKET)
# A model that takes longer than this for each sample gains nothing from a capture.
_SLOW_SECONDS = 2.0
# A worker makes no batch that takes longer than this, so a larger bucket would never be used.
_LONGEST_BATCH_SECONDS = 0.25
# The share of a worker's memory that graphs may have pinned, before larger buckets are left to the requests.
_PINNED_SHARE = 0.25
# What random inputs may raise on a model that is sound.
_RANDOM_INPUT_ERRORS = ExecutionFault, InputMismatch, DeadlineExceeded, TooLarge
# Each HTTP process asks for itself, and they share the runs.
_runs_done: WeakKeyDictionary[Executable, int] = WeakKeyDictionary()


def warming(job: Warm, runner: ModelRunner) -> Generator[object, None, list[str]]:
    """Warm each signature under each plan. Returns why any could not be, as random inputs may not suit a model."""
    notes = []
    for key in job.signatures:
        if _may_loop_on_an_input(runner.model, runner.signature(key)):
            notes.append(f"The signature {key!r} is not warm, as a random integer might keep its loop from ending.")
            continue
        for target_options, precision in job.plans:
            try:
                yield from _warming_one(runner, RunOptions(key, target_options, precision), job.timeout)
            except _RANDOM_INPUT_ERRORS as error:
                notes.append(
                    f"The signature {key!r} is not warm on {target_options.target}, as random inputs failed: {error}"
                )
    return notes


def _may_loop_on_an_input(model: TfliteModel, signature: Signature) -> bool:
    """Whether a random integer could keep a loop from ending, which would hold the worker, and in LiteRT end it."""
    graph = model.graphs[signature.subgraph]
    inputs = (graph.tensors[index] for index in signature.inputs.values())
    if not any(tensor.dtype.numpy.kind in "ib" and not tensor.quantization for tensor in inputs):
        return False
    graphs = graph, *(model.graphs[index] for index in model.reachable(graph.nodes))
    return any(node.op == "WHILE" for each in graphs for node in each.nodes)


def _warming_one(runner: ModelRunner, options: RunOptions, timeout: float) -> Generator[object, None, None]:
    sample = random_sample(runner.model, runner.signature(options.signature))
    yield from preparing_for_timing(runner, options, timeout)
    request = runner.request(sample, options)
    executable = runner.executable(request)
    while (done := _runs_done.get(executable, 0)) < len(runs := (*_RUNS, *_larger_runs(executable))):
        seconds = yield from _trial(runner, executable, request, runs[done], timeout)
        # The last run of each bucket is a replay.
        ends_a_bucket = done + 1 >= len(_RUNS) and (done + 1 - len(_RUNS)) % _RUNS_PER_BUCKET == 0
        if ends_a_bucket:
            is_over = seconds > _LONGEST_BATCH_SECONDS or not _has_room_for_graphs(runner, executable)
        else:
            is_over = 1 < done < len(_RUNS) and seconds > _SLOW_SECONDS
        _runs_done[executable] = max(_runs_done.get(executable, 0), sys.maxsize if is_over else done + 1)


def starting(runner: ModelRunner, requests: Sequence[Request]) -> Work:
    """`runner.start`, after `preparing_for_timing` if these are the first requests for `auto`."""
    first = requests[0]
    if first.target_options.target != TargetName.AUTO or runner.device.backlog is None:
        return runner.start(requests)

    def work() -> Work:
        options = RunOptions(first.signature.key, first.target_options, first.precision)
        yield from preparing_for_timing(runner, options, first.rows[0].deadline - time.monotonic())
        yield from runner.start(requests)

    return work()


def preparing_for_timing(runner: ModelRunner, options: RunOptions, timeout: float) -> Work:
    """Compile and tune the kernels that `auto` will time, as timing cannot pause and would hold the worker."""
    signature, target_options = runner.signature(options.signature), options.target_options
    if target_options.target != TargetName.AUTO or runner.device.backlog is None:
        return
    if runner.is_timed(signature.key, target_options, options.precision or target_options.default_precision):
        return
    if _may_loop_on_an_input(runner.model, signature):
        return
    sample = random_sample(runner.model, signature)
    try:
        request = runner.request(sample, options)
        on_torch = target_options._replace(target=TargetName.TORCH)
        executable = runner.assemble(signature, on_torch, request.precision, lambda: sample, strict=False)
        for rows in 1, BATCH_ROWS:
            yield from _trial(runner, executable, request, rows, timeout)
    except _RANDOM_INPUT_ERRORS as error:
        log.info("No kernels are compiled ahead of timing %r, as random inputs failed: %s", signature.key, error)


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


def _trial(
    runner: ModelRunner, executable: Executable, request: Request, count: int, timeout: float
) -> Generator[Pause, None, float]:
    """Run so many copies of the request's row, until their kernels are prepared. Returns the seconds of that run."""
    yield PAUSE
    values = request.rows[0].values
    deadline = time.monotonic() + timeout
    rows = [
        Row(dict(values), deadline=deadline, is_trial=True) for _ in range(runner.fitting_rows(request.need, count))
    ]
    seconds = yield from _timed(executable.run(rows))
    if rows[0].error:
        raise rows[0].error
    if runner.device.backlog:
        yield from runner.device.backlog.finishing(runner.loaded.weights)
    return seconds


def _timed(work: Work) -> Generator[Pause, None, float]:
    """Do the work, and return its seconds without those of its pauses."""
    seconds = 0.0
    resumed = time.monotonic()
    for pause in work:
        seconds += time.monotonic() - resumed
        yield pause
        resumed = time.monotonic()
    return seconds + time.monotonic() - resumed
