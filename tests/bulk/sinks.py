"""Sinks behind the real loop, with a runner that needs no model: an input's result is the number that it holds."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np

from litesplit.bulk.inputs import BulkInputs
from litesplit.bulk.job import BulkJob
from litesplit.bulk.loop import BulkLoop
from litesplit.bulk.pipelines import RawOutputs, ResultPart
from litesplit.config import Limits
from litesplit.engine.options import Precision, RunOptions
from litesplit.engine.tasks.predictions import Prediction
from litesplit.engine.tasks.settings import Settings

JOB = BulkJob(
    model=b"m", options=RunOptions("default", precision=Precision.EXACT), settings=Settings(), limits=Limits()
)


class Statuses(list):
    """A reporter that lists each input's problem, or else its status."""

    def running(self, total):
        return nullcontext()

    def note(self, name, note):
        pass

    def count(self, name, status, problem=None, notes=()):
        self.append(problem or status)


def holding(path, number):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(str(number))
    return Path(path)


def numbers(inputs):
    for each in inputs:
        value = [float(each.content)]
        outputs = [RawOutputs({"y": np.float32(value)}, {"y": []})]
        yield ResultPart(each, outputs=outputs, predictions=[Prediction(each.name, embedding=value)])


def fill(sink, *paths, runner=numbers):
    BulkLoop([sink], statuses := Statuses()).run(JOB, BulkInputs(paths, None), runner, total=0, whole=True)
    return statuses
