"""What an inference worker does besides serving: timing plans and comparing tensors."""

from typing import Any

import orjson

from litesplit.engine.autotune import tune_each
from litesplit.engine.tools.compare import compare, one_sample
from litesplit.workers.ipc.messages import Compare, Tune
from litesplit.workers.worker.model_cache import ModelCache
from litesplit.workers.worker.stored_timings import tuned


def run_background_job(job: Tune | Compare, cache: ModelCache) -> Any:
    model, choice = cache.get(job.model_id), job.choice
    if isinstance(job, Tune):
        usual = choice.default_precision
        return tune_each(model, usual, lambda key: tuned(cache.store, job.model_id, model, key, choice, usual))
    key, precision = job.signature, job.precision
    sample = one_sample(model, key, job.inputs, cache.limits, job.seed)
    claimed = model.claimed(
        key, choice, lambda: tuned(cache.store, job.model_id, model, key, choice, precision, sample)["ops_to_replace"]
    )
    comparison = compare(model, key, claimed, precision, sample, job.tolerance)
    return orjson.dumps({"model_id": job.model_id, "target": choice.target, **comparison})
