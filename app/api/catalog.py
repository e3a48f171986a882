"""The stored models, as the routes see them."""

import asyncio
import hashlib
import time
from importlib.metadata import version
from typing import IO

from app import __version__
from app.config import Config
from app.engine.runtime.lru import Lru
from app.errors import MalformedRequest, StoreUnavailable
from app.store.models import NAME, ModelStore, Record, unknown_model
from app.workers.jobs import Describe
from app.workers.pool import Pool

DESCRIBED_BY = f"litesplit {__version__}, LiteRT {version('ai-edge-litert')}"
# How long a change that another server makes to a shared store may go unseen by inference.
FRESH_SECONDS = 1.0
_CACHED_RECORDS = 4096
_SHOWN = ("size_bytes", "runnable", "problem", "signatures")


def check_name(name: str) -> None:
    if not NAME.fullmatch(name) or name == "stats":
        raise MalformedRequest(
            f"{name[:80]!r} cannot be a name: use up to 63 letters, digits, dots, dashes and underscores, "
            "starting with a letter or a digit, and not 'stats'."
        )


class Catalog:
    def __init__(self, config: Config, pool: Pool) -> None:
        self.config, self.pool = config, pool
        self.store = ModelStore(config.store)
        self._recent: Lru[str, tuple[Record, float]] = Lru(_CACHED_RECORDS)
        self._changes = 0
        # Keeps a delete from taking away the bytes of an upload that is under way.
        self._writing = asyncio.Lock()

    def _changed(self) -> None:
        self._changes += 1
        self._recent.entries.clear()

    async def recent(self, reference: str) -> Record:
        """For inference, which cannot wait for the store on every request, and goes on while the store is away."""
        known = self._recent.entries.get(reference)
        if known and time.monotonic() < known[1]:
            return known[0]
        changes = self._changes
        if known:
            self._recent.entries[reference] = known[0], time.monotonic() + FRESH_SECONDS
        try:
            record = await self.record(reference)
        except StoreUnavailable:
            if known:
                return known[0]
            raise
        except BaseException:
            self._recent.entries.pop(reference, None)
            raise
        self._recent.entries.pop(reference, None)
        if changes == self._changes:
            self._recent.get(reference, lambda: (record, time.monotonic() + FRESH_SECONDS))
        return record

    async def _stored(self, reference: str) -> Record:
        record = await asyncio.to_thread(self.store.resolve, reference)
        if record is None:
            raise unknown_model(reference)
        return record

    async def record(self, reference: str) -> Record:
        return await self._renewed(await self._stored(reference))

    async def _renewed(self, record: Record) -> Record:
        if record.get("described_by") == DESCRIBED_BY:
            return record
        record = record | await self._describe(record["id"])
        async with self._writing:
            await self._stored(record["id"])
            await asyncio.to_thread(self.store.update, record)
        return record

    async def _describe(self, model_id: str, file: int | None = None) -> Record:
        described = await self.pool.inspect(Describe(model_id), time.monotonic() + self.config.timeout, file)
        return {"id": model_id, "described_by": DESCRIBED_BY, **described}

    async def shown(self, *records: Record) -> list[Record]:
        names = await asyncio.to_thread(self.store.names)
        return [{"id": r["id"], "names": names[r["id"]], **{field: r[field] for field in _SHOWN}} for r in records]

    async def page(self, limit: int, after: str) -> tuple[list[Record], str | None]:
        ids = [model_id for model_id in await asyncio.to_thread(self.store.ids) if model_id > after]
        stored = await asyncio.to_thread(lambda: [self.store.record(model_id) for model_id in ids[:limit]])
        records = [await self._renewed(record) for record in stored if record]
        return await self.shown(*records), ids[limit - 1] if len(ids) > limit else None

    async def add(self, file: IO[bytes], name: str | None) -> tuple[Record, bool]:
        """The record, and whether the bytes are new. Known bytes are written again, which mends a damaged copy."""
        file.seek(0)
        model_id = (await asyncio.to_thread(hashlib.file_digest, file, "sha256")).hexdigest()  # type: ignore[arg-type]
        record = await self._describe(model_id, file.fileno())

        def write() -> bool:
            is_new = self.store.record(model_id) is None
            file.seek(0)
            self.store.add(record, file)
            if name:
                self.store.name(name, model_id)
            return is_new

        async with self._writing:
            try:
                return record, await asyncio.to_thread(write)
            finally:
                self._changed()

    async def delete(self, reference: str) -> None:
        async with self._writing:
            model_id = (await self._stored(reference))["id"]
            try:
                await asyncio.to_thread(self.store.delete, model_id)
            finally:
                self._changed()
        self.pool.forget(model_id)
