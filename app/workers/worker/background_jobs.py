"""What an inference worker does besides serving: timing plans and comparing tensors."""

from typing import Any

from litesplit.engine.requests import RunOptions
from litesplit.engine.results import json_fields, to_json, to_plain
from litesplit.engine.runner import ModelRunner
from litesplit.engine.tasks.files import decode_inputs
from litesplit.engine.tools.compare import compare, one_sample
from litesplit.workers.ipc.messages import Compare, Tune


def run_background_job(job: Tune | Compare, runner: ModelRunner) -> Any:
    if isinstance(job, Tune):
        return to_plain(runner.timings(job.choice))
    inputs = job.inputs and decode_inputs(runner, runner.signature(job.signature), job.inputs)
    request = one_sample(runner, inputs, RunOptions(job.signature, job.choice, job.precision), job.seed)
    return to_json({"model_id": job.model_id, **json_fields(compare(runner, request, job.tolerance))})
