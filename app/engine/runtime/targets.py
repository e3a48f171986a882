"""The targets by name."""

from app.engine.graph import Model
from app.engine.partition.picking import pick_server
from app.engine.partition.plan import CPU, GPU_CLASSIC, LITERT_GPU, Plan, Target, Verdicts, make_plan
from app.engine.partition.verdicts import Settings
from app.engine.requests import Choice


def _judge_for_torch(model: Model, settings: Settings) -> Verdicts:
    # The other targets must not wait for torch to load.
    from app.engine.runtime.support import judge_for_torch

    return judge_for_torch(model, settings)


TORCH = Target("torch", _judge_for_torch, pick_server, Settings(0, allow_quant_ops=True))
TARGETS = {target.name: target for target in (TORCH, LITERT_GPU, GPU_CLASSIC, CPU)}


def plan_for(model: Model, choice: Choice) -> Plan:
    target = TARGETS[choice.target]
    limit, quant = choice.max_delegated_partitions, choice.allow_quant_ops
    settings = Settings(
        target.defaults.max_delegated_partitions if limit is None else limit,
        target.defaults.allow_quant_ops if quant is None else quant,
        choice.opencl,
    )
    return make_plan(model, target, settings)
