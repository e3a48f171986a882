"""A model in the command's own process."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from litesplit.bulk.job import BulkJob
from litesplit.bulk.progress import FileStatus
from litesplit.cli.options import EXIT_BAD_FILE, EXIT_FAILED, exit_on_error
from litesplit.cli.views.progress import Tally
from litesplit.config import Limits, tile_cache
from litesplit.engine.media.formats import File
from litesplit.engine.options import Kernels, Precision, RunOptions, TargetName, TargetOptions
from litesplit.engine.results.runs import Timing
from litesplit.engine.runnability import description_of, runnable_bundle
from litesplit.engine.tasks.settings import Files, Settings
from litesplit.engine.tensors.samples import choose_signature
from litesplit.engine.tflite.bundles import read_bundle
from litesplit.engine.tflite.external_weights import read_model_file
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import (
    BadConfiguration,
    DeadlineExceeded,
    InvalidModel,
    MalformedRequest,
    NotRunnable,
    UnknownSignature,
)
from litesplit.system.processes import Crashed, TimedOut, isolated
from litesplit.system.threads import use_threads

if TYPE_CHECKING:
    from litesplit.engine.mobile.samples import SignatureCall
    from litesplit.engine.runtime.runner import ModelRunner, Request

PREPARE_SECONDS = 60
TIMING_SECONDS = 600


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidModel(f"Cannot read {path}: {error.strerror}.") from error


def models_at(path: Path, sample: Path | None) -> dict[str, TfliteModel]:
    """A bundle's models by their paths, or a lone model under an empty one. Only that may have a `sample`."""
    limits = Limits.from_environment()
    content = read_model_file(path, limits)
    if not (bundle := read_bundle(content, limits)):
        return {"": read_model(content, limits)}
    if sample:
        example = path / next(iter(bundle.models))
        raise MalformedRequest(f"A bundle's models take different inputs: give INPUT to one of them, as to {example}.")
    return dict(bundle.models)


def runnable_model(path: Path, signature: str | None = None) -> TfliteModel:
    with exit_on_error(EXIT_BAD_FILE):
        limits = Limits.from_environment()
        return _runnable(read_model_file(path, limits), signature, limits)


def _runnable(content: bytes, signature: str | None, limits: Limits) -> TfliteModel:
    model = read_model(content, limits)
    description_of(model, PREPARE_SECONDS).check_runnable(signature)
    return model


def signature_key(model: TfliteModel, key: str | None) -> str:
    keys = [signature.key for signature in model.entry_points]
    try:
        return choose_signature(keys, key)
    except UnknownSignature:
        raise UnknownSignature(f"The model has the signatures {keys}: name one with --signature.") from None


def strict_runner(model: TfliteModel, device: str, kernels: Kernels, threads: int | None) -> "ModelRunner":
    with exit_on_error():
        return open_strict_runner(model, device, kernels, threads)


def open_strict_runner(model: TfliteModel, device: str, kernels: Kernels, threads: int | None) -> "ModelRunner":
    """A runner that never falls back to LiteRT, for the commands that measure and compare."""
    threads = use_threads(threads)
    from litesplit.engine.runtime.backends.torch.device import resolve_devices
    from litesplit.engine.runtime.runner import ModelRunner
    from litesplit.workers.process_setup import open_own_device

    opened = open_own_device(resolve_devices(device)[0], threads, kernels, tile_cache())
    return ModelRunner(model, opened, threads=threads, limits=Limits.from_environment(), strict=True)


def isolated_timings(
    model: TfliteModel,
    open_runner: Callable[[TfliteModel], "ModelRunner"],
    target_options: TargetOptions,
    seconds: float,
) -> Sequence[Timing]:
    """What the target `auto` measures. That runs the model, so it is done in a child process."""
    assert model.source
    try:
        return isolated(partial(_timings, model.source, open_runner, target_options), seconds, quiet=False)
    except TimedOut as late:
        remedy = "allow more with --timeout, unless the model loops for ever"
        raise DeadlineExceeded(f"Timing the model's plans {late}: {remedy}.") from None
    except Crashed as crash:
        raise NotRunnable(f"The process that timed the model's plans {crash}: the model may be damaged.") from None


def _timings(
    content: bytes, open_runner: Callable[[TfliteModel], "ModelRunner"], target_options: TargetOptions
) -> Sequence[Timing]:
    return open_runner(read_model(content, Limits.from_environment())).timings(target_options)


def read_sample(
    runner: "ModelRunner", options: RunOptions, path: Path | None, settings: Settings, seed: int = 0
) -> "Request":
    from litesplit.engine.runtime.measure.compare import one_sample
    from litesplit.engine.tasks.predictor import detect_task
    from litesplit.engine.tasks.preprocess.files import as_all_inputs, check_settings_apply, decode_inputs

    inputs = None
    if path:
        signature = runner.signature(options.signature)
        files = as_all_inputs(File(path.name, read_file(path)), signature.inputs, settings)
        inputs = decode_inputs(detect_task(runner, signature.key), files, runner.limits)
    else:
        check_settings_apply([Files((), settings)])
    return one_sample(runner, inputs, options, seed)


def calls_from_file(
    model: TfliteModel, key: str | None, path: Path | None, settings: Settings, limits: Limits
) -> "list[SignatureCall] | None":
    from litesplit.engine.mobile.files import decoded_calls
    from litesplit.engine.mobile.samples import signature_of
    from litesplit.engine.tasks.preprocess.files import as_all_inputs, check_settings_apply

    if path is None:
        check_settings_apply([Files((), settings)])
        return None
    inputs = as_all_inputs(File(path.name, read_file(path)), signature_of(model, key).inputs, settings)
    return decoded_calls(model, key, inputs, limits)


def bulk_job(
    path: Path,
    settings: Settings,
    *,
    target: TargetName | None,
    precision: Precision | None,
    signature: str | None,
    batch_size: int | None,
    takes_bundles: bool = False,
) -> BulkJob:
    with exit_on_error(EXIT_BAD_FILE):
        limits = Limits.from_environment()
        content = read_model_file(path, limits)
        bundle = read_bundle(content, limits) if takes_bundles else None
        if bundle:
            runnable_bundle(bundle, PREPARE_SECONDS)
        else:
            model = _runnable(content, signature, limits)
    targets = TargetOptions(target.value) if target else TargetOptions()
    with exit_on_error():
        options = RunOptions(signature if bundle else signature_key(model, signature), targets, precision)
    return BulkJob(
        model=content,
        options=options,
        has_target=bool(target),
        settings=settings,
        limits=limits,
        batch_size=batch_size,
    )


@contextmanager
def bulk_run(job: BulkJob, threads: int | None, written: object, show_bar: bool = True) -> Iterator[Tally]:
    """Give the tally of a run. Exits with 1 if an input failed, or what is `written` cannot be."""
    use_threads(threads)
    _import_for_good("litesplit.bulk.runs")
    # A bundle mostly does without torch.
    if not job.is_bundle:
        _import_for_good("litesplit.engine.runtime.runner")
    tally = Tally(show_bar)
    with exit_on_error():
        try:
            yield tally
        except BrokenPipeError:
            # Its reader has closed the pipe, for which Typer exits quietly.
            raise
        except OSError as error:
            problem = f"Cannot write {error.filename or written}: {error.strerror}. Run again to resume."
            raise BadConfiguration(problem) from error
    if tally.counts[FileStatus.FAILED]:
        raise typer.Exit(EXIT_FAILED)


def _import_for_good(module: str) -> None:
    """Import it out of the garbage collector's sight, which would go through torch's objects often, and at the exit."""
    if module in sys.modules:
        return
    gc.disable()
    try:
        import_module(module)
    finally:
        gc.freeze()
        gc.enable()
