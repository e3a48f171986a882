"""Keeping a pool's links in step with the cluster, as nodes join and leave."""

import asyncio
import logging
from dataclasses import replace
from typing import Any

from litesplit.config import Config
from litesplit.store.models import ModelStore
from litesplit.system.asyncio_tasks import start_task
from litesplit.workers.cluster.actor import WorkerActor
from litesplit.workers.cluster.connection import ActorSpec, actor_specs, ray, why_pending
from litesplit.workers.cluster.link import RayLink
from litesplit.workers.cluster.tcp_channel import open_channel
from litesplit.workers.ipc.messages import INFERENCE, Status
from litesplit.workers.pool.routing import Pool

log = logging.getLogger(__name__)
_PERIOD_SECONDS = 0.5
# An actor that is silent for this long gets no more work, though Ray may take longer to call its node dead.
_STATUS_TIMEOUT_SECONDS = 5.0


class Membership:
    def __init__(self, config: Config, pool: Pool) -> None:
        self.config = config
        self.pool = pool
        self.store = ModelStore(config.store)
        self._monitors: dict[str, asyncio.Task[None]] = {}

    async def follow(self) -> None:
        try:
            while True:
                try:
                    await self._discover_actors()
                except (ray.exceptions.RayError, OSError) as error:
                    log.warning("Cannot reach the Ray cluster: %s", error)
                except Exception:
                    # Giving up would leave the pool without the workers of every node that joins later.
                    log.exception("Cannot start the Ray cluster's workers")
                await asyncio.sleep(2 * _PERIOD_SECONDS)
        finally:
            for monitor in self._monitors.values():
                monitor.cancel()

    async def _discover_actors(self) -> None:
        self._monitors = {name: task for name, task in self._monitors.items() if not task.done()}
        for spec in await asyncio.to_thread(lambda: list(actor_specs(self.config.device, self.config.workers))):
            if spec.name not in self._monitors:
                actor = await asyncio.to_thread(self._get_or_start_actor, spec)
                self._monitors[spec.name] = start_task(
                    self._monitor_actor(spec, actor), f"Following the Ray worker {spec.name}"
                )

    def _get_or_start_actor(self, spec: ActorSpec) -> Any:
        """The actor of that name, started now unless another server has done so. A dead actor's name is free again."""
        options = {"name": spec.name, "get_if_exists": True, "lifetime": "detached"}
        actors: Any = ray.remote(WorkerActor)
        return actors.options(**options, **spec.options).remote(
            replace(self.config, api_keys={}), spec.device, spec.cores
        )

    async def _wait_for_start(self, spec: ActorSpec, actor: Any) -> None:
        """Wait for the actor's first answer. While Ray has no room for it, the log and /workers say so."""
        started = asyncio.wrap_future(actor.__ray_ready__.remote().future())
        try:
            while not (await asyncio.wait([started], timeout=_STATUS_TIMEOUT_SECONDS))[0]:
                problem = await asyncio.to_thread(why_pending, spec)
                if spec.name not in self.pool.pending:
                    log.warning("%s", problem)
                self.pool.pending[spec.name] = Status(
                    pid=None,
                    host="",
                    device=spec.device,
                    role=INFERENCE,
                    state="pending",
                    name=spec.name,
                    problem=problem,
                )
            await started
        finally:
            self.pool.pending.pop(spec.name, None)

    async def _monitor_actor(self, spec: ActorSpec, actor: Any) -> None:
        name = spec.name
        link: RayLink | None = None
        try:
            await self._wait_for_start(spec, actor)
            while True:
                polling = asyncio.wrap_future(actor.status.remote().future())
                if not (await asyncio.wait([polling], timeout=_STATUS_TIMEOUT_SECONDS))[0] and link:
                    log.warning("The Ray worker %s is silent", name)
                    self.pool.detach(link)
                    link = None
                status, is_stalled, crashed_models = await polling
                if link and not link.is_open:
                    self.pool.detach(link)
                    link = None
                if link is None:
                    channel = await open_channel(await actor.endpoint.remote())
                    link = RayLink(name=name, actor=actor, channel=channel, status=status, store=self.store)
                    self.pool.attach(link)
                link.status = status._replace(name=name)
                link.is_stalled = is_stalled
                link.on_status()
                for model_id in crashed_models:
                    link.on_death(model_id)
                await asyncio.sleep(_PERIOD_SECONDS)
        except ray.exceptions.RayError as error:
            log.warning("The Ray worker %s has ended: %s", name, str(error).strip().splitlines()[-1][:300])
        except OSError as error:
            log.warning("Cannot connect to the Ray worker %s: %r", name, error)
        finally:
            if link:
                self.pool.detach(link)
