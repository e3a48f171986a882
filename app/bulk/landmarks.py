"""The runner of a bundle, whose pictures and videos each pass through several models."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from litesplit.bulk.forks import forked
from litesplit.bulk.inputs import LoadedInput
from litesplit.bulk.job import BulkJob, ComputeOptions
from litesplit.bulk.pipelines import ResultPart, Runner, with_predictions
from litesplit.bulk.runner import runner_opener
from litesplit.engine.tasks.landmarks.bundle import landmark_bundle
from litesplit.engine.tasks.landmarks.members import LiteRtMembers, Members, RunnerMembers, runs_on_litert
from litesplit.engine.tasks.landmarks.predictor import predicted
from litesplit.engine.tasks.landmarks.streams import InputStream, LandmarkPipeline
from litesplit.engine.tasks.predictions import Prediction
from litesplit.engine.tasks.settings import check_only_pictures
from litesplit.engine.tflite.bundles import read_bundle
from litesplit.system.processes import CAN_FORK
from litesplit.system.threads import default_processes, default_threads
from litesplit.workers.process_setup import set_up_own_process


class _FileStream(InputStream):
    def __init__(self, pipeline: LandmarkPipeline, loaded: LoadedInput) -> None:
        super().__init__(pipeline, loaded.shown_name, loaded.error or loaded.as_file())
        self.loaded = loaded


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
        self.threads = compute.threads or default_threads()
        self.is_on_litert = runs_on_litert(job.options, lambda: compute.device != "cpu")
        if self.is_on_litert:
            self._members: Members = LiteRtMembers(bundle)
        else:
            self._members = RunnerMembers(bundle, job.options, runner_opener(job, compute, tiles, timings))

    def run(self, inputs: Iterable[LoadedInput], threads: int | None = None) -> Iterator[ResultPart]:
        """The results, in the inputs' order."""
        streams = (_FileStream(self.pipeline, loaded) for loaded in inputs)
        parts = predicted(self._members, streams, self._finish, threads or self.threads, self._job.batch_size)
        for stream, part in parts:
            notes = {each.note for each in self._members.take_partitions() if each.note}
            yield part._replace(input=stream.loaded, notes=notes)

    def _finish(self, stream: _FileStream, results: list[Prediction]) -> ResultPart:
        part = with_predictions(ResultPart(stream.loaded, is_last=stream.is_done), results, self._job)
        # It may wait in a file for an earlier input's results.
        return part._replace(input=stream.loaded.shortened())

    def spread(self, total: int) -> AbstractContextManager[Runner]:
        """The quickest way to run so many inputs: on a CPU in processes, since threads wait for Python's lock."""
        count = min(self.threads, total, default_processes())
        if count < 2 or not self.is_on_litert or not CAN_FORK:
            return nullcontext(self.run)
        return forked(partial(self.run, threads=self.threads // count), count)
