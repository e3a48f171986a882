"""Keeping a pool's links in step with the cluster, as nodes join and leave."""

import asyncio
import logging
from dataclasses import replace
from typing import Any

from litesplit.config import Config
from litesplit.store.models import ModelStore
from litesplit.workers.background_tasks import start_task
from litesplit.workers.cluster.actor import WorkerActor
from litesplit.workers.cluster.connection import Place, places, ray
from litesplit.workers.cluster.link import RayLink
from litesplit.workers.cluster.wire import dial
from litesplit.workers.pool.routing import Pool

log = logging.getLogger(__name__)
_PERIOD_SECONDS = 0.5
# An actor that is silent for this long gets no more work, though Ray may take longer to call its node dead.
_SILENCE_SECONDS = 5.0


class Membership:
    def __init__(self, config: Config, pool: Pool) -> None:
        self.config, self.pool, self.store = config, pool, ModelStore(config.store)
        self._followers: dict[str, asyncio.Task[None]] = {}

    async def follow(self) -> None:
        try:
            while True:
                try:
                    await self._look()
                except (ray.exceptions.RayError, OSError) as error:
                    log.warning("Cannot reach the Ray cluster: %s", error)
                except Exception:
                    # Giving up would leave the pool without the workers of every node that joins later.
                    log.exception("Cannot start the Ray cluster's workers")
                await asyncio.sleep(2 * _PERIOD_SECONDS)
        finally:
            for follower in self._followers.values():
                follower.cancel()

    async def _look(self) -> None:
        self._followers = {name: task for name, task in self._followers.items() if not task.done()}
        for place in await asyncio.to_thread(lambda: list(places(self.config.device, self.config.workers))):
            if place.name not in self._followers:
                actor = await asyncio.to_thread(self._actor_at, place)
                self._followers[place.name] = start_task(
                    self._follow_actor(place.name, actor), f"Following the Ray worker {place.name}"
                )

    def _actor_at(self, place: Place) -> Any:
        """The one that another server has started, if any has. A dead one's name is free again."""
        options = {"name": place.name, "get_if_exists": True, "lifetime": "detached"}
        actors: Any = ray.remote(WorkerActor)
        return actors.options(**options, **place.options).remote(
            replace(self.config, api_keys={}), place.device, place.cores
        )

    async def _follow_actor(self, name: str, actor: Any) -> None:
        link: RayLink | None = None
        try:
            while True:
                asking = asyncio.wrap_future(actor.status.remote().future())
                if not (await asyncio.wait([asking], timeout=_SILENCE_SECONDS))[0] and link:
                    log.warning("The Ray worker %s is silent", name)
                    self.pool.detach(link)
                    link = None
                status, suspects = await asking
                if link and not link.is_open:
                    self.pool.detach(link)
                    link = None
                if link is None:
                    link = RayLink(name, actor, await dial(await actor.entrance.remote()), status, self.store)
                    self.pool.attach(link)
                link.status = status._replace(name=name)
                for model_id in suspects:
                    link.on_death(model_id)
                await asyncio.sleep(_PERIOD_SECONDS)
        except ray.exceptions.RayError as error:
            log.warning("The Ray worker %s has ended: %s", name, str(error).strip().splitlines()[-1][:300])
        except OSError as error:
            log.warning("Cannot connect to the Ray worker %s: %r", name, error)
        finally:
            if link:
                self.pool.detach(link)
