"""The server's predictions, and the settings that it keeps for them."""

import time
from collections.abc import Mapping, Sequence

from litesplit.api.codec.predict_schemas import PredictFields
from litesplit.api.service.core import Service, check_runnable, signature_of
from litesplit.engine.tasks.settings import Settings
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import MalformedRequest
from litesplit.workers.ipc.messages import CheckSettings, Inferred, Predict, PredictInput


async def predict(
    service: Service, reference: str, fields: PredictFields, inputs: Sequence[PredictInput], others: Mapping[str, Array]
) -> Array:
    """The bytes of the reply's JSON."""
    settings, record = fields.settings(), await service.runnable(reference)
    check_runnable(signature := signature_of(record, fields.signature))
    names = [tensor["name"] for tensor in signature["inputs"]]
    if unknown := [name for name in others if name not in names or len(others) == len(names)]:
        raise MalformedRequest(
            f"The field {unknown[0][:80]!r} is unknown: send what to predict on as file"
            + (f", and each further input under its name among {names}." if len(names) > 1 else ".")
        )
    saved, target_options = (
        await service.catalog.cached_settings(record["id"]),
        fields.target_options(service.config.target),
    )
    precision = fields.precision or target_options.default_precision
    job = Predict(record["id"], signature["key"], inputs, others, target_options, precision, settings, saved)
    start, counted = time.monotonic(), None
    service.usage.inference_began()
    try:
        reply, execution, samples = await service.pool.predict(job, service.deadline(fields.timeout_ms))
        # Where no input could be read, the model did not run.
        counted = Inferred({}, execution, samples) if execution["batch_size"] else None
    finally:
        service.usage.inference_ended(job.model_id, time.monotonic() - start, counted)
    return reply


async def save_settings(service: Service, reference: str, settings: Settings) -> None:
    """Keep the settings, unless they do not fit the model."""
    model_id = (await service.catalog.record(reference))["id"]
    if settings.given():
        await service.pool.inspect(CheckSettings(model_id, settings), service.deadline())
    await service.catalog.save_settings(model_id, settings)
