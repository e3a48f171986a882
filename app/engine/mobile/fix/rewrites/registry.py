"""Which functions rewrite which operator. A new rewrite needs only its function, in a module beside this one."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path

from litesplit.engine.mobile.fix.editing.site import Site

# Gives the tensors that stand for the node's outputs, in any shape of the same size, or raises `Declined`.
Function = Callable[[Site], int | Sequence[int]]


class Cost(IntEnum):
    """What a rewrite adds to the model. The cheapest that matches is tried first."""

    # Such a rewrite must give its results in their true shapes, as it also runs where those are not known.
    NOTHING = 0
    RESHAPES = 1
    NODES = 2
    MANY_NODES = 3


@dataclass(frozen=True, slots=True)
class Rewrite:
    name: str
    why: str
    # Empty for a rewrite of any operator.
    ops: frozenset[str]
    cost: Cost
    function: Function
    # Whether it is only for a node that the target claims and gets wrong.
    only_if_wrong: bool
    # Whether it is for a model that is wrong in fp16. The search for a whole model tries it only if `only_if_wrong`.
    for_fp16: bool


_REWRITES: list[Rewrite] = []


def rewrites(
    *ops: str, cost: Cost = Cost.NODES, only_if_wrong: bool = False, for_fp16: bool = False
) -> Callable[[Function], Function]:
    """Register the decorated function. Reports quote its name, and the first paragraph of its docstring."""

    def register(function: Function) -> Function:
        why = " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())
        _REWRITES.append(
            Rewrite(
                name=function.__name__,
                why=why,
                ops=frozenset(ops),
                cost=cost,
                function=function,
                only_if_wrong=only_if_wrong,
                for_fp16=for_fp16,
            )
        )
        return function

    return register


@cache
def all_rewrites() -> Sequence[Rewrite]:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}."):
        importlib.import_module(module.name)
    # The module breaks ties, since the order of imports depends on the caller.
    return sorted(_REWRITES, key=lambda rewrite: (rewrite.cost, rewrite.function.__module__))


@cache
def rewrites_of(op: str) -> Sequence[Rewrite]:
    searched = (each for each in all_rewrites() if each.only_if_wrong or not each.for_fp16)
    return [each for each in searched if not each.ops or op in each.ops]


def rewrite_of(function: Function) -> Rewrite:
    return next(rewrite for rewrite in all_rewrites() if rewrite.function is function)
