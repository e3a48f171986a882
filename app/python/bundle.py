"""What `litesplit.load` gives for a MediaPipe `.task`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

from litesplit.engine.analysis import ModelAnalysis
from litesplit.engine.results.mobile import Verification
from litesplit.engine.results.partitions import Advice, Report
from litesplit.engine.results.runs import SignatureInfo
from litesplit.engine.runnability import runnable_bundle
from litesplit.engine.tasks.landmarks.bundle import (
    LANDMARKS_INFO,
    NO_TASK_INFO,
    LandmarkBundle,
    landmark_bundle,
)
from litesplit.engine.tasks.landmarks.members import LiteRtMembers, Members, RunnerMembers, runs_on_litert
from litesplit.engine.tasks.landmarks.predictor import predicted
from litesplit.engine.tasks.landmarks.streams import InputStream, LandmarkPipeline, LiveFrame
from litesplit.engine.tasks.landmarks.tracking import Tracking
from litesplit.engine.tasks.predictions import Predictions, TaskInfo
from litesplit.engine.tasks.settings import Settings, check_one_frame, check_only_pictures
from litesplit.engine.tflite.bundles import naming_member, not_one_model, read_bundle
from litesplit.errors import NotRunnable
from litesplit.python.forking import never_free
from litesplit.python.model import Model
from litesplit.python.options import library_limits
from litesplit.python.predicting import PredictionRun, named_inputs

T = TypeVar("T")


class Bundle(Model):
    """It predicts as one model. Its `members` run by themselves, and each report is a dictionary with one for each."""

    def _read(self) -> None:
        bundle = read_bundle(self._content, library_limits())
        assert bundle
        self._bundle = bundle

    @cached_property
    def members(self) -> Mapping[str, Model]:
        """Its models by their paths, under the same options."""
        load = partial(Model, options=self._options, settings=self._settings, has_target=self._has_target)
        return {path: load(bytes(model.source or b"")) for path, model in self._bundle.models.items()}

    def __repr__(self) -> str:
        return f"<litesplit.Bundle target={self.target} precision={self.precision} members={list(self._bundle.models)}>"

    def _after_fork(self) -> None:
        super()._after_fork()
        never_free(vars(self).pop("_running", None))

    @property
    def _analysis(self) -> ModelAnalysis:  # type: ignore[override]
        raise not_one_model(self._bundle.models)

    @property
    def signatures(self) -> Sequence[SignatureInfo]:
        return ()

    @cached_property
    def info(self) -> TaskInfo:
        try:
            landmark_bundle(self._bundle)
        except NotRunnable:
            return NO_TASK_INFO
        return LANDMARKS_INFO

    @property
    def device(self) -> Any:
        return next(iter(self.members.values())).device

    def partitions(self, target: str | None = None, **options: Any) -> dict[str, Report]:  # type: ignore[override]
        return self._for_each(lambda member: member.partitions(target, **options))

    def advice(self, target: str | None = None, **options: Any) -> dict[str, Advice]:  # type: ignore[override]
        return self._for_each(lambda member: member.advice(target, **options))

    def verify(self, **options: Any) -> dict[str, Verification]:  # type: ignore[override]
        return self._for_each(lambda member: member.verify(**options))

    def _for_each(self, report: Callable[[Model], T]) -> dict[str, T]:
        reports = {}
        for path, member in self.members.items():
            with naming_member(path):
                reports[path] = report(member)
        return reports

    @cached_property
    def _landmarks(self) -> LandmarkBundle:
        return runnable_bundle(self._bundle)

    @cached_property
    def _running(self) -> Members:
        if runs_on_litert(self._array_options, lambda: self._settings.has_gpu):
            return LiteRtMembers(self._landmarks)
        return RunnerMembers(self._landmarks, self._array_options, self._settings.runners())

    def _predicting(
        self, inputs: object, text: object, settings: Settings, *, signature: str | None, others: Mapping[str, Any]
    ) -> PredictionRun:
        check_only_pictures(signature, others)
        pipeline = LandmarkPipeline(self._landmarks, library_limits(), settings)
        return self._run_of(pipeline, (InputStream(pipeline, *named) for named in named_inputs(pipeline, inputs, text)))

    def _track(
        self, frame: object, before: Tracking | None, timestamp: float | None, settings: Settings
    ) -> tuple[Predictions, Tracking | None]:
        pipeline = LandmarkPipeline(self._landmarks, library_limits(), settings)
        check_one_frame(len(named := list(named_inputs(pipeline, frame, None))))
        stream = InputStream(pipeline, *named[0], live=LiveFrame(before or Tracking(), timestamp))
        results, summary = self._run_of(pipeline, iter([stream]))
        found = summary(list(results))
        self.last_run = tuple(found.partitions)
        return found, stream.tracking

    def _run_of(self, pipeline: LandmarkPipeline, streams: Iterator[InputStream]) -> PredictionRun:
        members = self._running
        parts = predicted(members, streams, lambda _, found: found, self._settings.threads)
        return PredictionRun(
            (result for _, found in parts for result in found),
            lambda results: pipeline.summary(results, members.take_partitions()),
        )
