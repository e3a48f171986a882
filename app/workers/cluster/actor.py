"""The actor: the same supervised worker process as on one machine, with a store of its own that servers fill."""

import asyncio
import io
import logging
import os
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from litesplit.config import Config
from litesplit.errors import LitesplitError
from litesplit.logs import configure_logging, log_internal_error, request_id
from litesplit.store.models import ModelStore
from litesplit.system.asyncio_tasks import start_task
from litesplit.system.heap import keep_freed_memory
from litesplit.workers.cluster.connection import ray
from litesplit.workers.cluster.tcp_channel import Endpoint, TcpChannel, listen
from litesplit.workers.ipc.messages import (
    Call,
    Cancel,
    Forget,
    NeedsModel,
    Reply,
    Settle,
    Status,
    StepOutcome,
    WorkerEnded,
    ticket_of,
)
from litesplit.workers.pool.link import LocalLink
from litesplit.workers.pool.supervisor import Supervisor

log = logging.getLogger(__name__)


class WorkerActor:
    def __init__(self, config: Config, device: str, cores: int) -> None:
        configure_logging()
        keep_freed_memory()
        # Among Ray's own files for the session, which go with it.
        session = ray.get_runtime_context().worker.node.get_session_dir_path()
        self.folder = Path(session) / "litesplit" / ray.get_runtime_context().get_worker_id()
        compiled = self.folder.parent / "compiled" if config.compile_cache else None
        config = replace(
            config, store=str(self.folder), compile_cache=compiled, tile_cache=self.folder.parent / "tiles"
        )
        self.store = ModelStore(config.store)
        self.stored_models: set[str] = set()
        self.supervisor = Supervisor(config, [device], serves_http=False, cores=cores).__enter__()
        self.link: LocalLink | None = None
        self.listening: tuple[asyncio.Server, Endpoint] | None = None
        self.lock = asyncio.Lock()
        self.crashed_models: list[str] = []
        self.last_polled = time.monotonic()
        # From the start, since the server that asked for this actor may have gone before there was room for it.
        lease = config.limits.ray_lease_seconds, ray.get_runtime_context().current_actor
        threading.Thread(target=self._end_with_lease, args=lease, name="lease", daemon=True).start()

    def _local_link(self) -> LocalLink:
        """The link to the worker, made on first use because Ray runs the constructor outside the event loop."""
        if self.link is None:
            self.link = LocalLink(self.supervisor.specs[0])
            self.link.on_death = self.crashed_models.append
        return self.link

    def _end_with_lease(self, seconds: float, handle: Any) -> None:
        """An actor belongs to no one server, so it ends by itself once none has polled its status for that long."""
        while (left := self.last_polled + seconds - time.monotonic()) > 0:
            time.sleep(left)
        try:
            shutil.rmtree(self.folder, ignore_errors=True)
            ray.kill(handle)
        finally:
            os._exit(0)

    async def status(self) -> tuple[Status, bool, list[str]]:
        """The worker's status, whether it is stalled, and the models that ended a worker. One server gets each."""
        self.last_polled = time.monotonic()
        crashed_models, self.crashed_models[:] = self.crashed_models.copy(), []
        return self._local_link().status, self._local_link().is_stalled, crashed_models

    async def endpoint(self) -> Endpoint:
        async with self.lock:
            self.listening = self.listening or await listen(ray.util.get_node_ip_address(), self._serve)
        return self.listening[1]

    async def _serve(self, channel: TcpChannel) -> None:
        calls: dict[int, asyncio.Task[None]] = {}
        # By ticket, the calls of the steps that have been answered and that the server has yet to settle.
        unsettled: dict[int, int] = {}

        def settle(message: Settle) -> None:
            unsettled.pop(message.ticket, None)
            self._local_link().settle(message)

        def cancel(call_id: int) -> None:
            if running := calls.pop(call_id, None):
                running.cancel()
            for ticket in [ticket for ticket, answered in unsettled.items() if answered == call_id]:
                settle(Settle(ticket, StepOutcome.NOT_SENT))

        async def answer(call: Call) -> None:
            reply = await self._run(call)
            del calls[call.call_id]
            if (ticket := ticket_of(reply.result)) is not None:
                unsettled[ticket] = call.call_id
            reply.pid = self._local_link().status.pid
            channel.send(reply)

        try:
            async for message in channel:
                if isinstance(message, Call):
                    calls[message.call_id] = start_task(answer(message), "Answering a server's call")
                elif isinstance(message, Forget):
                    await self._forget(message.model_id)
                elif isinstance(message, Settle):
                    settle(message)
                elif isinstance(message, Cancel):
                    cancel(message.call_id)
        finally:
            for abandoned in calls.values():
                abandoned.cancel()
            for ticket in list(unsettled):
                settle(Settle(ticket, StepOutcome.IN_DOUBT))

    async def _run(self, call: Call) -> Reply:
        request_id.set(call.request_id)
        if call.job.model_id and call.job.model_id not in self.stored_models:
            return Reply(call.call_id, error=NeedsModel())
        # Machines share no clock, so only the time that the call has left means anything here.
        deadline = time.monotonic() + call.deadline - call.sent
        try:
            return Reply(call.call_id, await self._local_link().call(call.job, deadline))
        except (LitesplitError, WorkerEnded) as error:
            return Reply(call.call_id, error=error)
        except Exception as error:
            return Reply(call.call_id, error=log_internal_error(error))

    async def store_model(self, model_id: str, content: bytes) -> LitesplitError | None:
        """Store a model's bytes on this node. An error is returned, since Ray would wrap a raised one in its own."""
        async with self.lock:
            try:
                await asyncio.to_thread(self.store.add, {"id": model_id}, io.BytesIO(content))
            except LitesplitError as error:
                return error
            self.stored_models.add(model_id)
        return None

    async def _forget(self, model_id: str) -> None:
        async with self.lock:
            self.stored_models.discard(model_id)
            self._local_link().forget(model_id)
            try:
                await asyncio.to_thread(self.store.delete, model_id)
            except LitesplitError as error:
                log.warning("Cannot remove model %s from this node's disk: %s", model_id, error)
