"""Asynchronous access to the store's models, with a cache of their records for inference."""

import asyncio
import hashlib
import json
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields
from importlib.metadata import version
from typing import IO, Any, Generic, TypeVar, TypeVarTuple

from cachetools import LRUCache

from litesplit import __version__
from litesplit.api.service.counters import Counters
from litesplit.config import Config
from litesplit.engine.results.runs import Description
from litesplit.engine.tasks.predictions import TaskInfo
from litesplit.engine.tasks.settings import Settings
from litesplit.errors import (
    DamagedModel,
    DiskFull,
    InvalidModel,
    LitesplitError,
    MalformedRequest,
    NotRunnable,
    Quarantined,
    StoreUnavailable,
    TooLarge,
    UnknownModel,
    WorkerLost,
)
from litesplit.store.models import ModelStore, Record, checksum, unknown_model
from litesplit.store.names import HistoryEntry
from litesplit.system.asyncio_tasks import start_task
from litesplit.workers.ipc.messages import Describe, Job
from litesplit.workers.pool.routing import Pool

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
log = logging.getLogger(__name__)
# The last number rises when a record gains a field or one changes its meaning, so that older ones are derived again.
DESCRIBED_BY = f"litesplit {__version__}, LiteRT {version('ai-edge-litert')}, record 3"
# How long a change that another server makes to a shared store may go unseen by inference.
FRESH_SECONDS = 1.0
# How long inference on a model with a cached record waits for a slow store.
_STORE_WAIT_SECONDS = 0.5
_SLOW_STORE = f"The store took over {_STORE_WAIT_SECONDS} s to answer."
_CACHED_RECORDS = 4096
_CACHED_SETTINGS = 256
_STORE_THREADS = 16
_TASK_FIELDS = tuple(field.name for field in fields(TaskInfo))
# Only a bundle has them.
_BUNDLE_FIELDS = "members", "landmarks"
# All of a record that comes from the model's bytes.
_DERIVED = (
    *("id", "described_by", "size_bytes"),
    *(field.name for field in fields(Description)),
    *_TASK_FIELDS,
    *_BUNDLE_FIELDS,
)
# What is the model's own fault, where other errors are the server's or the store's.
MODEL_FAULTS = DamagedModel, InvalidModel, NotRunnable, Quarantined, TooLarge, WorkerLost
_QUARANTINED = "The model is quarantined: upload it again to lift this."


def _checksum(record: Record) -> str:
    return checksum({key: record[key] for key in _DERIVED if key in record})


def _with_quarantine_as_text(record: Record) -> Record:
    reason = record.get("quarantine")
    return record | {"quarantine": _QUARANTINED} if reason and not isinstance(reason, str) else record


def can_run(record: Record) -> bool:
    return record["runnable"] and not record.get("quarantine")


def require_runnable(record: Record) -> Record:
    """The record, unless its model is quarantined or cannot run."""
    if not can_run(record):
        raise Quarantined(record["quarantine"]) if record.get("quarantine") else NotRunnable(record["problem"])
    return record


def _saved_settings(model_id: str, stored: bytes | None) -> Settings:
    """Parse saved settings. Damaged ones raise, since predictions without them would be silently wrong."""
    try:
        return Settings() if stored is None else Settings(**json.loads(stored))
    except (ValueError, TypeError, MalformedRequest) as error:
        raise DamagedModel(
            f"The saved settings of model {model_id} cannot be read ({str(error)[:160].rstrip('.')}): save them again."
        ) from error


@dataclass(slots=True)
class _CacheEntry(Generic[T]):
    value: T
    fresh_until: float
    generation: int
    refreshing: "asyncio.Task[T] | None" = None


class Catalog:
    def __init__(self, config: Config, pool: Pool, counters: Counters) -> None:
        self.config = config
        self.pool = pool
        self._counters = counters
        self.store = ModelStore(config.store)
        # Entries do not expire, since a stale one serves while the store is down.
        self._cache: LRUCache[str, _CacheEntry[Record]] = LRUCache(_CACHED_RECORDS)
        self._settings: LRUCache[str, _CacheEntry[Settings]] = LRUCache(_CACHED_SETTINGS)
        # Not the event loop's default threads, since a store that hangs would use them all up.
        self._threads = ThreadPoolExecutor(_STORE_THREADS, "store")
        self._renewing: dict[str, asyncio.Task[Record]] = {}
        # Records that were derived again, and that the store would not take.
        self._unstored: LRUCache[str, Record] = LRUCache(_CACHED_RECORDS)
        # For each model whose bytes failed their hash in a worker, their version then and the error.
        self._damaged: LRUCache[str, tuple[str, str]] = LRUCache(_CACHED_RECORDS)
        # Called with a name that inference has read again, the model that it held before, and the one that it holds.
        self.on_name_read: Callable[[str, str, str], None] = lambda *_: None
        pool.on_quarantine = self._begin_quarantine
        pool.on_damage = self._note_damage

    async def call_store(self, action: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call one of the store's methods in a thread, and note an outage."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, action, *arguments)
        except StoreUnavailable as error:
            self.pool.note_store_failure(str(error))
            raise

    async def change_store(self, action: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call the store to change it, and have every HTTP process refresh its cached records."""
        try:
            return await self.call_store(action, *arguments)
        finally:
            self._counters.next_generation()

    async def cached_record(self, reference: str) -> Record:
        """A model's record, from the cache if that is fresh or if the store is slow or down.

        It is for inference, which cannot wait for the store on every request.
        """
        cached = self._cache.get(reference)
        if cached is None:
            return await self._refresh(reference)
        if cached.generation != self._counters.generation:
            return await self._refresh(reference, cached)
        if time.monotonic() < cached.fresh_until or cached.refreshing:
            return cached.value
        cached.refreshing = start_task(self._refresh(reference, cached), f"Refreshing the record of model {reference}")
        is_done, _ = await asyncio.wait([cached.refreshing], timeout=_STORE_WAIT_SECONDS)
        if is_done:
            return cached.refreshing.result()
        self.pool.note_store_failure(_SLOW_STORE)
        return cached.value

    async def _refresh(self, reference: str, cached: _CacheEntry[Record] | None = None) -> Record:
        generation = self._counters.generation
        try:
            record = await self.record(reference)
        except BaseException as error:
            if not (cached and isinstance(error, StoreUnavailable)):
                self._cache.pop(reference, None)
                raise
            record = cached.value
        else:
            if cached and reference != record["id"]:
                self.on_name_read(reference, cached.value["id"], record["id"])
        self._cache[reference] = _CacheEntry(record, time.monotonic() + FRESH_SECONDS, generation)
        return record

    async def _resolve(self, reference: str) -> Record:
        record = await self.call_store(self.store.resolve, reference)
        if record is None:
            raise unknown_model(reference)
        return record

    async def record(self, reference: str) -> Record:
        """A model's record, read from the store now."""
        return await self._up_to_date(await self._resolve(reference))

    async def _up_to_date(self, record: Record) -> Record:
        """The record, derived again from the bytes if it is damaged, or another litesplit or LiteRT wrote it."""
        record = _with_quarantine_as_text(record)
        model_id = record["id"]
        if record.get("described_by") == DESCRIBED_BY and record.get("checksum") == _checksum(record):
            return record
        if derived := self._unstored.get(model_id):
            return record | derived
        if model_id not in self._renewing:
            self._renewing[model_id] = start_task(self._renew(model_id), f"Renewing the record of model {model_id}")
        return record | await asyncio.shield(self._renewing[model_id])

    async def _renew(self, model_id: str) -> Record:
        try:
            derived = await self._describe(model_id)
            try:
                await self.call_store(self.store.update, model_id, derived)
            except (StoreUnavailable, DiskFull) as error:
                log.warning("The renewed record of model %s is kept in this process alone: %s", model_id, error)
                self._unstored[model_id] = derived
            return derived
        finally:
            del self._renewing[model_id]

    async def inspect(self, job: Job, file: int | None = None) -> Any:
        """The result of a job on the worker that reads models, under the server's timeout."""
        return await self.pool.inspect(job, time.monotonic() + self.config.timeout, file)

    async def _describe(self, model_id: str, file: int | None = None) -> Record:
        record = {"id": model_id, "described_by": DESCRIBED_BY, **await self.inspect(Describe(model_id), file)}
        return record | {"checksum": _checksum(record)}

    async def check_blob(self, record: Record) -> None:
        """Raise `DamagedModel` if the model's bytes are missing, cut short or unreadable, or have failed their hash."""
        version = await self.call_store(self.store.check_blob, record["id"], record["size_bytes"])
        damaged_version, problem = self._damaged.get(record["id"], (None, ""))
        if version == damaged_version:
            raise DamagedModel(problem)

    async def check_runs(self, record: Record) -> None:
        """Raise one of `MODEL_FAULTS` if the model is known not to run."""
        await self.check_blob(require_runnable(record))

    async def check_ready(self, record: Record) -> None:
        """Check the model's bytes, unless the store is slow or down, since workers that have it then serve it."""
        try:
            await asyncio.wait_for(self.check_blob(record), _STORE_WAIT_SECONDS)
        except (StoreUnavailable, TimeoutError) as error:
            self.pool.note_store_failure(str(error) or _SLOW_STORE)

    async def _note_damage(self, model_id: str, problem: str) -> None:
        """Remember damage that a worker found and `check_blob` cannot see, until the model's bytes change."""
        with suppress(LitesplitError):
            version = await self.call_store(self.store.check_blob, model_id)
            self._damaged[model_id] = version, problem

    async def _with_damage(self, record: Record) -> Record:
        """The record, marked as not runnable if the model cannot be loaded from the store."""
        try:
            if record["runnable"]:
                await self.check_blob(record)
        except (DamagedModel, UnknownModel) as error:
            return record | {"runnable": False, "problem": str(error)}
        return record

    async def describe_file(self, file: IO[bytes]) -> Record:
        file.seek(0)
        digest = await asyncio.to_thread(hashlib.file_digest, file, "sha256")  # type: ignore[arg-type]
        return await self._describe(digest.hexdigest(), file.fileno())

    async def summaries(self, *records: Record) -> list[Record]:
        """The models as replies describe them, with their names."""
        checked = await asyncio.gather(*map(self._with_damage, records))
        names = await asyncio.gather(*(self.call_store(self.store.names, record["id"]) for record in records))
        return [
            {
                "id": record["id"],
                "names": own_names,
                "size_bytes": record["size_bytes"],
                "runnable": can_run(record),
                "problem": record.get("quarantine") or record["problem"],
                "quarantined": bool(record.get("quarantine")),
                "signatures": record["signatures"],
                **{name: record[name] for name in _TASK_FIELDS},
                **{name: record[name] for name in _BUNDLE_FIELDS if name in record},
            }
            for record, own_names in zip(checked, names, strict=True)
        ]

    async def list_page(self, limit: int = 2**31, after: str = "") -> tuple[list[Record], str | None]:
        """Up to `limit` summaries of the models after that id, and the `after` of the next page if there is one."""
        ids = await self.call_store(self.store.ids, after, limit + 1)
        stored = await asyncio.gather(*(self.call_store(self.store.record, model_id) for model_id in ids[:limit]))
        records = [await self._listable(record) for record in stored if record]
        return await self.summaries(*records), ids[limit - 1] if len(ids) > limit else None

    async def _listable(self, record: Record) -> Record:
        """The up-to-date record, or one that says why the model is unreadable, so that it hides no others."""
        try:
            return await self._up_to_date(record)
        except (DamagedModel, InvalidModel, TooLarge, UnknownModel, WorkerLost) as error:
            size = record.get("size_bytes")
            known = {"size_bytes": size if isinstance(size, int) else 0, "signatures": []}
            known |= dict.fromkeys(_TASK_FIELDS) | {"tasks": []}
            return _with_quarantine_as_text(record) | known | {"runnable": False, "problem": str(error)}

    async def add(self, record: Record, file: IO[bytes]) -> bool:
        """Store the model, lift any quarantine, and return whether it is new."""
        is_new = await self.change_store(self.store.add, record, file)
        self.pool.reset_deaths(record["id"])
        self._damaged.pop(record["id"], None)
        return is_new

    async def content(self, reference: str) -> tuple[str, bytes]:
        """The model's id and bytes."""
        model_id = (await self._resolve(reference))["id"]
        return model_id, await self.call_store(self.store.content, model_id)

    async def settings(self, model_id: str) -> Settings:
        """The model's saved settings, read from the store now."""
        return await self.call_store(lambda: _saved_settings(model_id, self.store.settings(model_id)))

    async def cached_settings(self, model_id: str) -> Settings:
        """The model's saved settings, from the cache if that is fresh or if the store is slow or down."""
        cached = self._settings.get(model_id)
        generation = self._counters.generation
        is_unchanged = cached is not None and cached.generation == generation
        if cached and is_unchanged and time.monotonic() < cached.fresh_until:
            return cached.value
        try:
            settings = await asyncio.wait_for(self.settings(model_id), _STORE_WAIT_SECONDS if is_unchanged else None)
        except (StoreUnavailable, TimeoutError) as error:
            if not cached:
                raise
            self.pool.note_store_failure(str(error) or _SLOW_STORE)
            settings = cached.value
        self._settings[model_id] = _CacheEntry(settings, time.monotonic() + FRESH_SECONDS, generation)
        return settings

    async def delete(self, reference: str, force: bool = False) -> str:
        """Delete a model, and return its id. One with several names needs `force`."""
        model_id: str = (await self._resolve(reference))["id"]
        await self.change_store(self.store.delete, model_id, force)
        self.pool.forget(model_id)
        return model_id

    async def names_page(self, limit: int, after: str) -> tuple[list[Record], str | None]:
        """Up to `limit` names that follow `after`, with their models, and the `after` of the next page if any."""
        names = await self.call_store(self.store.all_names, after, limit + 1)
        ids = await asyncio.gather(*(self.call_store(self.store.naming.holder, name) for name in names[:limit]))
        page = [{"name": name, "model_id": model_id} for name, model_id in zip(names, ids, strict=False) if model_id]
        return page, names[limit - 1] if len(names) > limit else None

    async def history(self, name: str) -> list[HistoryEntry]:
        return await self.call_store(self.store.naming.history, name)

    async def change_name(
        self, name: str, change: Callable[[list[HistoryEntry]], list[HistoryEntry]], inherited: Record | None = None
    ) -> list[HistoryEntry]:
        return await self.change_store(self.store.change_name, name, change, inherited)

    async def announce(self, name: str, model_id: str | None) -> None:
        """Tell other processes and servers which model the name is about to take, so that they warm it too."""
        await self.change_store(self.store.naming.set_upcoming, name, model_id)

    def _begin_quarantine(self, model_id: str, reason: str) -> None:
        async def store_quarantine() -> None:
            try:
                await self.change_store(self.store.update, model_id, {"quarantine": reason})
                self.pool.reset_deaths(model_id)
            except LitesplitError as error:
                log.error("The quarantine of model %s holds in this process alone: %s", model_id, error)

        log.warning("Quarantining model %s", model_id)
        start_task(store_quarantine(), f"Recording the quarantine of model {model_id}")
