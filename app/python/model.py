"""`litesplit.load`, and the model that it gives."""

import operator
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from litesplit.engine.analysis import ModelAnalysis
from litesplit.engine.options import FixTarget, PhonePrecision, RunOptions, TargetName, TargetOptions
from litesplit.engine.results.mobile import Fixed, Verification
from litesplit.engine.results.partitions import Advice, Report
from litesplit.engine.results.runs import Comparison, PartitionRun, SignatureInfo, Timing
from litesplit.engine.tasks.predictions import Prediction, Predictions, TaskInfo
from litesplit.engine.tasks.settings import Settings, nothing_to_track
from litesplit.engine.tflite.archives import is_bundle
from litesplit.engine.tflite.external_weights import read_model_file
from litesplit.engine.tflite.metadata import read_metadata
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import InputMismatch, InvalidModel, MalformedRequest
from litesplit.python.forking import never_free, register_after_fork
from litesplit.python.options import (
    RunnerSettings,
    SettingArguments,
    library_limits,
    member,
    precision_of,
    settings_of,
    target_options_of,
    warn_of_fallbacks,
)
from litesplit.python.sequence import ModelSequence
from litesplit.system.threads import default_threads

if TYPE_CHECKING:
    import torch

    from litesplit.engine.mobile.samples import SignatureCall
    from litesplit.engine.runtime.runner import ModelRunner, Result, SequenceState
    from litesplit.engine.tasks.landmarks.tracking import Tracking
    from litesplit.python.predicting import PredictionRun


def load(
    source: str | os.PathLike[str] | bytes | bytearray | memoryview,
    target: str | None = None,
    precision: str | None = None,
    device: "str | torch.device" = "auto",
    *,
    kernels: str = "auto",
    threads: int | None = None,
    strict: bool = False,
    max_delegated_partitions: int | None = None,
    allow_quant_ops: bool | None = None,
    opencl: bool = True,
) -> "Model":
    """Reads a `.tflite`, or a MediaPipe `.task` as a `Bundle`, from a path or from its bytes.

    With no `target`, arrays run under `torch` on a GPU and `auto` without one, and torch tensors under `torch`.
    `precision` defaults to the target's: `exact`, or `fast` for `cpu` and `auto`. `threads` are LiteRT's, and torch
    keeps the program's own number. Where torch fails and LiteRT can answer, a `strict` model raises, and any other
    gives LiteRT's answer with a `FallbackWarning`. The last three arguments are the GPU delegate's settings.
    """
    name = TargetName.TORCH if target is None else target
    target_options = target_options_of(name, max_delegated_partitions, allow_quant_ops, opencl)
    settings = RunnerSettings.checked(device, kernels, default_threads() if threads is None else threads, strict)
    options = RunOptions(target_options=target_options, precision=precision_of(precision))
    content = _content(source)
    if is_bundle(content):
        from litesplit.python.bundle import Bundle

        return Bundle(content, options, settings, has_target=target is not None)
    return Model(content, options, settings, has_target=target is not None)


def _content(source: object) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise InvalidModel(f"The model is given as a {type(source).__name__}: give its path or its bytes.")
    return read_model_file(Path(source).expanduser(), library_limits())


class Model:
    """What `load` gives. Threads may share one, and their calls take turns. A forked child prepares it anew."""

    def __init__(self, content: bytes, options: RunOptions, settings: RunnerSettings, *, has_target: bool) -> None:
        """Unless `has_target`, the `options` have the target `torch`, which arrays may do without."""
        self._content = content
        self._options = options
        self._has_target = has_target
        self._settings = settings
        self._read()
        self._lock = threading.RLock()
        self.last_run: Sequence[PartitionRun] = ()
        """What really ran each partition in the latest call."""
        register_after_fork(self)
        if settings.device.startswith("cuda"):
            # A GPU that was asked for and is not there fails the load, and not the first run.
            self.device  # noqa: B018

    def _read(self) -> None:
        self._analysis = ModelAnalysis(read_model(self._content, library_limits()))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), has_target=self._has_target), (self._content, self._options, self._settings)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        never_free(vars(self).pop("_runner", None))

    def __repr__(self) -> str:
        keys = [signature.key for signature in self._analysis.model.entry_points]
        return f"<litesplit.Model target={self.target} precision={self.precision} signatures={keys}>"

    @property
    def signatures(self) -> Sequence[SignatureInfo]:
        return self._analysis.description.signatures

    @cached_property
    def info(self) -> TaskInfo:
        """The task that the file points to, what it takes, and its metadata."""
        from litesplit.engine.tasks.task_detection import task_info

        return task_info(self._analysis.model, read_metadata(self._analysis.model))

    @property
    def target(self) -> str:
        """The target that arrays run under."""
        return self._array_options.target_options.target

    @property
    def precision(self) -> str:
        return (self._array_options.precision or self._array_options.target_options.default_precision).value

    @cached_property
    def _array_options(self) -> RunOptions:
        return self._options if self._has_target else self._settings.with_default_target(self._options)

    @property
    def device(self) -> "torch.device":
        with self._lock:
            return self._runner.device.torch_device

    @cached_property
    def _runner(self) -> "ModelRunner":
        return self._settings.runners()(self._analysis.model)

    def _on(self, device: "torch.device") -> "Model":
        """The same model on that device."""
        if device == self.device:
            return self
        settings = replace(self._settings, device=str(device))
        return Model(self._content, self._options, settings, has_target=self._has_target)

    def run(self, inputs: Mapping[str, Any] | Any, signature: str | None = None) -> dict[str, Any]:
        """Runs one sample or a batch, from the model's initial state, and gives the outputs by name.

        `inputs` are by name, or a model's only input by itself. NumPy arrays and lists give NumPy arrays. torch
        tensors give torch tensors on the model's device.
        """
        return self._run(inputs, signature, self._options_to_run(inputs)).outputs

    def _options_to_run(self, inputs: object) -> RunOptions:
        """Gradients and `vmap` pass only through torch, so tensors keep it as their default."""
        named = inputs if isinstance(inputs, Mapping) else {"": inputs}
        return self._options if _has_tensors(named) else self._array_options

    def _run(
        self, inputs: object, signature: str | None, base: RunOptions, state: "SequenceState | None" = None
    ) -> "Result":
        with self._lock:
            options = RunOptions(signature, base.target_options, base.precision)
            named = self._named(inputs, signature)
            run = self._runner.run_tensors if _has_tensors(named) else self._runner.run
            result = run(named, options, state)
            self.last_run = tuple(result.partitions)
        warn_of_fallbacks(result.partitions, stacklevel=3)
        return result

    def _named(self, inputs: object, signature: str | None) -> Mapping[str, Any]:
        self._analysis.description.check_runnable(signature)
        return inputs if isinstance(inputs, Mapping) else _by_name(inputs, self._runner.signature(signature).inputs)

    def predict(
        self,
        inputs: Any = None,
        *,
        text: str | Iterable[str] | None = None,
        signature: str | None = None,
        other_inputs: Mapping[str, Any] | None = None,
        **settings: Unpack[SettingArguments],
    ) -> Predictions:
        """Labels, boxes, masks, keypoints, landmarks, embeddings or pictures, for one input or for many.

        An input is a path, a file's bytes, an open file, a PIL image or an array. For a model of text, a `str` is the
        text itself. An input that cannot be read has an `error` in its result, and the others still run.
        `other_inputs` are arrays for the model's further inputs. A setting that is None is the model's own.
        """
        with self._lock:
            run = self._predicting(inputs, text, settings_of(settings), signature=signature, others=other_inputs or {})
            found = run.summary(list(run.results))
            self.last_run = tuple(found.partitions)
        warn_of_fallbacks(found.partitions, stacklevel=2)
        return found

    def stream(
        self,
        inputs: Any = None,
        *,
        text: str | Iterable[str] | None = None,
        signature: str | None = None,
        other_inputs: Mapping[str, Any] | None = None,
        **settings: Unpack[SettingArguments],
    ) -> Iterator[Prediction]:
        """The results of `predict` one by one as they are computed, in constant memory however long a video is."""
        with self._lock:
            run = self._predicting(inputs, text, settings_of(settings), signature=signature, others=other_inputs or {})
        return self._one_by_one(run)

    def _one_by_one(self, run: "PredictionRun") -> Iterator[Prediction]:
        warned: set[str | None] = set()
        while True:
            with self._lock:
                result = next(run.results, None)
                self.last_run = ran = tuple(run.summary(()).partitions) or self.last_run
            warn_of_fallbacks([each for each in ran if each.note not in warned], stacklevel=2)
            warned.update(each.note for each in ran)
            if not result:
                return
            yield result

    def _predicting(
        self, inputs: object, text: object, settings: Settings, *, signature: str | None, others: Mapping[str, Any]
    ) -> "PredictionRun":
        from litesplit.engine.tasks.predictor import Predictor
        from litesplit.python.predicting import arrays_in, prediction_run

        self._analysis.description.check_runnable(signature)
        options = replace(self._array_options, signature=signature)
        return prediction_run(Predictor(self._runner, options, settings, other_inputs=arrays_in(others)), inputs, text)

    def _track(
        self, frame: object, before: "Tracking | None", timestamp: float | None, settings: Settings
    ) -> "tuple[Predictions, Tracking | None]":
        raise nothing_to_track()

    def sequence(self) -> ModelSequence:
        """A stream of steps that keeps the model's state from one to the next. Each sequence has its own."""
        return ModelSequence(self)

    def module(self, signature: str | None = None) -> "torch.nn.Module":
        """The signature as a module, which takes torch tensors by name or in order, and gives them by name."""
        from litesplit.python.module import ModelModule

        self._analysis.description.check_runnable(signature)
        with self._lock:
            return ModelModule(self, self._runner.signature(signature))

    def partitions(
        self,
        target: str | None = None,
        *,
        max_delegated_partitions: int | None = None,
        allow_quant_ops: bool | None = None,
        opencl: bool | None = None,
    ) -> Report:
        """How a target splits the model. With no target it is the one given to `load`, or else `torch`."""
        with self._lock:
            return self._analysis.report(*self._plan(target, max_delegated_partitions, allow_quant_ops, opencl))

    def advice(
        self,
        target: str | None = None,
        *,
        max_delegated_partitions: int | None = None,
        allow_quant_ops: bool | None = None,
        opencl: bool | None = None,
    ) -> Advice:
        """What to change in the model so that a target takes more of it."""
        with self._lock:
            return self._analysis.advice(*self._plan(target, max_delegated_partitions, allow_quant_ops, opencl))

    def _plan(
        self, target: str | None, max_partitions: int | None, allow_quant_ops: bool | None, opencl: bool | None
    ) -> tuple[TargetOptions, Sequence[Timing]]:
        options = self._options_for(target)
        base = options.target_options
        target_options = target_options_of(
            base.target,
            base.max_delegated_partitions if max_partitions is None else max_partitions,
            base.allow_quant_ops if allow_quant_ops is None else allow_quant_ops,
            base.opencl if opencl is None else opencl,
        )
        if target_options.target != TargetName.AUTO or not self._analysis.description.runnable:
            return target_options, ()
        precision = options.precision if target_options == base else None
        return target_options, self._runner.timings(target_options, precision)

    def _options_for(self, target: str | None) -> RunOptions:
        """The options that the model was loaded with, or the defaults of another target."""
        if target in (None, self._options.target_options.target):
            return self._options
        if target == TargetName.AUTO == self.target:
            return self._array_options
        return RunOptions(target_options=target_options_of(target))

    def compare(
        self,
        inputs: Mapping[str, Any] | Any | None = None,
        signature: str | None = None,
        *,
        target: str | None = None,
        precision: str | None = None,
        tolerance: float | None = None,
        seed: int = 0,
    ) -> Comparison:
        """Holds every tensor of one sample against LiteRT's reference kernels. With no inputs the sample is random."""
        from litesplit.engine.runtime.measure.compare import compare, one_sample

        if seed < 0 or not (tolerance is None or tolerance >= 0):
            raise MalformedRequest(f"seed is {seed} and tolerance is {tolerance}: neither may be under 0.")
        base = self._options_for(target)
        options = RunOptions(signature, base.target_options, precision_of(precision) or base.precision)
        self._analysis.description.check_runnable(signature)
        with self._lock:
            named = None if inputs is None else self._named(inputs, signature)
            if named and _has_tensors(named):
                named = self._runner.host_inputs(named, signature)
            return compare(self._runner, one_sample(self._runner, named, options, seed), tolerance)

    def verify(
        self,
        inputs: Mapping[str, Any] | Any | None = None,
        signature: str | None = None,
        *,
        precision: str | None = None,
        tolerance: float | None = None,
        seed: int = 0,
        bisect: bool = True,
        timeout: float = 300,
    ) -> Verification:
        """Runs the file on LiteRT's real GPU accelerator, in a child process, and holds it against the CPU.

        With no inputs they are random, for every signature unless one is named. With no precision it tries float32
        and then fp16. `timeout` is in seconds.
        """
        from litesplit.engine.mobile.verify.verification import verify

        return verify(
            self._analysis.model,
            self._calls(inputs, signature),
            precision_of(precision),
            signature=signature,
            bisect=bisect,
            tolerance=tolerance,
            seed=seed,
            seconds=timeout,
        )

    def fix(
        self,
        inputs: Mapping[str, Any] | Any | None = None,
        signature: str | None = None,
        *,
        target: str = "ml-drift",
        shapes: Mapping[str, Sequence[int]] | None = None,
        allow_io_changes: bool = False,
        verify: bool = True,
        precision: str = "fp16",
        timeout: float = 600,
    ) -> Fixed:
        """Rewrites the file so that a phone's GPU takes all of it, and gets it right. This model stays as it is.

        The result is checked on random inputs and on those given. LiteRT runs in a child process, for at most
        `timeout` seconds.
        """
        from litesplit.engine.mobile.fix.fix import deadline_in, fix
        from litesplit.engine.mobile.fix.options import FixOptions

        sizes = {name: tuple(map(operator.index, shape)) for name, shape in (shapes or {}).items()}
        options = FixOptions(
            target=member(FixTarget, "target", target),
            shapes=sizes,
            allow_io_changes=allow_io_changes,
            on_accelerator=verify,
            fp16=member(PhonePrecision, "precision", precision) is PhonePrecision.FP16,
        )
        calls = self._calls(inputs, signature) or ()
        return fix(self._analysis.model, options, calls, limits=library_limits(), deadline=deadline_in(timeout))

    def _calls(self, inputs: object, signature: str | None) -> "list[SignatureCall] | None":
        from litesplit.engine.mobile.samples import given_calls, signature_of

        if inputs is None:
            return None
        with self._lock:
            named = _by_name(inputs, signature_of(self._analysis.model, signature).inputs)
            if _has_tensors(named):
                named = self._runner.host_inputs(named, signature)
        return given_calls(self._analysis.model, signature, named, library_limits())


def _by_name(inputs: object, names: Iterable[str]) -> Mapping[str, Any]:
    """The inputs as a dictionary, where a model's only one is given by itself."""
    if isinstance(inputs, Mapping):
        return inputs
    if len(listed := list(names)) != 1:
        raise InputMismatch(f"The model takes the inputs {listed}: give them as a dictionary, by name.")
    return {listed[0]: inputs}


def _has_tensors(inputs: Mapping[str, Any]) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and any(isinstance(value, torch.Tensor) for value in inputs.values())
