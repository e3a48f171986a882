"""All that can be said of a model without running it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from app.engine.graph import Model
from app.engine.partition.advice import advise
from app.engine.partition.plan import Plan
from app.engine.partition.report import Json, report
from app.engine.partition.survey import Survey
from app.engine.requests import Choice, TargetName
from app.engine.runtime.probe import describe
from app.engine.runtime.surveyor import survey, unprepared
from app.engine.runtime.targets import plan_for
from app.workers.processes import Crashed, isolated


@dataclass(eq=False)
class Inspected:
    """A model, and what LiteRT says of it from a safe distance."""

    model: Model
    # How long LiteRT may take over it.
    seconds: float

    def description(self) -> Json:
        try:
            return isolated(lambda: describe(self.model), self.seconds)
        except Crashed as crash:
            problem = f"LiteRT {crash} while preparing the model: export it again."
            return describe(self.model, prepare=False) | {"runnable": False, "problem": problem}

    @cached_property
    def survey(self) -> Survey:
        try:
            return isolated(lambda: survey(self.model), self.seconds)
        except Crashed as crash:
            return unprepared(f"LiteRT {crash} while preparing the model.")

    def report(self, choice: Choice, timings: Sequence[Json] = ()) -> Json:
        return self._explained(report, choice, timings)

    def advice(self, choice: Choice, timings: Sequence[Json] = ()) -> Json:
        return self._explained(advise, choice, timings)

    def _explained(
        self, explain: Callable[[Model, Plan, Survey], Json], choice: Choice, timings: Sequence[Json]
    ) -> Json:
        plan = plan_for(self.model, choice, {timed["subgraph"]: timed["ops_to_replace"] for timed in timings})
        return explain(self.model, plan, self.survey) | (
            {"timings": timings} if choice.target == TargetName.AUTO else {}
        )
