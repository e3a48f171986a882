"""Asks a full cluster for a worker, leaves, and then makes room. A script, as Ray reads its settings on import."""

import asyncio
import sys

import pytest

from litesplit.config import Config, Limits
from litesplit.errors import NoWorker
from litesplit.workers.cluster import membership
from litesplit.workers.cluster.connection import connect, ray
from litesplit.workers.pool.routing import Pool
from tools.local_server import wait_for


async def pending_worker(store):
    config = Config(store, device="cpu", workers=1, limits=Limits(ray_lease_seconds=1))
    pool = Pool([], config.limits)
    following = asyncio.create_task(membership.Membership(config, pool).follow())
    (status,) = await asyncio.to_thread(wait_for, lambda: pool.workers)
    with pytest.raises(NoWorker, match="Ray has not started the worker cpu-0"):
        pool.with_role("inference")
    following.cancel()
    return status


def main(address, store):
    connect(address)
    wait_for(lambda: ray.available_resources().get("CPU") == 2)
    crowd = ray.util.placement_group([{"CPU": 1}] * 2)
    wait_for(lambda: "CPU" not in ray.available_resources())
    membership._STATUS_TIMEOUT_SECONDS = 0.1
    status = asyncio.run(pending_worker(store))
    assert (status.name, status.state, ray.util.list_named_actors()) == ("cpu-0", "pending", ["cpu-0"])
    ray.util.remove_placement_group(crowd)
    wait_for(lambda: not ray.util.list_named_actors() and ray.available_resources().get("CPU") == 2)


if __name__ == "__main__":
    main(*sys.argv[1:])
