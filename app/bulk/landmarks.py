"""The runner of a bundle, whose pictures and videos each pass through several models."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from litesplit.bulk.inputs import LoadedInput
from litesplit.bulk.job import BulkJob, ComputeOptions
from litesplit.bulk.pipelines import ResultPart, with_predictions
from litesplit.bulk.runner import runner_opener
from litesplit.engine.tasks.landmarks.bundle import landmark_bundle
from litesplit.engine.tasks.landmarks.members import LiteRtMembers, RunnerMembers, runs_on_litert
from litesplit.engine.tasks.landmarks.predictor import LandmarkPredictor
from litesplit.engine.tasks.landmarks.streams import InputStream, LandmarkPipeline
from litesplit.engine.tasks.predictions import Prediction
from litesplit.engine.tasks.settings import check_only_pictures
from litesplit.engine.tflite.bundles import read_bundle
from litesplit.system.threads import default_threads
from litesplit.workers.process_setup import set_up_own_process


class LandmarkRunner:
    def __init__(
        self, job: BulkJob, compute: ComputeOptions, tiles: Path | None = None, timings: Path | None = None
    ) -> None:
        """The arguments are those of a `BatchRunner`."""
        set_up_own_process()
        check_only_pictures(job.options.signature, job.other_inputs)
        read = read_bundle(job.model, job.limits)
        assert read
        bundle = landmark_bundle(read)
        self._job = job
        self.pipeline = LandmarkPipeline(bundle, job.limits, job.settings)
        self.resolved = replace(self.pipeline.settings, task=self.pipeline.task)
        if runs_on_litert(job.options, lambda: compute.device != "cpu"):
            members: LiteRtMembers | RunnerMembers = LiteRtMembers(bundle)
        else:
            members = RunnerMembers(bundle, job.options, runner_opener(job, compute, tiles, timings))
        self._predictor = LandmarkPredictor(members, compute.threads or default_threads(), job.batch_size)

    def run(self, inputs: Iterable[LoadedInput]) -> Iterator[ResultPart]:
        """The results, in the inputs' order."""
        streams = ((x, InputStream(self.pipeline, x.shown_name, x.error or x.as_file())) for x in inputs)
        for loaded, part in self._predictor.run(streams, self._finish):
            notes = {each.note for each in self._predictor.members.take_partitions() if each.note}
            yield part._replace(input=loaded, notes=notes)

    def _finish(self, loaded: LoadedInput, results: list[Prediction], is_last: bool) -> ResultPart:
        part = with_predictions(ResultPart(loaded, is_last=is_last), results, self._job)
        # It may wait in a file for an earlier input's results.
        return part._replace(input=loaded.shortened())
