"""What an inference worker does outside its batches: predictions, timing plans and comparing tensors."""

import time
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import numpy as np
import orjson

from litesplit.engine.media.formats import File
from litesplit.engine.options import RunOptions
from litesplit.engine.results.encoding import json_fields, to_json, to_plain
from litesplit.engine.runtime.backends.executable import PAUSE
from litesplit.engine.runtime.measure.compare import comparing, one_sample
from litesplit.engine.runtime.runner import ModelRunner
from litesplit.engine.tasks.predictor import Predictor, detect_task, text_name
from litesplit.engine.tasks.preprocess.files import decoding_inputs
from litesplit.engine.tasks.settings import Files
from litesplit.errors import OutOfMemory, TooLarge
from litesplit.workers.ipc.messages import Call, Compare, Predict, Predicted, Tune, Warm
from litesplit.workers.worker.trial_runs import preparing_for_timing
from litesplit.workers.worker.warm_up import warming


def unbatched_job(call: Call, runner: ModelRunner) -> Generator[object, None, Any]:
    """Work that yields wherever it may be paused or given up, and returns the call's result."""
    job = call.job
    if isinstance(job, Predict | Compare):
        options = RunOptions(job.signature, job.target_options, job.precision)
        yield from preparing_for_timing(runner, options, call.deadline - time.monotonic())
    if isinstance(job, Predict):
        return (yield from _predicting(call, job, runner))
    if isinstance(job, Warm):
        return (yield from warming(job, runner))
    if isinstance(job, Tune):
        timings = []
        for key in runner.signatures:
            yield from preparing_for_timing(
                runner, RunOptions(key, job.target_options), call.deadline - time.monotonic()
            )
            timings.append(runner.random_timing(key, job.target_options, job.target_options.default_precision))
            yield PAUSE
        return to_plain(timings)
    assert isinstance(job, Compare)
    inputs = job.inputs and (yield from decoding_inputs(detect_task(runner, job.signature), job.inputs, runner.limits))
    request = one_sample(runner, inputs, options, job.seed)
    request.rows[0].deadline = call.deadline
    request.rows[0].is_trial = True
    comparison = yield from comparing(runner, request, job.tolerance)
    return to_json({"model_id": job.model_id, **json_fields(comparison)})


def _predicting(call: Call, job: Predict, runner: ModelRunner) -> Generator[object, None, Predicted]:
    # They count as saved ones, which are not refused where they do not apply to a further input.
    settings = replace(job.saved, **job.settings.given()) if job.other_inputs else job.saved
    files = {name: Files([File(name, content.tobytes())], saved=settings) for name, content in job.other_inputs.items()}
    others = yield from decoding_inputs(detect_task(runner, job.signature), files, runner.limits)
    predictor = Predictor(
        runner=runner,
        options=RunOptions(job.signature, job.target_options, job.precision),
        settings=job.settings,
        saved=job.saved,
        other_inputs=others,
    )
    if len(job.inputs) == 1:
        predictor.fatal_errors = (OutOfMemory,)
    inputs = ((text_name(x), x) if isinstance(x, str) else (x[0], File(x[0], x[1].data)) for x in job.inputs)
    # One buffer, since orjson leaves kilobytes of spare room in each small result.
    results = bytearray()
    limits = runner.limits
    count = 0
    seconds = 0.0
    resumed = time.monotonic()
    for result in predictor.predicting(predictor.prepare_all(inputs), call.deadline):
        if result:
            results += b"," * bool(results) + to_json(result)
            if len(results) > limits.max_reply_bytes:
                raise TooLarge(f"The results take more bytes than {limits.named('max_reply_bytes')}: ask for less.")
            if (count := count + 1) > limits.max_samples:
                raise TooLarge(f"The inputs give more results than {limits.named('max_samples')}: send less at once.")
        seconds += time.monotonic() - resumed
        yield None
        resumed = time.monotonic()
    reply = json_fields(predictor.summary(()))
    execution = {
        "target": job.target_options.target,
        "precision": job.precision.value,
        "batch_size": predictor.largest_batch,
        "queue_ms": round(1000 * (time.monotonic() - call.sent - seconds), 3),
        "compute_ms": round(1000 * seconds, 3),
        "partitions": [json_fields(partition) for partition in reply.pop("partitions")],
    }
    reply |= {"results": orjson.Fragment(b"".join((b"[", results, b"]"))), "execution": execution}
    return Predicted(np.frombuffer(to_json({"model_id": job.model_id, **reply}), np.uint8), execution, count)
