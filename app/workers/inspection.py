"""The worker that reads models and explains them, apart from inference so that no file can stall that."""

import logging
import os
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import orjson

from app.config import Config
from app.engine.graph import Model
from app.engine.partition.report import report
from app.engine.partition.survey import Survey
from app.engine.requests import Choice
from app.engine.runtime.lru import Lru
from app.engine.runtime.probe import describe
from app.engine.runtime.surveyor import survey, unprepared
from app.engine.runtime.targets import plan_for
from app.engine.tflite.reader import read_model
from app.errors import LitesplitError
from app.store.models import ModelStore
from app.workers.jobs import Call, Describe, Reply, Report
from app.workers.processes import Crashed, isolated
from app.workers.pulse import Pulse
from app.workers.replies import bug

log = logging.getLogger(__name__)
_CACHED_MODELS = 2


@dataclass(eq=False)
class Inspected:
    """A model, and what LiteRT says of it from a safe distance."""

    model: Model
    # How long LiteRT may take over it.
    seconds: float

    def description(self) -> dict[str, Any]:
        try:
            return isolated(lambda: describe(self.model), self.seconds)
        except (Crashed, MemoryError) as crash:
            problem = f"LiteRT {crash or 'ran out of memory'} while preparing the model: export it again."
            return describe(self.model, prepare=False) | {"runnable": False, "problem": problem}

    @cached_property
    def survey(self) -> Survey:
        try:
            return isolated(lambda: survey(self.model), self.seconds)
        except (Crashed, MemoryError) as crash:
            return unprepared(f"LiteRT {crash or 'ran out of memory'} while preparing the model.")

    def report(self, choice: Choice) -> dict[str, Any]:
        return report(self.model, plan_for(self.model, choice), self.survey)


class Inspection:
    def __init__(self, config: Config, pulse: Pulse) -> None:
        self.config, self.pulse = config, pulse
        self.store = ModelStore(config.store)
        self.inspected: Lru[str, Inspected] = Lru(_CACHED_MODELS)
        self.waiting: OrderedDict[int, tuple[Call, int | None]] = OrderedDict()

    @property
    def models(self) -> Sequence[str]:
        return ()

    @property
    def has_work(self) -> bool:
        return bool(self.waiting)

    def accept(self, call: Call, file: int | None) -> None:
        self.waiting[call.ticket] = call, file

    def cancel(self, ticket: int) -> None:
        if (file := self.waiting.pop(ticket, (None, None))[1]) is not None:
            os.close(file)

    def forget(self, model_id: str) -> None:
        self.inspected.entries.pop(model_id, None)

    def advance(self) -> Iterator[Reply]:
        if not self.waiting:
            return
        call, file = self.waiting.popitem(last=False)[1]
        self.pulse.running([call.ticket])
        self.pulse.promise(max(call.deadline, time.monotonic() + self.config.timeout))
        try:
            yield Reply(call.ticket, self.answer(call, file))
        except LitesplitError as error:
            yield Reply(call.ticket, error=error)
        except Exception as error:
            yield Reply(call.ticket, error=bug(error))

    def answer(self, call: Call, file: int | None) -> Any:
        job = call.job

        def read() -> Inspected:
            content = self.store.content(job.model_id) if file is None else _read_all(file)
            return Inspected(read_model(content), self.config.timeout / 2)

        if isinstance(job, Describe):
            self.forget(job.model_id)
            inspected = self.inspected.get(job.model_id, read)
            return {"size_bytes": len(inspected.model.source or b""), **inspected.description()}
        assert isinstance(job, Report)
        return orjson.dumps({"model_id": job.model_id, **self.inspected.get(job.model_id, read).report(job.choice)})


def _read_all(descriptor: int) -> bytes:
    with os.fdopen(descriptor, "rb", buffering=0) as file:
        file.seek(0)
        return file.readall()
