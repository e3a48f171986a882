"""All that can be said of a model without running it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from app.engine.graph import Model
from app.engine.partition.advice import advise
from app.engine.partition.report import report
from app.engine.partition.survey import Survey
from app.engine.requests import Choice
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

    def description(self) -> dict[str, Any]:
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

    def report(self, choice: Choice) -> dict[str, Any]:
        return report(self.model, plan_for(self.model, choice), self.survey)

    def advice(self, choice: Choice) -> dict[str, Any]:
        return advise(self.model, plan_for(self.model, choice), self.survey)
