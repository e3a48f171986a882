"""Running a model on random inputs, so that no caller waits for it to be traced, tuned or captured."""

import time
from collections.abc import Generator
from weakref import WeakKeyDictionary

from litesplit.engine.backends.batch_row import PAUSE
from litesplit.engine.backends.executable import Executable
from litesplit.engine.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.graph import Model, Signature
from litesplit.engine.measuring import random_sample
from litesplit.engine.requests import RunOptions
from litesplit.engine.runner import ModelRunner
from litesplit.errors import DeadlineExceeded, ExecutionFault, InputMismatch, TooLarge
from litesplit.workers.ipc.messages import Warm

# The samples in each run. A pair sets up mapping, and the singles reach the capture and then replay it.
_RUNS = (1, 2, *[1] * (RUNS_BEFORE_CAPTURE + 1))
# A model that takes longer than this for each sample gains nothing from a capture.
_SLOW_SECONDS = 2.0
# Each HTTP process asks for itself, and they share the runs.
_runs_done: WeakKeyDictionary[Executable, int] = WeakKeyDictionary()


def warming(job: Warm, runner: ModelRunner) -> Generator[object, None, list[str]]:
    """Warm each signature under each plan. Returns why any could not be, as random inputs may not suit a model."""
    notes = []
    for key in job.signatures:
        if _may_loop_on_an_input(runner.model, runner.signature(key)):
            notes.append(f"The signature {key!r} is not warm, as a random integer might keep its loop from ending.")
            continue
        for choice, precision in job.plans:
            try:
                yield from _warming_one(runner, RunOptions(key, choice, precision), job.timeout)
            except (ExecutionFault, InputMismatch, DeadlineExceeded, TooLarge) as error:
                notes.append(f"The signature {key!r} is not warm on {choice.target}, as random inputs failed: {error}")
    return notes


def _may_loop_on_an_input(model: Model, signature: Signature) -> bool:
    """An endless loop would keep the worker from serving until the timeout, and in LiteRT would end it."""
    graph = model.graphs[signature.subgraph]
    inputs = (graph.tensors[index] for index in signature.inputs.values())
    if not any(tensor.dtype.numpy.kind in "ib" and not tensor.quantization for tensor in inputs):
        return False
    graphs = graph, *(model.graphs[index] for index in model.reachable(graph.nodes))
    return any(node.op == "WHILE" for each in graphs for node in each.nodes)


def _warming_one(runner: ModelRunner, options: RunOptions, timeout: float) -> Generator[object, None, None]:
    sample = random_sample(runner.model, runner.signature(options.signature))
    executable = runner.executable(runner.request(sample, options))
    while (done := _runs_done.get(executable, 0)) < len(_RUNS):
        yield PAUSE
        start = time.monotonic()
        requests = [runner.request(sample, options, deadline=start + timeout) for _ in range(_RUNS[done])]
        yield from runner.start(requests)
        runner.result(requests[0])
        is_slow = done > 1 and time.monotonic() - start > _SLOW_SECONDS
        _runs_done[executable] = max(_runs_done.get(executable, 0), len(_RUNS) if is_slow else done + 1)
