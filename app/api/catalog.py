"""Asynchronous access to the store's models, with a cache of their records for inference."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from typing import IO, Any, TypeVar

from litesplit import __version__
from litesplit.api.counters import Counters
from litesplit.config import Config
from litesplit.engine.lru import Lru
from litesplit.errors import DamagedModel, InvalidModel, LitesplitError, StoreUnavailable, TooLarge, UnknownModel
from litesplit.store.models import ModelStore, Record, unknown_model
from litesplit.workers.background_tasks import start_task
from litesplit.workers.ipc.messages import Describe
from litesplit.workers.pool.routing import Pool

T = TypeVar("T")
log = logging.getLogger(__name__)
DESCRIBED_BY = f"litesplit {__version__}, LiteRT {version('ai-edge-litert')}"
# How long a change that another server makes to a shared store may go unseen by inference.
FRESH_SECONDS = 1.0
# How long inference on a model with a cached record waits for a slow store.
_STORE_WAIT_SECONDS = 0.5
_CACHED_RECORDS = 4096
_STORE_THREADS = 16


@dataclass(slots=True)
class _CacheEntry:
    record: Record
    fresh_until: float
    generation: int
    refreshing: "asyncio.Task[Record] | None" = None


class Catalog:
    def __init__(self, config: Config, pool: Pool, counters: Counters) -> None:
        self.config, self.pool, self._counters = config, pool, counters
        self.store = ModelStore(config.store)
        self._cache: Lru[str, _CacheEntry] = Lru(_CACHED_RECORDS)
        # Not the event loop's default threads, since a store that hangs would use them all up.
        self._threads = ThreadPoolExecutor(_STORE_THREADS, "store")
        pool.on_quarantine = self._begin_quarantine

    async def _call_store(self, action: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, action, *arguments)
        except StoreUnavailable as error:
            self.pool.note_store_failure(str(error))
            raise

    async def _change_store(self, action: Callable[..., T], *arguments: Any) -> T:
        """Call the store to change it, and have every HTTP process refresh its cached records."""
        try:
            return await self._call_store(action, *arguments)
        finally:
            self._counters.next_generation()

    async def cached_record(self, reference: str) -> Record:
        """A model's record, from the cache if that is fresh or if the store is slow or down.

        It is for inference, which cannot wait for the store on every request.
        """
        cached = self._cache.entries.get(reference)
        if cached is None:
            return await self._refresh(reference)
        if cached.generation != self._counters.generation:
            return await self._refresh(reference, cached)
        if time.monotonic() < cached.fresh_until or cached.refreshing:
            return cached.record
        cached.refreshing = start_task(self._refresh(reference, cached), f"Refreshing the record of model {reference}")
        is_done, _ = await asyncio.wait([cached.refreshing], timeout=_STORE_WAIT_SECONDS)
        if is_done:
            return cached.refreshing.result()
        self.pool.note_store_failure(f"The store took over {_STORE_WAIT_SECONDS} s to answer.")
        return cached.record

    async def _refresh(self, reference: str, cached: _CacheEntry | None = None) -> Record:
        generation = self._counters.generation
        try:
            record = await self.record(reference)
        except BaseException as error:
            if not (cached and isinstance(error, StoreUnavailable)):
                self._cache.entries.pop(reference, None)
                raise
            record = cached.record
        self._cache.entries.pop(reference, None)
        return self._cache.get(
            reference, lambda: _CacheEntry(record, time.monotonic() + FRESH_SECONDS, generation)
        ).record

    async def _resolve(self, reference: str) -> Record:
        record = await self._call_store(self.store.resolve, reference)
        if record is None:
            raise unknown_model(reference)
        return record

    async def record(self, reference: str) -> Record:
        """A model's record, read from the store now."""
        return await self._up_to_date(await self._resolve(reference))

    async def _up_to_date(self, record: Record) -> Record:
        """The record, derived again from the bytes if another version of litesplit or LiteRT wrote it."""
        if record.get("described_by") == DESCRIBED_BY:
            return record
        return await self._call_store(self.store.update, record["id"], await self._describe(record["id"]))

    async def _describe(self, model_id: str, file: int | None = None) -> Record:
        described = await self.pool.inspect(Describe(model_id), time.monotonic() + self.config.timeout, file)
        return {"id": model_id, "described_by": DESCRIBED_BY, **described}

    async def describe_file(self, file: IO[bytes]) -> Record:
        file.seek(0)
        digest = await asyncio.to_thread(hashlib.file_digest, file, "sha256")  # type: ignore[arg-type]
        return await self._describe(digest.hexdigest(), file.fileno())

    async def summaries(self, *records: Record) -> list[Record]:
        """The models as replies describe them, with their names."""
        names = await asyncio.gather(*(self._call_store(self.store.names, record["id"]) for record in records))
        return [
            {
                "id": record["id"],
                "names": own_names,
                "size_bytes": record["size_bytes"],
                "runnable": record["runnable"] and not record.get("quarantine"),
                "problem": record.get("quarantine") or record["problem"],
                "quarantined": bool(record.get("quarantine")),
                "signatures": record["signatures"],
            }
            for record, own_names in zip(records, names, strict=True)
        ]

    async def list_page(self, limit: int, after: str) -> tuple[list[Record], str | None]:
        """Up to `limit` summaries of the models after that id, and the `after` of the next page if there is one."""
        ids = await self._call_store(self.store.ids, after, limit + 1)
        stored = await asyncio.gather(*(self._call_store(self.store.record, model_id) for model_id in ids[:limit]))
        records = [await self._listable(record) for record in stored if record]
        return await self.summaries(*records), ids[limit - 1] if len(ids) > limit else None

    async def _listable(self, record: Record) -> Record:
        """The up-to-date record, or one that says why the model is unreadable, so that it hides no others."""
        try:
            return await self._up_to_date(record)
        except (DamagedModel, InvalidModel, TooLarge, UnknownModel) as error:
            return {"size_bytes": 0, "signatures": [], **record, "runnable": False, "problem": str(error)}

    async def list_all(self) -> list[Record]:
        return (await self.list_page(2**31, ""))[0]

    async def add(self, record: Record, file: IO[bytes], name: str | None) -> bool:
        """Store the model, lift any quarantine, and return whether it is new."""
        is_new = await self._change_store(self.store.add, record, file, name)
        self.pool.reset_deaths(record["id"])
        return is_new

    async def delete(self, reference: str) -> None:
        model_id = (await self._resolve(reference))["id"]
        await self._change_store(self.store.delete, model_id)
        self.pool.forget(model_id)

    def _begin_quarantine(self, model_id: str, reason: str) -> None:
        async def store_quarantine() -> None:
            try:
                await self._change_store(self.store.update, model_id, {"quarantine": reason})
                self.pool.reset_deaths(model_id)
            except LitesplitError as error:
                log.error("The quarantine of model %s holds in this process alone: %s", model_id, error)

        log.warning("Quarantining model %s", model_id)
        start_task(store_quarantine(), f"Recording the quarantine of model {model_id}")
