"""Storing an uploaded file, which is one model or a bundle of them, and giving its models their names."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import IO

from litesplit.api.service.catalog import Catalog
from litesplit.api.service.names.inheritance import inheritance
from litesplit.api.service.names.rollouts import check_takeover, move_name
from litesplit.api.service.names.spelling import check_name, member_names
from litesplit.api.service.unpacking import models_in
from litesplit.errors import DiskFull, NameMoved
from litesplit.store.models import Record


async def add_file(catalog: Catalog, file: IO[bytes], name: str | None) -> tuple[Record, bool]:
    """Store a model or a bundle. Returns its description, and whether any of its bytes are new."""
    if name:
        check_name(name)
    with ExitStack() as files:
        models = await models_in(catalog, file, files)
        names = member_names(name, models) if name else {}
        new_ids = [model.record["id"] for model in models.values() if await catalog.add(*model)]
    try:
        notes = await _give_names(catalog, {names[path]: models[path].record for path in names})
    except DiskFull:
        for model_id in new_ids:
            if not await catalog.call_store(catalog.store.names, model_id):
                await catalog.delete(model_id)
        raise
    summaries = await catalog.summaries(*(model.record for model in models.values()))
    members = [model | {"path": path} for model, path in zip(summaries, models, strict=True) if path]
    reply = summaries[-1] | ({"models": members} if members else {})
    return reply | ({"notes": notes} if notes else {}), bool(new_ids)


async def settle_fixed(catalog: Catalog, fixed_id: str, original_id: str, name: str | None) -> list[str]:
    """Give a stored model that `fix` made its original's saved settings, and then the name. Returns notes on both."""
    record = await catalog.record(fixed_id)
    settings, notes = await inheritance(catalog, original_id, record)
    await catalog.change_store(catalog.store.inherit_settings, fixed_id, settings)
    return list(dict.fromkeys(notes + await _give_names(catalog, {name: record} if name else {})))


async def _give_names(catalog: Catalog, records: Mapping[str, Record]) -> list[str]:
    """Move each name to its model, and return notes on that. If one of them is refused, none moves."""
    for name, record in records.items():
        if not record["runnable"]:
            await check_takeover(catalog, name, await catalog.history(name), record)
    notes = []
    for name, record in records.items():
        # Another request may move the name meanwhile, and the model is then checked against that one's.
        while True:
            with suppress(NameMoved):
                await check_takeover(catalog, name, history := await catalog.history(name), record)
                _, own = await move_name(catalog, name, history, record)
                notes += [f"{name}: {note}" if len(records) > 1 else note for note in own]
                break
    return notes
