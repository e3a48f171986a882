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
from typing import IO, Any, NamedTuple, TypeVar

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
from litesplit.store.names import HistoryEntry, Load
from litesplit.system.asyncio_tasks import start_task
from litesplit.workers.ipc.messages import Describe
from litesplit.workers.pool.routing import Pool

T = TypeVar("T")
log = logging.getLogger(__name__)
# The last number rises when a record gains a field, so that older ones are derived again.
DESCRIBED_BY = f"litesplit {__version__}, LiteRT {version('ai-edge-litert')}, record 2"
# How long a change that another server makes to a shared store may go unseen by inference.
FRESH_SECONDS = 1.0
# How long inference on a model with a cached record waits for a slow store.
_STORE_WAIT_SECONDS = 0.5
_SLOW_STORE = f"The store took over {_STORE_WAIT_SECONDS} s to answer."
_CACHED_RECORDS = 4096
_CACHED_SETTINGS = 256
_STORE_THREADS = 16
_TASK_FIELDS = tuple(field.name for field in fields(TaskInfo))
# All of a record that comes from the model's bytes.
_DERIVED = ("id", "described_by", "size_bytes", *(field.name for field in fields(Description)), *_TASK_FIELDS)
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
    """Damaged ones are an error, since predictions without them would be wrong with nothing to show it."""
    try:
        return Settings() if stored is None else Settings(**json.loads(stored))
    except (ValueError, TypeError, MalformedRequest) as error:
        raise DamagedModel(
            f"The saved settings of model {model_id} cannot be read ({str(error)[:160].rstrip('.')}): save them again."
        ) from error


@dataclass(slots=True)
class _CacheEntry:
    record: Record
    fresh_until: float
    generation: int
    refreshing: "asyncio.Task[Record] | None" = None


class _CachedSettings(NamedTuple):
    settings: Settings
    fresh_until: float
    generation: int


class Catalog:
    def __init__(self, config: Config, pool: Pool, counters: Counters) -> None:
        self.config = config
        self.pool = pool
        self._counters = counters
        self.store = ModelStore(config.store)
        # Entries do not expire, since a stale one serves while the store is down.
        self._cache: LRUCache[str, _CacheEntry] = LRUCache(_CACHED_RECORDS)
        self._settings: LRUCache[str, _CachedSettings] = LRUCache(_CACHED_SETTINGS)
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
        cached = self._cache.get(reference)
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
        self.pool.note_store_failure(_SLOW_STORE)
        return cached.record

    async def _refresh(self, reference: str, cached: _CacheEntry | None = None) -> Record:
        generation = self._counters.generation
        try:
            record = await self.record(reference)
        except BaseException as error:
            if not (cached and isinstance(error, StoreUnavailable)):
                self._cache.pop(reference, None)
                raise
            record = cached.record
        else:
            if cached and reference != record["id"]:
                self.on_name_read(reference, cached.record["id"], record["id"])
        self._cache[reference] = _CacheEntry(record, time.monotonic() + FRESH_SECONDS, generation)
        return record

    async def _resolve(self, reference: str) -> Record:
        record = await self._call_store(self.store.resolve, reference)
        if record is None:
            raise unknown_model(reference)
        return record

    async def record(self, reference: str) -> Record:
        """A model's record, read from the store now."""
        return await self._up_to_date(await self._resolve(reference))

    async def _up_to_date(self, record: Record) -> Record:
        """The record, derived again from the bytes if it is damaged, or another litesplit or LiteRT wrote it."""
        record, model_id = _with_quarantine_as_text(record), record["id"]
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
                await self._call_store(self.store.update, model_id, derived)
            except (StoreUnavailable, DiskFull) as error:
                log.warning("The renewed record of model %s is kept in this process alone: %s", model_id, error)
                self._unstored[model_id] = derived
            return derived
        finally:
            del self._renewing[model_id]

    async def _describe(self, model_id: str, file: int | None = None) -> Record:
        described = await self.pool.inspect(Describe(model_id), time.monotonic() + self.config.timeout, file)
        record = {"id": model_id, "described_by": DESCRIBED_BY, **described}
        return record | {"checksum": _checksum(record)}

    async def check_blob(self, record: Record) -> None:
        """Raise `DamagedModel` if the model's bytes are missing, cut short or unreadable, or have failed their hash."""
        version = await self._call_store(self.store.check_blob, record["id"], record["size_bytes"])
        damaged_version, problem = self._damaged.get(record["id"], (None, ""))
        if version == damaged_version:
            raise DamagedModel(problem)

    async def check_runs(self, record: Record) -> None:
        """Raise one of `MODEL_FAULTS` if the model is known not to run."""
        await self.check_blob(require_runnable(record))

    async def check_ready(self, record: Record) -> None:
        """`check_blob`, unless the store is slow or down, since the workers that have the model then serve it."""
        try:
            await asyncio.wait_for(self.check_blob(record), _STORE_WAIT_SECONDS)
        except (StoreUnavailable, TimeoutError) as error:
            self.pool.note_store_failure(str(error) or _SLOW_STORE)

    async def _note_damage(self, model_id: str, problem: str) -> None:
        """Remember what a worker found, until the bytes change. What `check_blob` sees by itself needs no note."""
        with suppress(LitesplitError):
            version = await self._call_store(self.store.check_blob, model_id)
            self._damaged[model_id] = version, problem

    async def _with_damage(self, record: Record) -> Record:
        """The record, which says so if the model cannot be loaded from the store."""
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
        names = await asyncio.gather(*(self._call_store(self.store.names, record["id"]) for record in records))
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
            }
            for record, own_names in zip(checked, names, strict=True)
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
        except (DamagedModel, InvalidModel, TooLarge, UnknownModel, WorkerLost) as error:
            size = record.get("size_bytes")
            known = {"size_bytes": size if isinstance(size, int) else 0, "signatures": []}
            known |= dict.fromkeys(_TASK_FIELDS) | {"tasks": []}
            return _with_quarantine_as_text(record) | known | {"runnable": False, "problem": str(error)}

    async def list_all(self) -> list[Record]:
        return (await self.list_page(2**31, ""))[0]

    async def ids(self) -> list[str]:
        return await self._call_store(self.store.ids)

    async def has(self, model_id: str) -> bool:
        return await self._call_store(self.store.record, model_id) is not None

    async def add(self, record: Record, file: IO[bytes]) -> bool:
        """Store the model, lift any quarantine, and return whether it is new."""
        is_new = await self._change_store(self.store.add, record, file)
        self.pool.reset_deaths(record["id"])
        self._damaged.pop(record["id"], None)
        return is_new

    async def content(self, reference: str) -> tuple[str, bytes]:
        """The model's id and bytes."""
        model_id = (await self._resolve(reference))["id"]
        return model_id, await self._call_store(self.store.content, model_id)

    async def settings(self, model_id: str) -> Settings:
        """The model's saved settings, read from the store now."""
        return await self._call_store(lambda: _saved_settings(model_id, self.store.settings(model_id)))

    async def cached_settings(self, model_id: str) -> Settings:
        """`settings`, from the cache if that is fresh or if the store is slow or down."""
        cached, generation = self._settings.get(model_id), self._counters.generation
        is_unchanged = cached is not None and cached.generation == generation
        if cached and is_unchanged and time.monotonic() < cached.fresh_until:
            return cached.settings
        try:
            settings = await asyncio.wait_for(self.settings(model_id), _STORE_WAIT_SECONDS if is_unchanged else None)
        except (StoreUnavailable, TimeoutError) as error:
            if not cached:
                raise
            self.pool.note_store_failure(str(error) or _SLOW_STORE)
            settings = cached.settings
        self._settings[model_id] = _CachedSettings(settings, time.monotonic() + FRESH_SECONDS, generation)
        return settings

    async def save_settings(self, model_id: str, settings: Settings) -> None:
        await self._change_store(self.store.save_settings, model_id, settings.given())

    async def inherit_settings(self, model_id: str, settings: Record) -> None:
        await self._change_store(self.store.inherit_settings, model_id, settings)

    async def delete(self, reference: str, force: bool = False) -> str:
        """Delete a model, and return its id. One with several names needs `force`."""
        model_id: str = (await self._resolve(reference))["id"]
        await self._change_store(self.store.delete, model_id, force)
        self.pool.forget(model_id)
        return model_id

    async def delete_if_unnamed(self, model_id: str) -> None:
        if not await self._call_store(self.store.names, model_id):
            await self.delete(model_id)

    async def names_page(self, limit: int, after: str) -> tuple[list[Record], str | None]:
        """Up to `limit` names that follow `after`, with their models, and the `after` of the next page if any."""
        names = await self._call_store(self.store.all_names, after, limit + 1)
        ids = await asyncio.gather(*(self._call_store(self.store.naming.holder, name) for name in names[:limit]))
        page = [{"name": name, "model_id": model_id} for name, model_id in zip(names, ids, strict=False) if model_id]
        return page, names[limit - 1] if len(names) > limit else None

    async def history(self, name: str) -> list[HistoryEntry]:
        return await self._call_store(self.store.naming.history, name)

    async def change_name(
        self, name: str, change: Callable[[list[HistoryEntry]], list[HistoryEntry]], inherited: Record | None = None
    ) -> list[HistoryEntry]:
        return await self._change_store(self.store.change_name, name, change, inherited)

    async def loads(self) -> dict[str, Load]:
        return await self._call_store(self.store.loads)

    async def note_load(self, name: str, change: Callable[[Load | None], Load]) -> None:
        await self._call_store(self.store.note_load, name, change)

    async def announce(self, name: str, model_id: str | None) -> None:
        """Tell other processes and servers which model the name is about to take, so that they warm it too."""
        await self._change_store(self.store.naming.set_upcoming, name, model_id)

    async def upcoming(self, name: str) -> str:
        return await self._call_store(self.store.naming.upcoming, name)

    def _begin_quarantine(self, model_id: str, reason: str) -> None:
        async def store_quarantine() -> None:
            try:
                await self._change_store(self.store.update, model_id, {"quarantine": reason})
                self.pool.reset_deaths(model_id)
            except LitesplitError as error:
                log.error("The quarantine of model %s holds in this process alone: %s", model_id, error)

        log.warning("Quarantining model %s", model_id)
        start_task(store_quarantine(), f"Recording the quarantine of model {model_id}")
