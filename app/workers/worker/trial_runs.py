"""Runs on random inputs that prepare a plan's kernels, for a warm-up or before `auto` times the plan."""

import logging
import time
from collections.abc import Generator, Sequence

from litesplit.engine.options import RunOptions, TargetName
from litesplit.engine.runtime.autotune import BATCH_ROWS
from litesplit.engine.runtime.backends.batch import Batch, leaves
from litesplit.engine.runtime.backends.executable import PAUSE, Executable, Pause, Work
from litesplit.engine.runtime.runner import ModelRunner, Request
from litesplit.engine.tensors.measuring import random_sample
from litesplit.engine.tflite.graph import Signature, TfliteModel
from litesplit.errors import DeadlineExceeded, ExecutionFault, InputMismatch, TooLarge

log = logging.getLogger(__name__)
# What random inputs may raise on a model that is sound.
RANDOM_INPUT_ERRORS = ExecutionFault, InputMismatch, DeadlineExceeded, TooLarge


def may_loop_on_an_input(model: TfliteModel, signature: Signature) -> bool:
    """Whether a random integer could keep a loop from ending, which would hold the worker, and in LiteRT end it."""
    graph = model.graphs[signature.subgraph]
    inputs = (graph.tensors[index] for index in signature.inputs.values())
    if not any(tensor.dtype.numpy.kind in "ib" and not tensor.quantization for tensor in inputs):
        return False
    graphs = graph, *(model.graphs[index] for index in model.reachable(graph.nodes))
    return any(node.op == "WHILE" for each in graphs for node in each.nodes)


def starting(runner: ModelRunner, requests: Sequence[Request]) -> Work:
    """`runner.start`, after `preparing_for_timing` if these are the first requests for `auto`."""
    first = requests[0]
    if first.target_options.target != TargetName.AUTO or runner.device.backlog is None:
        return runner.start(requests)

    def work() -> Work:
        options = RunOptions(first.signature.key, first.target_options, first.precision)
        yield from preparing_for_timing(runner, options, first.batch.deadline - time.monotonic())
        yield from runner.start(requests)

    return work()


def preparing_for_timing(runner: ModelRunner, options: RunOptions, timeout: float) -> Work:
    """Compile and tune the kernels that `auto` will time, as timing cannot pause and would hold the worker."""
    signature, target_options = runner.signature(options.signature), options.target_options
    if target_options.target != TargetName.AUTO or runner.device.backlog is None:
        return
    if runner.is_timed(signature.key, target_options, options.precision or target_options.default_precision):
        return
    if may_loop_on_an_input(runner.model, signature):
        return
    sample = random_sample(runner.model, signature)
    try:
        request = runner.request(sample, options)
        on_torch = target_options._replace(target=TargetName.TORCH)
        executable = runner.assemble(signature, on_torch, request.precision, lambda: sample, strict=False)
        for rows in 1, BATCH_ROWS:
            yield from trial_run(runner, executable, request, rows, timeout)
    except RANDOM_INPUT_ERRORS as error:
        log.info("No kernels are compiled ahead of timing %r, as random inputs failed: %s", signature.key, error)


def trial_run(
    runner: ModelRunner, executable: Executable, request: Request, count: int, timeout: float
) -> Generator[Pause, None, float]:
    """Run so many copies of the request's sample, until their kernels are prepared. Returns the seconds of that run."""
    yield PAUSE
    rows = runner.fitting_rows(request.need, count)
    batch = Batch.of_sample(request.batch.sample(), rows, deadline=time.monotonic() + timeout, is_trial=True)
    seconds = yield from _timed(executable.run([batch]))
    if error := leaves([batch])[0].error:
        raise error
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
