"""A known way in which the accelerator is wrong."""

from collections.abc import Callable
from dataclasses import dataclass

from litesplit.engine.partition.delegates.drift.wrong_answers.delegated_graph import DelegatedGraph
from litesplit.engine.tflite.graph import Node

# Says in words how a claimed node meets the condition, or gives None.
Condition = Callable[[DelegatedGraph, Node], str | None]


@dataclass(frozen=True, slots=True)
class Fault:
    slug: str
    # Empty for every operator.
    ops: frozenset[str]
    condition: Condition
    remedy: str


def fault(ops: str, remedy: str) -> Callable[[Condition], Fault]:
    """Make a fault of a condition, whose name becomes the slug. Slugs are public, so the name must not change."""
    return lambda condition: Fault(condition.__name__, frozenset(ops.split()), condition, remedy)
