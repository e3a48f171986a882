"""The stored models, as the routes see them."""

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
# How long inference on a known model waits for a slow store.
_PATIENCE_SECONDS = 0.5
_CACHED_RECORDS = 4096
_STORE_THREADS = 16


@dataclass(slots=True)
class _Recent:
    record: Record
    fresh_until: float
    generation: int
    renewal: "asyncio.Task[Record] | None" = None


class Catalog:
    def __init__(self, config: Config, pool: Pool, counters: Counters) -> None:
        self.config, self.pool, self._counters = config, pool, counters
        self.store = ModelStore(config.store)
        self._recent: Lru[str, _Recent] = Lru(_CACHED_RECORDS)
        # Apart from the loop's own, which a store that hangs would use up.
        self._threads = ThreadPoolExecutor(_STORE_THREADS, "store")
        pool.on_quarantine = self._begin_quarantine

    async def _ask(self, action: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, action, *arguments)
        except StoreUnavailable as error:
            self.pool.doubt_store(str(error))
            raise

    async def _change(self, action: Callable[..., T], *arguments: Any) -> T:
        try:
            return await self._ask(action, *arguments)
        finally:
            self._counters.next_generation()

    async def recent(self, reference: str) -> Record:
        """For inference, which cannot wait for the store on every request, and goes on while the store is away."""
        known = self._recent.entries.get(reference)
        if known is None:
            return await self._refresh(reference)
        if known.generation != self._counters.generation:
            return await self._refresh(reference, known)
        if time.monotonic() < known.fresh_until or known.renewal:
            return known.record
        known.renewal = start_task(self._refresh(reference, known), f"Refreshing the record of model {reference}")
        is_done, _ = await asyncio.wait([known.renewal], timeout=_PATIENCE_SECONDS)
        if is_done:
            return known.renewal.result()
        self.pool.doubt_store(f"The store took over {_PATIENCE_SECONDS} s to answer.")
        return known.record

    async def _refresh(self, reference: str, known: _Recent | None = None) -> Record:
        generation = self._counters.generation
        try:
            record = await self.record(reference)
        except BaseException as error:
            if not (known and isinstance(error, StoreUnavailable)):
                self._recent.entries.pop(reference, None)
                raise
            record = known.record
        self._recent.entries.pop(reference, None)
        return self._recent.get(reference, lambda: _Recent(record, time.monotonic() + FRESH_SECONDS, generation)).record

    async def _stored(self, reference: str) -> Record:
        record = await self._ask(self.store.resolve, reference)
        if record is None:
            raise unknown_model(reference)
        return record

    async def record(self, reference: str) -> Record:
        return await self._renewed(await self._stored(reference))

    async def _renewed(self, record: Record) -> Record:
        if record.get("described_by") == DESCRIBED_BY:
            return record
        return await self._ask(self.store.update, record["id"], await self._described(record["id"]))

    async def _described(self, model_id: str, file: int | None = None) -> Record:
        described = await self.pool.inspect(Describe(model_id), time.monotonic() + self.config.timeout, file)
        return {"id": model_id, "described_by": DESCRIBED_BY, **described}

    async def describe(self, file: IO[bytes]) -> Record:
        file.seek(0)
        digest = await asyncio.to_thread(hashlib.file_digest, file, "sha256")  # type: ignore[arg-type]
        return await self._described(digest.hexdigest(), file.fileno())

    async def shown(self, *records: Record) -> list[Record]:
        names = await asyncio.gather(*(self._ask(self.store.names, record["id"]) for record in records))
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

    async def page(self, limit: int, after: str) -> tuple[list[Record], str | None]:
        ids = await self._ask(self.store.ids, after, limit + 1)
        stored = await asyncio.gather(*(self._ask(self.store.record, model_id) for model_id in ids[:limit]))
        records = [await self._listable(record) for record in stored if record]
        return await self.shown(*records), ids[limit - 1] if len(ids) > limit else None

    async def _listable(self, record: Record) -> Record:
        """One model that can no longer be read must not hide the others."""
        try:
            return await self._renewed(record)
        except (DamagedModel, InvalidModel, TooLarge, UnknownModel) as error:
            return {"size_bytes": 0, "signatures": [], **record, "runnable": False, "problem": str(error)}

    async def every(self) -> list[Record]:
        return (await self.page(2**31, ""))[0]

    async def add(self, record: Record, file: IO[bytes], name: str | None) -> bool:
        is_new = await self._change(self.store.add, record, file, name)
        self.pool.pardon(record["id"])
        return is_new

    async def delete(self, reference: str) -> None:
        model_id = (await self._stored(reference))["id"]
        await self._change(self.store.delete, model_id)
        self.pool.forget(model_id)

    def _begin_quarantine(self, model_id: str, reason: str) -> None:
        async def record_it() -> None:
            try:
                await self._change(self.store.update, model_id, {"quarantine": reason})
                self.pool.pardon(model_id)
            except LitesplitError as error:
                log.error("The quarantine of model %s holds in this process alone: %s", model_id, error)

        log.warning("Quarantining model %s", model_id)
        start_task(record_it(), f"Recording the quarantine of model {model_id}")
