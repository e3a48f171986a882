"""Joining a Ray cluster, and deciding which actors to run on it."""

import logging
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from litesplit import __version__
from litesplit.errors import BadConfiguration

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise BadConfiguration('--ray-address needs Ray: install litesplit with pip install ".[ray]".') from error

__all__ = ["ActorSpec", "actor_specs", "connect", "ray"]


class ActorSpec(NamedTuple):
    name: str
    device: str
    cores: int
    # What Ray's scheduler is told.
    options: dict[str, Any]


def connect(address: str) -> None:
    """Join the cluster, in a namespace where servers of one version find the same actors."""
    if ray.is_initialized():
        return
    try:
        ray.init(address, namespace=f"litesplit-{__version__}", logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise BadConfiguration(
            f"Cannot join the Ray cluster at {address} ({str(error).splitlines()[0]}): "
            "run this on one of its nodes, after `ray start`."
        ) from error


def actor_specs(device: str, workers: int | None) -> Iterator[ActorSpec]:
    """The actors to run: one for each GPU. Without GPUs, `workers` of them on any nodes, or else one on each node."""
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    gpus = [(node, gpu) for node, has in sorted(nodes.items()) for gpu in range(int(has.get("GPU", 0)))]
    cores = {node: int(has["CPU"]) for node, has in nodes.items() if has.get("CPU", 0) >= 1}

    def on(node: str) -> dict[str, Any]:
        return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}

    if device.startswith("cuda") or (device == "auto" and gpus):
        for node, gpu in gpus[:workers]:
            share = max(cores.get(node, 1) // int(nodes[node]["GPU"]), 1)
            yield ActorSpec(f"{node[:12]}-gpu-{gpu}", "cuda:0", share, {"num_cpus": 0, "num_gpus": 1, **on(node)})
    elif workers:
        for index in range(workers):
            yield ActorSpec(f"cpu-{index}", "cpu", 1, {"num_cpus": 1, "scheduling_strategy": "SPREAD"})
    else:
        for node, count in cores.items():
            yield ActorSpec(f"{node[:12]}-cpu", "cpu", count, {"num_cpus": count, **on(node)})
