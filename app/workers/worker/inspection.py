"""The worker that reads models and explains them, apart from inference so that no file can stall that."""

import os
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from litesplit.config import Config
from litesplit.engine.lru import Lru
from litesplit.engine.results import Timing, json_fields, to_json, to_plain
from litesplit.engine.tflite.archives import bundled_models
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import LitesplitError
from litesplit.logs import request_id
from litesplit.store.models import ModelStore
from litesplit.workers.internal_error import log_internal_error
from litesplit.workers.ipc.heartbeat import Heartbeat
from litesplit.workers.ipc.messages import Call, Describe, Reply, Report, Unpack
from litesplit.workers.isolated_analysis import IsolatedAnalysis

_CACHED_MODELS = 2


class InspectionWorker:
    def __init__(self, config: Config, heartbeat: Heartbeat) -> None:
        self.config, self.heartbeat = config, heartbeat
        self.store = ModelStore(config.store)
        self.analyses: Lru[str, IsolatedAnalysis] = Lru(_CACHED_MODELS)
        self.waiting: OrderedDict[int, tuple[Call, int | None]] = OrderedDict()

    @property
    def models(self) -> Sequence[str]:
        return ()

    @property
    def dropped_kernels(self) -> int:
        return 0

    @property
    def gpu_memory_bytes(self) -> int:
        return 0

    @property
    def has_work(self) -> bool:
        return bool(self.waiting)

    def accept(self, call: Call, file: int | None) -> None:
        self.waiting[call.call_id] = call, file

    def cancel(self, call_id: int) -> None:
        if (file := self.waiting.pop(call_id, (None, None))[1]) is not None:
            os.close(file)

    def forget(self, model_id: str) -> None:
        self.analyses.entries.pop(model_id, None)

    def advance(self) -> Iterator[Reply]:
        if not self.waiting:
            return
        call, file = self.waiting.popitem(last=False)[1]
        request_id.set(call.request_id)
        self.heartbeat.set_running([call.call_id])
        self.heartbeat.set_deadline(max(call.deadline, time.monotonic() + self.config.timeout))
        try:
            yield Reply(call.call_id, self.answer(call, file))
        except LitesplitError as error:
            yield Reply(call.call_id, error=error)
        except Exception as error:
            yield Reply(call.call_id, error=log_internal_error(error))

    def answer(self, call: Call, file: int | None) -> Any:
        job = call.job

        def read() -> IsolatedAnalysis:
            content = self.store.content(job.model_id) if file is None else _read_all(file)
            return IsolatedAnalysis(read_model(content, self.config.limits), self.config.timeout / 2)

        if isinstance(job, Unpack):
            assert file is not None
            models = bundled_models(_read_all(file), self.config.limits)
            # As arrays, they cross in shared memory.
            return {path: np.frombuffer(content, np.uint8) for path, content in models.items()}
        if isinstance(job, Describe):
            self.forget(job.model_id)
            analysis = self.analyses.get(job.model_id, read)
            return {"size_bytes": len(analysis.model.source or b""), **to_plain(analysis.description)}
        assert isinstance(job, Report)
        analysis = self.analyses.get(job.model_id, read)
        timings = [Timing.from_plain(timing) for timing in job.timings]
        content = (analysis.advice if job.as_advice else analysis.report)(job.choice, timings)
        return to_json({"model_id": job.model_id, **json_fields(content)})


def _read_all(descriptor: int) -> bytes:
    with os.fdopen(descriptor, "rb", buffering=0) as file:
        file.seek(0)
        return file.readall()
