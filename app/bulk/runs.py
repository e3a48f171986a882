"""The two kinds of bulk run, each put together from inputs, a pipeline and sinks."""

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from litesplit.bulk.inputs import BulkInputs
from litesplit.bulk.job import BulkJob, ComputeOptions
from litesplit.bulk.landmarks import LandmarkRunner
from litesplit.bulk.loop import BulkLoop
from litesplit.bulk.pipelines import PredictionPipeline, RawPipeline, Runner
from litesplit.bulk.progress import Reporter
from litesplit.bulk.runner import BatchRunner
from litesplit.bulk.sinks import RowFormat
from litesplit.bulk.sinks.drawings import DrawingFolder
from litesplit.bulk.sinks.landmark_columns import landmark_columns
from litesplit.bulk.sinks.npz import NpzFolder, stored_manifest
from litesplit.bulk.sinks.rows import FRAME_FIELDS, NO_FRAME_COLUMNS, PrintedRows, RowEncoder, RowFile
from litesplit.bulk.sinks.sink import Sink
from litesplit.bulk.target import local_device, with_target
from litesplit.bulk.upgrade import (
    released_run,
    released_run_notice,
    stored_rows_manifest,
    with_stored_columns,
    without_threshold,
)
from litesplit.config import tile_cache, timing_cache
from litesplit.engine.media.formats import Kind
from litesplit.engine.options import Kernels
from litesplit.engine.tasks.landmarks.streams import LandmarkPipeline
from litesplit.engine.tasks.pipeline import TaskPipeline
from litesplit.engine.tasks.preprocess.files import IGNORED_BECAUSE, kinds_with_settings
from litesplit.engine.tasks.preprocess.text import no_tokenizer
from litesplit.engine.tasks.settings import Settings, Task
from litesplit.errors import BadConfiguration, InputMismatch

R = TypeVar("R")
# What to look for in folders, by what the model takes. One that takes an array may well take a waveform.
_KINDS = {
    "image": (Kind.IMAGE, Kind.ARRAY),
    "audio": (Kind.RECORDING, Kind.ARRAY),
    "array": (Kind.RECORDING, Kind.ARRAY),
    "text": (Kind.ARRAY,),
}
_NO_LIMIT = 2**62
_OWN_RATE = "The model states no sample rate, so each recording was taken at its own: give --sample-rate to resample."


def run_files(
    job: BulkJob, compute: ComputeOptions, reporter: Reporter, *, paths: Sequence[Path], out: Path, overwrite: bool
) -> None:
    """Write the raw outputs for each input that has none yet in the folder `out`."""
    inputs = BulkInputs(paths, out)
    with_settings = kinds_with_settings(job.settings)
    # The limits on one request do not apply to the user's own files.
    job = replace(job, limits=replace(job.limits, max_samples=_NO_LIMIT, max_request_bytes=_NO_LIMIT))
    stored = stored_manifest(out)
    job = with_target(job, compute, stored, reporter)
    job = (released := released_run(job, stored)) or job
    open_runner = partial(BatchRunner, RawPipeline)
    local = _local_runner(open_runner, job, compute)
    resolved = local.pipeline.resolved
    inputs.skips_video = None if local.pipeline.model.takes == "audio" else "whose frames only predict takes"
    # Each result holds the hash of its manifest, so a release's stays as it is.
    manifest = stored if stored and released else job.manifest(resolved)
    if not (total := inputs.count(reporter.count)):
        raise BadConfiguration("The inputs hold no image, recording, .npy or .npz file.")
    # A run that was begun with such settings can be resumed with no others.
    for kind in with_settings if stored != manifest else ():
        if not inputs.holds(kind):
            raise BadConfiguration(f"No input is {kind}, and {IGNORED_BECAUSE[kind]}.")
    for text in released_run_notice(local.pipeline.model, resolved) if released else ():
        reporter.say(text)
    notes = _idle_settings_notes(with_settings)
    if not resolved.sample_rate:
        notes[Kind.RECORDING].append(_OWN_RATE)
    sink = NpzFolder(folder=out, manifest=manifest, overwrite=overwrite, reporter=reporter)
    runner = _runner(local.run, open_runner, job, compute)
    BulkLoop([sink], reporter, notes).run(job, inputs, runner, total=total, whole=bool(compute.ray_address))


def predict_files(
    job: BulkJob,
    compute: ComputeOptions,
    reporter: Reporter,
    *,
    paths: Sequence[Path],
    texts: Sequence[str],
    out: Path | None,
    row_format: RowFormat,
    draw: Path | None,
    overwrite: bool,
) -> None:
    """Print the predictions for each input, or write those that the file `out` lacks, and any drawings."""
    # The limit on samples is one on requests. That on bytes still bounds a recording that a model takes whole.
    job = replace(job, limits=replace(job.limits, max_samples=_NO_LIMIT), draws=bool(draw))
    stored = stored_rows_manifest(out) if out and not overwrite else None
    job = with_target(job, compute, stored, reporter)
    open_runner: Callable[..., Any] = LandmarkRunner if job.is_bundle else partial(BatchRunner, PredictionPipeline)
    local = _local_runner(open_runner, job, compute)
    pipeline, resolved = _pipeline_of(local)
    if begun := without_threshold(job, stored, pipeline):
        reporter.say("The results were begun with no threshold, and go on so. --overwrite starts with the default one.")
        job = begun
        local = _local_runner(open_runner, job, compute)
        pipeline, resolved = _pipeline_of(local)
    takes_text = pipeline.takes == "text"
    if draw and not _is_drawable(pipeline):
        raise BadConfiguration("The results cannot be drawn on a picture: leave out --draw.")
    if texts and not takes_text:
        raise InputMismatch("The model takes no text: give files in place of --text.")
    # A file of results holds each input once.
    texts = list(dict.fromkeys(texts)) if out else texts
    kinds = (Kind.IMAGE,) if job.is_bundle else _KINDS[pipeline.takes]
    inputs = BulkInputs(paths, draw, kinds, takes_text=pipeline.reads_text, texts=texts, written=out)
    if pipeline.takes in ("audio", "image"):
        inputs.skips_video = None
    encoder = _encoder(row_format, pipeline, inputs, out, is_resumed=bool(stored))
    if pipeline.task is Task.IMAGE and not encoder.holds_pictures and not draw:
        raise BadConfiguration(f"The results are pictures, which {row_format.name} cannot hold: add --draw FOLDER.")
    if not (total := inputs.count(reporter.count)):
        if takes_text and not pipeline.reads_text:
            raise no_tokenizer()
        raise BadConfiguration(f"No input is {'a text' if takes_text else kinds[0]}, which the model takes.")
    for name in pipeline.unused:
        reporter.say(f"--{name.replace('_', '-')} means nothing for this model, and has no effect.")
    manifest = job.manifest(resolved) | {"format": row_format}
    sinks: list[Sink] = [
        RowFile(path=out, encoder=encoder, manifest=manifest, overwrite=overwrite)
        if out
        else PrintedRows(sys.stdout.buffer, encoder)
    ]
    if draw:
        sinks.append(
            DrawingFolder(
                folder=draw,
                task=pipeline.task,
                takes_pictures=pipeline.takes == "image",
                limits=job.limits,
                overwrite=overwrite,
                reporter=reporter,
            )
        )
    with_settings = [kind for kind in kinds_with_settings(job.settings) if kind in kinds]
    notes = {Kind.ARRAY: _idle_settings_notes(with_settings)[Kind.ARRAY]}
    is_spread = job.is_bundle and not compute.ray_address
    with local.spread(total) if is_spread else nullcontext(_runner(local.run, open_runner, job, compute)) as runner:
        BulkLoop(sinks, reporter, notes).run(job, inputs, runner, total=total, whole=bool(compute.ray_address))


def _pipeline_of(runner: BatchRunner[PredictionPipeline] | LandmarkRunner) -> tuple[TaskPipeline, Settings]:
    """The runner's pipeline, and all the settings that its results depend on."""
    if isinstance(runner, LandmarkRunner):
        return runner.pipeline, runner.resolved
    return runner.pipeline.predictor.pipeline, runner.pipeline.resolved


def _encoder(
    row_format: RowFormat, pipeline: TaskPipeline, inputs: BulkInputs, out: Path | None, is_resumed: bool
) -> RowEncoder:
    """The encoder of the rows. Where it has no columns for frames, the `inputs` then skip the videos in folders."""
    encoder: RowEncoder = import_module(f"litesplit.bulk.sinks.{row_format}").ENCODER(
        task=pipeline.task,
        part_fields=_part_fields(pipeline),
        further_fields=_further_fields(pipeline),
        is_file=bool(out),
        is_terminal=not out and sys.stdout.isatty(),
    )
    if not encoder.header():
        return encoder
    if pipeline.takes == "image" and pipeline.task is not Task.LANDMARKS and not inputs.holds_video():
        encoder = replace(encoder, part_fields=())
    if out and is_resumed:
        encoder = with_stored_columns(encoder, out)
        if pipeline.takes == "image" and not encoder.part_fields:
            inputs.skips_video = f"and {NO_FRAME_COLUMNS}"
    return encoder


def _idle_settings_notes(with_settings: Sequence[Kind]) -> dict[Kind, list[str]]:
    """For each kind of input, a note on the settings for the other kinds."""
    return {
        kind: [f"Each is {kind}, and {IGNORED_BECAUSE[x].partition(':')[0]}." for x in with_settings if x is not kind]
        for kind in Kind
    }


def _part_fields(pipeline: TaskPipeline) -> Sequence[str]:
    if pipeline.takes == "text":
        return ("line", "text", "truncated") if pipeline.settings.lines else ("truncated",)
    return FRAME_FIELDS if pipeline.takes == "image" else ("start", "end")


def _further_fields(pipeline: TaskPipeline) -> Sequence[str]:
    if isinstance(pipeline, LandmarkPipeline):
        return landmark_columns(pipeline.bundle)
    return ["angle"] * pipeline.gives_angles


def _is_drawable(pipeline: TaskPipeline) -> bool:
    # A drawing is named after its input, and a text is no name for a file.
    if pipeline.task is Task.IMAGE:
        return pipeline.takes != "text"
    return pipeline.takes == "image" and pipeline.task is not Task.EMBEDDING


def _local_runner(open_runner: Callable[..., R], job: BulkJob, compute: ComputeOptions) -> R:
    """The runner in this process. With a cluster, it only checks the settings and says what the model takes."""
    if compute.ray_address:
        return open_runner(job, ComputeOptions(device="cpu", kernels=Kernels.TORCH, threads=1))
    compute = replace(compute, device=local_device(compute))
    return open_runner(job, compute, tiles=tile_cache(), timings=timing_cache())


def _runner(local: Runner, open_runner: Callable[..., Any], job: BulkJob, compute: ComputeOptions) -> Runner:
    if not compute.ray_address:
        return local
    from litesplit.bulk.cluster import ClusterRunner
    from litesplit.workers.cluster.connection import connect

    connect(compute.ray_address)
    return ClusterRunner(open_runner, job, compute).run
