"""The targets by name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from litesplit.engine.options import PartitionSettings, TargetName, TargetOptions
from litesplit.engine.partition.picking import Candidates, pick_server
from litesplit.engine.partition.plan import CPU, MOBILE_TARGETS, Plan, Target, Verdicts, make_plan
from litesplit.engine.tflite.graph import Graph, TfliteModel
from litesplit.engine.tflite.origins import numbered


def _judge_for_torch(model: TfliteModel, settings: PartitionSettings) -> Verdicts:
    # The other targets must not wait for torch to load.
    from litesplit.engine.runtime.backends.torch.support import judge_for_torch

    return judge_for_torch(model, settings)


TORCH = Target(
    name="torch", judge=_judge_for_torch, pick=pick_server, defaults=PartitionSettings(0, allow_quant_ops=True)
)
TARGETS = {TORCH.name: TORCH, **MOBILE_TARGETS, CPU.name: CPU}


def _auto(model: TfliteModel, fastest: Mapping[int, Sequence[int]]) -> Target:
    claimed = {model.graphs[index]: list(nodes) for index, nodes in fastest.items()}
    entries = {model.graphs[signature.subgraph] for signature in model.entry_points}

    def pick(graph: Graph, candidates: Candidates, limit: int) -> list[int]:
        return claimed.get(graph, []) if graph in entries else pick_server(graph, candidates, limit)

    return replace(
        TORCH, name=TargetName.AUTO, pick=pick, unpicked_reason="no plan with it on torch was measured to be faster"
    )


def plan_for(model: TfliteModel, target_options: TargetOptions, fastest: Mapping[int, Sequence[int]] = {}) -> Plan:
    """The model's plan under the chosen target, with nodes numbered by their positions in `model`.

    For the target `auto`, `fastest` holds the nodes to delegate in each subgraph that was measured.
    """
    model = numbered(model)
    target = _auto(model, fastest) if target_options.target == TargetName.AUTO else TARGETS[target_options.target]
    limit, quant = target_options.max_delegated_partitions, target_options.allow_quant_ops
    settings = PartitionSettings(
        target.defaults.max_delegated_partitions if limit is None else limit,
        target.defaults.allow_quant_ops if quant is None else quant,
        target_options.opencl,
    )
    return make_plan(model, target, settings)
