"""A model's analysis, with LiteRT's native code kept in a child process where a bad file can do no harm."""

from dataclasses import dataclass, replace
from functools import cached_property

from litesplit.engine.analysis.delegate_check import check_delegate, unprepared
from litesplit.engine.analysis.description import describe
from litesplit.engine.analysis.model_analysis import ModelAnalysis
from litesplit.engine.partition.delegate_check import DelegateCheck
from litesplit.engine.results import Description
from litesplit.workers.processes import Crashed, isolated


@dataclass(eq=False)
class IsolatedAnalysis(ModelAnalysis):
    # How long LiteRT may take over the model.
    seconds: float

    @cached_property
    def description(self) -> Description:
        try:
            return isolated(lambda: describe(self.model), self.seconds)
        except Crashed as crash:
            problem = f"LiteRT {crash} while preparing the model: export it again."
            return replace(describe(self.model, prepare=False), runnable=False, problem=problem)

    @cached_property
    def delegate_check(self) -> DelegateCheck:
        try:
            return isolated(lambda: check_delegate(self.model), self.seconds)
        except Crashed as crash:
            return unprepared(f"LiteRT {crash} while preparing the model.")
