"""A model's analysis, with LiteRT's native code kept in a child process where a bad file can do no harm."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

from litesplit.config import Limits
from litesplit.engine.analysis.delegate_check import check_delegate, unprepared
from litesplit.engine.analysis.description import describe
from litesplit.engine.analysis.fixability import unmended_nodes
from litesplit.engine.analysis.model_analysis import ModelAnalysis
from litesplit.engine.backends.targets import TARGETS
from litesplit.engine.graph import Model, NodeIndex
from litesplit.engine.partition.delegate_check import DelegateCheck
from litesplit.engine.partition.plan import Target
from litesplit.engine.results import Description
from litesplit.engine.tflite.reader import read_model
from litesplit.processes import CAN_FORK, Crashed, isolated

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(eq=False)
class IsolatedAnalysis(ModelAnalysis):
    # How long LiteRT may take over the model.
    seconds: float

    @cached_property
    def description(self) -> Description:
        try:
            return self._isolated(describe)
        except Crashed as crash:
            problem = f"LiteRT {crash} while preparing the model: export it again."
            return replace(describe(self.model, prepare=False), runnable=False, problem=problem)

    @cached_property
    def delegate_check(self) -> DelegateCheck:
        try:
            return self._isolated(check_delegate)
        except Crashed as crash:
            return unprepared(f"LiteRT {crash} while preparing the model.")

    def unmended(self, target: Target) -> set[NodeIndex] | None:
        try:
            return self._isolated(partial(_unmended_on, target.name))
        except Crashed as crash:
            log.warning("The advice does not say what fix can mend, because LiteRT %s", crash)
            return None

    def _isolated(self, function: Callable[[Model], T]) -> T:
        if CAN_FORK:
            return isolated(partial(function, self.model), self.seconds)
        # A model is made of views of its file, which cannot be pickled.
        assert self.model.source
        return isolated(partial(_on_file, function, self.model.source), self.seconds)


def _on_file(function: Callable[[Model], T], content: bytes) -> T:
    return function(read_model(content, Limits.from_environment()))


def _unmended_on(target: str, model: Model) -> set[NodeIndex] | None:
    return unmended_nodes(model, TARGETS[target])
