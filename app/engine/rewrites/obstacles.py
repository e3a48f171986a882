"""What keeps a model from being whole and right on a target, node by node."""

from dataclasses import dataclass, replace

from litesplit.engine.graph import Model, NodeIndex
from litesplit.engine.partition.cost import model_cost
from litesplit.engine.partition.delegate_check import DelegateCheck
from litesplit.engine.partition.plan import Target, make_plan
from litesplit.engine.partition.report import warnings
from litesplit.engine.partition.verdicts import Cause, Refusal

# The codes of the warnings about a node that the target claims, and then gets wrong or cannot build.
FAULTS = ("wrong_on_accelerator", "fails_to_build")


@dataclass(frozen=True, slots=True)
class Obstacle:
    reason: str
    # None for a node that the target claims, and then gets wrong or cannot build.
    refusal: Refusal | None = None


def find_obstacles(model: Model, target: Target) -> dict[NodeIndex, Obstacle]:
    """The obstacles by position. Every supported node counts as claimed, since it will be once the others are gone."""
    plan = make_plan(model, target, replace(target.defaults, max_delegated_partitions=0))
    check = target.adapt_check(model, DelegateCheck())
    codes = {*FAULTS, *(blocker.code for blocker in check.blockers)}
    found = {
        (warning.subgraph, warning.node): Obstacle(warning.message)
        for warning in warnings(model, plan, model_cost(model, check), check)
        if warning.code in codes and warning.node is not None
    }
    for subgraph, verdicts in enumerate(plan.verdicts):
        for position, refusal in enumerate(verdicts):
            if refusal and refusal.cause not in (Cause.FP16_WEIGHT, Cause.TARGET):
                found[subgraph, position] = Obstacle(refusal.reason, refusal)
    return found
