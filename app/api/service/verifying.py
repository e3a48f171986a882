"""The server's `verify` and `fix`, which run in a process of their own."""

from collections.abc import Mapping

from litesplit.api.codec.verify_schemas import FixRequest, VerifyRequest
from litesplit.api.service.core import Service
from litesplit.api.service.uploads import check_name, settle_fixed
from litesplit.engine.mobile.fix.options import FixOptions
from litesplit.engine.options import Precision
from litesplit.engine.results.encoding import json_fields, to_json
from litesplit.engine.results.mobile import Fixed
from litesplit.engine.tasks.settings import Files
from litesplit.engine.tflite.dtypes import Array
from litesplit.store.models import Record
from litesplit.workers.side_jobs import Fix, Subject, Verify


async def verify(
    service: Service, record: Record, inputs: Mapping[str, Array | Files] | None, fields: VerifyRequest
) -> bytes:
    """What LiteRT's real GPU accelerator does with the model, as JSON. Without inputs, they are random."""
    subject = _subject(service, record, inputs, fields)
    job = Verify(subject, Precision(fields.precision), fields.tolerance, fields.seed, fields.bisect)
    return to_json({"model_id": record["id"], **json_fields(await service.side_process.run(job))})


async def fix(
    service: Service, record: Record, inputs: Mapping[str, Array | Files] | None, fields: FixRequest
) -> bytes:
    """Store the fixed model, and return the report as JSON."""
    if fields.name:
        check_name(fields.name)
    shapes = {name: tuple(shape) for name, shape in fields.shapes.items()}
    options = FixOptions(
        target=fields.target, shapes=shapes, allow_io_changes=fields.allow_io_changes, on_accelerator=fields.verify
    )
    fixed: Fixed = await service.side_process.run(Fix(_subject(service, record, inputs, fields), options))
    name = None if fixed.report.timed_out else fields.name
    tail = (await service.upload_bytes(fixed.tail, None))[0]["id"] if fixed.tail else None
    stored = (await service.upload_bytes(fixed.content, None))[0]["id"]
    notes = await settle_fixed(service.catalog, fixed_id=stored, original_id=record["id"], name=name)
    if name != fields.name:
        notes = [*notes, f"It did not get the name {fields.name!r}, since its checks did not end."]
    ids = {"model_id": stored, "original_model_id": record["id"], "tail_model_id": tail}
    return to_json(ids | json_fields(fixed.report) | {"notes": [*fixed.report.notes, *notes]})


def _subject(
    service: Service, record: Record, inputs: Mapping[str, Array | Files] | None, fields: VerifyRequest | FixRequest
) -> Subject:
    deadline = service.deadline(fields.timeout_ms)
    return Subject(service.config.store, service.config.limits, record["id"], fields.signature, inputs, deadline)
