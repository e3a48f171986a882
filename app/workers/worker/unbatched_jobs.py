"""What an inference worker does outside its batches: warming, timing plans and comparing tensors."""

import time
from collections.abc import Generator
from typing import Any

from litesplit.engine.options import RunOptions
from litesplit.engine.results.encoding import json_fields, to_json, to_plain
from litesplit.engine.runtime.backends.executable import PAUSE
from litesplit.engine.runtime.measure.compare import comparing, one_sample
from litesplit.engine.runtime.runner import ModelRunner
from litesplit.workers.ipc.messages import Call, Compare, Tune, Warm
from litesplit.workers.worker.trial_runs import preparing_for_timing
from litesplit.workers.worker.warm_up import warming


def unbatched_job(call: Call, runner: ModelRunner) -> Generator[object, None, Any]:
    """Work that yields wherever it may be paused or given up, and returns the call's result."""
    job = call.job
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
    options = RunOptions(job.signature, job.target_options, job.precision)
    yield from preparing_for_timing(runner, options, call.deadline - time.monotonic())
    request = one_sample(runner, job.inputs, options, job.seed)
    request.batch.deadline = call.deadline
    request.batch.is_trial = True
    comparison = yield from comparing(runner, request, job.tolerance)
    return to_json({"model_id": job.model_id, **json_fields(comparison)})
