"""A stored bundle's members, which are models of their own, and reports that cover them all."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

import orjson

from litesplit.api.service.catalog import Catalog
from litesplit.api.service.unpacking import models_in, temporary_file
from litesplit.engine.tflite.bundles import naming_member
from litesplit.errors import UnknownModel
from litesplit.store.models import Record

log = logging.getLogger(__name__)


async def members_of(catalog: Catalog, bundle: Record) -> dict[str, Record]:
    """The members' records by their paths. One that has been deleted is stored again, from the bundle's bytes."""

    async def records() -> dict[str, Record]:
        return {each["path"]: await catalog.cached_record(each["id"]) for each in bundle["members"]}

    try:
        return await records()
    except UnknownModel:
        log.info("Storing again the deleted members of the bundle %s", bundle["id"])
    with temporary_file() as file, ExitStack() as files:
        await asyncio.to_thread(file.write, (await catalog.content(bundle["id"]))[1])
        for member in (await models_in(catalog, file, files)).values():
            if not await catalog.call_store(catalog.store.record, member.record["id"]):
                await catalog.add(*member)
    return await records()


async def member_reports(
    catalog: Catalog, bundle: Record, report: Callable[[Record], Awaitable[bytes]]
) -> dict[str, dict[str, Any]]:
    """The fields of each member's report, by its path."""
    reports = {}
    for path, member in (await members_of(catalog, bundle)).items():
        with naming_member(path):
            reports[path] = orjson.loads(await report(member))
    return reports
