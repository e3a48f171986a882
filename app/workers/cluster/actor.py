"""The actor: the same supervised worker process as on one machine, with a store of its own that servers fill."""

import asyncio
import io
import os
import pickle
import shutil
import time
from dataclasses import replace
from pathlib import Path

from app.config import Config
from app.errors import LitesplitError
from app.logs import configure_logging, request_id
from app.store.models import ModelStore
from app.workers.cluster.connection import ray
from app.workers.jobs import Status
from app.workers.link import LocalLink, Lost
from app.workers.supervisor import Supervisor

# An actor belongs to no one server, so it ends by itself once none has asked after it for this long.
LEASE_SECONDS = 30


class NeedsModel(Exception):
    """The actor does not have these bytes yet."""


class WorkerActor:
    def __init__(self, config: Config, device: str, cores: int) -> None:
        configure_logging()
        # Among Ray's own files for the session, which go with it.
        session = ray.get_runtime_context().worker.node.get_session_dir_path()
        self.folder = Path(session) / "litesplit" / ray.get_runtime_context().get_worker_id()
        compiled = self.folder.parent / "compiled" if config.compile_cache else None
        config = replace(config, store=str(self.folder), compile_cache=compiled)
        self.store = ModelStore(config.store)
        self.held: set[str] = set()
        self.supervisor = Supervisor(config, [device], inspects=False, cores=cores).__enter__()
        self.link: LocalLink | None = None
        self.suspects: list[str] = []
        self.asked_at = time.monotonic()

    def _linked(self) -> LocalLink:
        """Ray runs the constructor outside the event loop."""
        if self.link is None:
            self.link = LocalLink(self.supervisor.seats[0])
            self.link.on_death = self.suspects.append
            self._check_lease()
        return self.link

    def _check_lease(self) -> None:
        if time.monotonic() > self.asked_at + LEASE_SECONDS:
            shutil.rmtree(self.folder, ignore_errors=True)
            ray.kill(ray.get_runtime_context().current_actor)
            os._exit(0)
        asyncio.get_running_loop().call_later(1, self._check_lease)

    async def status(self) -> tuple[Status, list[str]]:
        """Also the models that were running when a worker ended, each told to one server."""
        self.asked_at = time.monotonic()
        suspects, self.suspects[:] = self.suspects.copy(), []
        return self._linked().status, suspects

    async def call(self, pickled: bytes) -> bytes:
        """Also gives the worker's pid. Plain pickles cost less than Ray's own way with arrays and errors."""
        job, seconds, caller = pickle.loads(pickled)
        request_id.set(caller)
        try:
            if job.model_id not in self.held:
                raise NeedsModel
            outcome = await self._linked().call(job, time.monotonic() + seconds)
        except (LitesplitError, Lost, NeedsModel) as error:
            outcome = error
        return pickle.dumps((outcome, self._linked().status.pid), 5)

    async def hold(self, model_id: str, content: bytes) -> None:
        await asyncio.to_thread(self.store.add, {"id": model_id}, io.BytesIO(content))
        self.held.add(model_id)

    async def forget(self, model_id: str) -> None:
        self.held.discard(model_id)
        self._linked().forget(model_id)
        await asyncio.to_thread(self.store.delete, model_id)
