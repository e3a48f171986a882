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

__all__ = ["ActorSpec", "actor_specs", "connect", "ray", "why_pending"]
# What an actor reserves of the cores or the GPU that it uses. A server's leaves room for a bulk run's.
_SERVER_CPU_SHARE, _BULK_CPU_SHARE = 0.5, 0.25
# Over a half, so that no two share a GPU.
_SERVER_GPU_SHARE = 0.75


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
    if (token := os.environ.get("RAY_AUTH_TOKEN")) is not None and not token.strip():
        raise BadConfiguration("RAY_AUTH_TOKEN is empty: set it to the cluster's secret, or unset it.")
    try:
        ray.init(address, namespace=f"litesplit-{__version__}", logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise BadConfiguration(
            f"Cannot join the Ray cluster at {address} ({str(error).splitlines()[0]}): "
            "run this on one of its nodes, after `ray start`."
        ) from error


def actor_specs(device: str, workers: int | None, is_bulk: bool = False) -> Iterator[ActorSpec]:
    """The actors to run: one for each GPU. Without GPUs, `workers` of them on any nodes, or else one on each node."""
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    gpus = [(node, gpu) for node, has in sorted(nodes.items()) for gpu in range(int(has.get("GPU", 0)))]
    cores = {node: int(has["CPU"]) for node, has in nodes.items() if has.get("CPU", 0) >= 1}
    cpu_share = _BULK_CPU_SHARE if is_bulk else _SERVER_CPU_SHARE

    def on(node: str) -> dict[str, Any]:
        return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}

    if device.startswith("cuda") or (device == "auto" and gpus):
        serving = ray.util.list_named_actors() if is_bulk else ()
        for node, gpu in gpus[:workers]:
            name = f"{node[:12]}-gpu-{gpu}"
            threads = max(cores.get(node, 1) // int(nodes[node]["GPU"]), 1)
            # Ray packs fractions onto one GPU, so a bulk actor asks for no less than all that is left of one.
            share = 1 - _SERVER_GPU_SHARE * (name in serving) if is_bulk else _SERVER_GPU_SHARE
            yield ActorSpec(
                name=name, device="cuda:0", cores=threads, options={"num_cpus": 0, "num_gpus": share, **on(node)}
            )
    elif workers:
        for index in range(workers):
            anywhere = {"num_cpus": cpu_share, "scheduling_strategy": "SPREAD"}
            yield ActorSpec(name=f"cpu-{index}", device="cpu", cores=1, options=anywhere)
    else:
        for node, count in cores.items():
            # Ray takes a fraction of a core only below one.
            share = int(cpu_share * count) or cpu_share * count
            yield ActorSpec(name=f"{node[:12]}-cpu", device="cpu", cores=count, options={"num_cpus": share, **on(node)})


def why_pending(spec: ActorSpec) -> str:
    """What an actor that has not started asks for, beside what is free."""
    resource = "GPU" if "num_gpus" in spec.options else "CPU"
    return (
        f"Ray has not started the worker {spec.name}, which needs {spec.options[f'num_{resource.lower()}s']:g} "
        f"{resource} on one node, while the whole cluster has {ray.available_resources().get(resource, 0):g} free: "
        "see `ray status`."
    )
