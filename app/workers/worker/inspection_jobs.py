"""Reading a model and explaining it. Each job runs in a process of its own."""

import os
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from litesplit.config import MIB, Config
from litesplit.engine.analysis import ModelAnalysis
from litesplit.engine.mobile.ranges.check import RangeCheck
from litesplit.engine.partition.verdicts import DelegateCheck
from litesplit.engine.results.encoding import json_fields, to_json, to_plain
from litesplit.engine.results.runs import Description, Timing
from litesplit.engine.runnability import runnable_bundle
from litesplit.engine.tasks.landmarks.bundle import LANDMARKS_INFO, NO_TASK_INFO, landmark_bundle, member_id
from litesplit.engine.tasks.landmarks.streams import LandmarkPipeline
from litesplit.engine.tasks.resolve import check_fit
from litesplit.engine.tasks.task_detection import task_info
from litesplit.engine.tflite.archives import is_model
from litesplit.engine.tflite.bundles import BundleContents, read_bundle
from litesplit.engine.tflite.external_weights import unpacked
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.metadata import read_metadata
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import NotRunnable
from litesplit.logs import request_id
from litesplit.store.models import ModelStore
from litesplit.workers.ipc.messages import Call, CheckSettings, Describe, Explain, Unpack

_MAX_KEPT_BYTES = 256 * MIB
_MAX_METADATA_BYTES = MIB // 2


class Findings(NamedTuple):
    """What one report on a model leaves for the next."""

    # None for a large model, which is read from the store again.
    content: bytes | None
    delegate_check: DelegateCheck
    range_checks: dict[Hashable, RangeCheck]


def inspect(config: Config, call: Call, file: int | None, known: Findings | None) -> tuple[Any, Findings | None]:
    """The call's result, and any new findings about its model."""
    request_id.set(call.request_id)
    job = call.job
    if file is not None:
        content = _read_all(file)
    else:
        # The store is opened only here, since the threads of its client would not survive a fork.
        content = (known and known.content) or ModelStore(config.store).content(job.model_id)
    if isinstance(job, Unpack):
        files = unpacked(content, config.limits)
        # As arrays, they cross in shared memory.
        return {path: np.frombuffer(x, np.uint8) for path, x in files.items() if is_model(x)}, None
    if bundle := read_bundle(content, config.limits):
        if isinstance(job, CheckSettings):
            LandmarkPipeline(landmark_bundle(bundle), config.limits, job.settings)
            return None, None
        return {"size_bytes": len(content), **_bundle_fields(bundle, config.timeout / 2)}, None
    model = read_model(content, config.limits)
    if isinstance(job, CheckSettings):
        check_fit(model, read_metadata(model), job.settings)
        return None, None
    analysis = ModelAnalysis(model, config.timeout / 2)
    if isinstance(job, Describe):
        return {"size_bytes": len(content), **to_plain(analysis.description), **_task_fields(model)}, None
    assert isinstance(job, Explain)
    if known:
        analysis.delegate_check = known.delegate_check
        analysis.range_checks = dict(known.range_checks)
    timings = [Timing.from_plain(timing) for timing in job.timings]
    explained = (analysis.advice if job.as_advice else analysis.report)(job.target_options, timings)
    findings = None
    if not known or known.range_checks.keys() != analysis.range_checks.keys():
        kept = content if len(content) <= _MAX_KEPT_BYTES else None
        findings = Findings(kept, analysis.delegate_check, analysis.range_checks)
    return to_json({"model_id": job.model_id, **json_fields(explained)}), findings


def _bundle_fields(bundle: BundleContents, seconds: float) -> dict[str, Any]:
    members = [{"path": path, "id": member_id(model)} for path, model in bundle.models.items()]
    kind = problem = None
    try:
        kind = runnable_bundle(bundle, seconds).kind.name
    except NotRunnable as error:
        problem = str(error)
    task = to_plain(LANDMARKS_INFO if kind else NO_TASK_INFO)
    return {**to_plain(Description(not problem, problem, ())), **task, "members": members, "landmarks": kind}


def _task_fields(model: TfliteModel) -> dict[str, Any]:
    """The task and the metadata, kept short, since the server reads and checks a model's record all the time."""
    found: dict[str, Any] = to_plain(task_info(model, read_metadata(model)))
    for name, value in (found["metadata"] or {}).items():
        if len(to_json(value)) > _MAX_METADATA_BYTES:
            found["metadata"][name] = None
    return found


def _read_all(descriptor: int) -> bytes:
    """The file's bytes. Its position is shared with the sender, whose buffer relies on it, and so is put back."""
    with os.fdopen(descriptor, "rb", buffering=0) as file:
        position = file.tell()
        file.seek(0)
        content = file.readall()
        file.seek(position)
        return content
