"""What keeps a model from being whole and right on a target, node by node."""

from collections.abc import Sequence, Set
from dataclasses import replace

from litesplit.engine.partition.causes import model_refusals
from litesplit.engine.partition.cost import model_cost
from litesplit.engine.partition.plan import Split, Target, make_plan
from litesplit.engine.partition.report import warnings
from litesplit.engine.partition.verdicts import DelegateCheck, Verdict
from litesplit.engine.tflite.graph import Graph, NodeIndex, TfliteModel

# The codes of the warnings about a node that the target claims, and then gets wrong or cannot build.
FAULTS = ("wrong_on_accelerator", "fails_to_build")
# The nodes in a target's way, each with its refusal, or with None if the target claims it and has such a fault.
Obstacles = dict[NodeIndex, Verdict]


def find_obstacles(model: TfliteModel, target: Target, unsettled: Sequence[Set[int]]) -> Obstacles:
    """The obstacles by position. Every supported node counts as claimed, since it will be once the others are gone.

    `unsettled` are each subgraph's tensors of unknown shape.
    """
    plan = make_plan(model, target, replace(target.defaults, max_delegated_partitions=0))
    splits = zip(plan.splits, model.graphs, unsettled, strict=True)
    judged = replace(plan, splits=[_of_known_ranks(*each) for each in splits])
    check = target.adapt_check(model, DelegateCheck())
    codes = {*FAULTS, *(blocker.code for blocker in check.blockers)}
    faults: Obstacles = {
        (warning.subgraph, warning.node): None
        for warning in warnings(model, judged, model_cost(model, check), check)
        if warning.code in codes and warning.node is not None
    }
    return faults | model_refusals(plan.verdicts)


def _of_known_ranks(split: Split, graph: Graph, unsettled: Set[int]) -> Split:
    """The split without the nodes that have a tensor with no shape at all, since no fault can be told of those."""
    unknown = {index for index in unsettled if index < len(graph.tensors) and not graph.tensors[index].shape}
    known = (i for i in split.claimed if unknown.isdisjoint((*graph.nodes[i].inputs, *graph.nodes[i].outputs)))
    return replace(split, claimed=list(known)) if unknown else split
