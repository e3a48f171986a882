"""The one way to run a model: its signature, input checks, batches, state, the target `auto`, and falling back."""

import gc
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from math import inf
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache

from litesplit.config import DEFAULT_LIMITS, Limits
from litesplit.engine.options import Precision, RunOptions, TargetName, TargetOptions
from litesplit.engine.results.runs import PartitionRun, Timing
from litesplit.engine.runtime import autotune
from litesplit.engine.runtime.backends.batch import Batch, State, leaves, row_count, take_rows
from litesplit.engine.runtime.backends.device_tensors import device_input, device_outputs, run_on_device
from litesplit.engine.runtime.backends.executable import PAUSE, Executable, Work, complete, with_note
from litesplit.engine.runtime.backends.loaded_model import LoadedModel
from litesplit.engine.runtime.backends.targets import plan_for
from litesplit.engine.runtime.backends.torch.device import Device
from litesplit.engine.runtime.memory.needs import MemoryNeeds, Need
from litesplit.engine.runtime.ops.torch_dtypes import to_numpy
from litesplit.engine.tensors.measuring import random_sample
from litesplit.engine.tensors.outputs import BatchOutputs, joined
from litesplit.engine.tensors.samples import (
    Samples,
    SignatureInputs,
    check_input_names,
    check_one_step,
    choose_signature,
    read_samples,
)
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import Signature, Tensor, TfliteModel
from litesplit.engine.tflite.metadata import Metadata, read_metadata
from litesplit.errors import ExecutionFault, LitesplitError, OutOfMemory, TorchFailed
from litesplit.system.memory import PROCESS_MEMORY

_CACHED_PLANS = 8
# However large its samples, torch runs a batch in calls of at least so many.
_ROWS_AT_ONCE = 2
_DEFAULTS = RunOptions()
_NO_ROOM_FOR_AUTO = "The target auto took the plan that needs less memory, as it had no room to try both backends."
# A signature's key, with the target and the precision that it runs under.
_PlanKey = tuple[str, TargetOptions, Precision]
# Gives a sample's inputs. It is called only if `auto` has to measure.
SampleSource = Callable[[], Mapping[str, Array]]
# Takes the conditions that a timing holds under and a way to measure it, and gives a remembered or a new one.
TimingStore = Callable[[tuple[object, ...], Callable[[], Timing]], Timing]


@dataclass(frozen=True, slots=True)
class SequenceState:
    """What a sequence carries from one step to the next. It starts as the model's initial state."""

    values: State | None = None


_INITIAL_STATE = SequenceState()


@dataclass(slots=True, eq=False)
class Request:
    """Checked inputs for which there is memory. Once its batch has run, `ModelRunner.result` reads it."""

    signature: Signature
    target_options: TargetOptions
    precision: Precision
    samples: Samples[Array]
    batch: Batch
    need: Need
    # What a sequence had before this step.
    state: State | None = None
    # Why `target_options` is not what was asked for.
    note: str | None = None

    def rows(self, start: int, stop: int) -> "Request":
        """These samples as a request of their own. This one must not have started."""
        return replace(self, samples=self.samples.rows(start, stop), batch=self.batch.copy(start, stop))

    def outputs(self) -> list[BatchOutputs]:
        """What became of the samples, in order. They may share memory with the inputs."""
        return [
            BatchOutputs(part.rows, {}, error=part.error)
            if part.error
            else BatchOutputs(
                part.rows,
                {name: np.asarray(part.values[tensor]) for name, tensor in self.signature.outputs.items()},
                tuple(with_note(part.ran, self.note)),
            )
            for part in leaves([self.batch])
        ]


@dataclass(frozen=True, slots=True)
class Result:
    # NumPy arrays, or torch tensors from `run_tensors`. They share memory with nothing else.
    outputs: dict[str, Any]
    partitions: Sequence[PartitionRun]
    state: SequenceState = _INITIAL_STATE


@dataclass(eq=False, repr=False)
class ModelRunner:
    """Runs one model on one device. One caller uses `run`, and a server batches by `request`, `start` and `result`.

    Where torch fails on inputs that LiteRT runs, LiteRT answers and the partition has a note. A `strict` runner raises
    `TorchFailed` instead.
    """

    model: TfliteModel
    device: Device
    # The number of threads that LiteRT runs on.
    threads: int = 1
    limits: Limits = DEFAULT_LIMITS
    strict: bool = False
    timing_store: TimingStore = lambda _, measure: measure()

    def __post_init__(self) -> None:
        model = self.model
        self.loaded = LoadedModel(model, self.device, self.threads)
        self.signatures = self.loaded.signatures
        self.memory = MemoryNeeds(model, self.device, self.limits)
        self.inputs = {key: SignatureInputs(model, each) for key, each in self.signatures.items()}
        self.executables: LRUCache[_PlanKey, Executable] = LRUCache(_CACHED_PLANS * len(self.signatures))
        self._timings: LRUCache[_PlanKey, Timing] = LRUCache(self.executables.maxsize)

    @cached_property
    def metadata(self) -> Metadata:
        return read_metadata(self.model)

    def signature(self, key: str | None) -> Signature:
        return self.signatures[choose_signature(self.signatures, key)]

    def run(
        self, inputs: Mapping[str, Any], options: RunOptions = _DEFAULTS, state: SequenceState | None = None
    ) -> Result:
        """Run the inputs. With a `state` this is a step of a sequence, and the result has the state for the next."""
        request = self.request(inputs, options, state)
        complete(self.start([request]))
        return self.result(request)

    def request(
        self, inputs: Mapping[str, Any], options: RunOptions, state: SequenceState | None = None, deadline: float = inf
    ) -> Request:
        """Checks the inputs' names, types, shapes and need for memory. It runs nothing, so any thread may call it."""
        signature = self.signature(options.signature)
        samples = self.inputs[signature.key].read(inputs, self.limits, options.any_shape)
        if state:
            check_one_step(samples)
        return self.admit(signature, samples, options, state, deadline)

    def admit(
        self,
        signature: Signature,
        samples: Samples[Any],
        options: RunOptions,
        state: SequenceState | None = None,
        deadline: float = inf,
    ) -> Request:
        """`request` for samples that are checked already, so that only their need for memory is."""
        precision = options.precision or options.target_options.default_precision
        shapes = tuple([samples.stacked[name].shape[1:] for name in signature.inputs])
        target_options, need = self.memory.admit(signature, shapes, options.target_options, precision, samples.count)
        values = {tensor: samples.stacked[name] for name, tensor in signature.inputs.items()}
        before = state.values if state else None
        return Request(
            signature=signature,
            target_options=target_options,
            precision=precision,
            samples=samples,
            batch=Batch(values, samples.count, state=before, deadline=deadline),
            need=need,
            state=before,
            note=None if target_options is options.target_options else _NO_ROOM_FOR_AUTO,
        )

    def start(self, requests: Sequence[Request], batch_size: int | None = None) -> Work:
        """Work that runs requests of one signature, target and precision together, so many rows at once at most."""
        peak = held = 0
        for request in requests:
            peak, held = max(peak, request.need.peak), held + request.need.held * request.batch.rows
            if request.note:
                break
        else:
            if PROCESS_MEMORY.is_ample_for(_ROWS_AT_ONCE * peak + held):
                return self._run(requests, batch_size)
        alike: dict[tuple[TargetOptions, Need], list[Request]] = {}
        for request in requests:
            alike.setdefault((request.target_options, request.need), []).append(request)
        return chain.from_iterable(self._run(group, batch_size, need) for (_, need), group in alike.items())

    def fitting_rows(self, need: Need, rows: int) -> int:
        """How many of so many rows can run as one batch now. Raises `OutOfMemory` if not even one can."""
        if PROCESS_MEMORY.is_ample_for(_ROWS_AT_ONCE * need.peak + rows * need.held):
            return rows
        PROCESS_MEMORY.require(need.peak, "A sample of these shapes", self._dropping_plans)
        spare = PROCESS_MEMORY.recent.now - _ROWS_AT_ONCE * need.peak
        return min(max(spare // max(need.held, 1), 1), rows)

    def _run(self, requests: Sequence[Request], batch_size: int | None, need: Need | None = None) -> Work:
        """Run the requests. With the `need` of each row, only as many run at once as fit at that moment."""
        waiting = deque([request.batch for request in requests])
        left = row_count(waiting)
        while waiting:
            size = min(batch_size or left, left)
            try:
                size = self.fitting_rows(need, size) if need else size
            except OutOfMemory as error:
                for batch in waiting:
                    batch.error = error
                return
            try:
                executable = self.executable(requests[0], partial(_first_sample, requests[0].signature, waiting[0]))
            except LitesplitError as error:
                # `auto` is measured on the first sample, so the next that is wanted may do better.
                size = 1 if waiting[0].is_separate else waiting[0].rows
                take_rows(waiting, size)[0].error = error
            else:
                yield from executable.run(take_rows(waiting, size))
            if left := left - size:
                yield PAUSE

    def _dropping_plans(self) -> Iterator[None]:
        """Free the interpreters, which keep the memory of the largest shapes that they have run."""
        self.executables.clear()
        gc.collect()
        self.device.drop_orphaned_graphs()
        yield

    def result(self, request: Request) -> Result:
        """The outputs of a request that has run. Raises its error, if it has one."""
        samples = request.samples
        whole = joined(request.outputs(), samples.is_batch)
        # Memory that the caller or the sequence still holds, and that no output may share.
        held = [*samples.stacked.values(), *(x for x in (request.state or {}).values() if isinstance(x, np.ndarray))]
        outputs = {}
        for name, stacked in whole.arrays.items():
            output = samples.as_requested(stacked)
            if not output.flags.carray or any(np.may_share_memory(output, other) for other in held):
                output = output.copy()
            held.append(output)
            outputs[name] = output
        return Result(outputs, list(whole.partitions), SequenceState(request.batch.state))

    def run_tensors(
        self, inputs: Mapping[str, Any], options: RunOptions = _DEFAULTS, state: SequenceState | None = None
    ) -> Result:
        """`run` for torch tensors, which stay on the device through every torch partition and keep their gradients.

        A sequence's state is kept on the host, so its steps go through there.
        """
        signature = self.signature(options.signature)
        place = self.device.torch_device
        if state:
            result = self.run(self.host_inputs(inputs, signature.key), options, state)
            return replace(result, outputs=device_outputs(self.model, signature, result.outputs, place))
        tensors, shapes = self.inputs[signature.key].tensors, self.inputs[signature.key].shapes
        samples = read_samples(_on_device(inputs, tensors, place), shapes, self.limits)
        request = self.admit(signature, samples, options)
        executable = self.executable(request, lambda: _on_host(samples.sample(0), tensors))
        stacked, partitions = run_on_device(executable, signature, samples.stacked, samples.count, place)
        partitions = with_note(partitions, request.note)
        return Result({name: samples.as_requested(output) for name, output in stacked.items()}, partitions)

    def host_inputs(self, inputs: Mapping[str, Any], key: str | None) -> dict[str, Array]:
        """torch tensors as arrays of the inputs' types."""
        tensors = self.inputs[self.signature(key).key].tensors
        return _on_host(_on_device(inputs, tensors, torch.device("cpu")), tensors)

    def executable(self, request: Request, sample: SampleSource | None = None) -> Executable:
        """The segments that run the request, which are built on first use. `sample` stands in for its first one."""
        signature, target_options, precision = request.signature, request.target_options, request.precision
        if not (executable := self.executables.get((signature.key, target_options, precision))):
            sample = sample or partial(request.samples.sample, 0)
            with self.device.preparing():
                executable = self.assemble(signature, target_options, precision, sample, self.strict)
            self.executables[signature.key, target_options, precision] = executable
        return executable

    def assemble(
        self,
        signature: Signature,
        target_options: TargetOptions,
        precision: Precision,
        sample: SampleSource,
        strict: bool,
    ) -> Executable:
        """New segments for a signature with any tensors as outputs. `auto` is measured on the sample if need be."""
        if target_options.target != TargetName.AUTO:
            claimed = plan_for(self.model, target_options).splits[signature.subgraph].claimed
            return self.loaded.assemble(signature, claimed, precision, strict)
        timing = self.timing(signature.key, target_options, precision, sample(), strict)
        executable = self.loaded.assemble(signature, timing.ops_to_replace, precision, strict, rewrites=True)
        executable.note = timing.note
        return executable

    def timing(
        self,
        key: str,
        target_options: TargetOptions,
        precision: Precision,
        sample: Mapping[str, Array],
        strict: bool = False,
    ) -> Timing:
        """What `auto` measured, now on the sample if need be. Raises if LiteRT fails on it or, if strict, torch did."""

        def measure() -> Timing:
            shapes = tuple(sample[name].shape for name in self.signatures[key].inputs)
            self.memory.check_timing(self.signatures[key], shapes, target_options, precision)
            with self.device.preparing():
                return autotune.tune(self.loaded, key, target_options, precision, sample)

        if not (timing := self._timings.get((key, target_options, precision))):
            conditions = autotune.conditions(self.loaded, key, target_options, precision)
            timing = self._timings[key, target_options, precision] = self.timing_store(conditions, measure)
        if (strict or self.strict) and timing.torch_failure:
            raise TorchFailed(timing.torch_failure)
        return timing

    def is_timed(self, key: str, target_options: TargetOptions, precision: Precision) -> bool:
        return (key, target_options, precision) in self._timings

    def timings(self, target_options: TargetOptions, precision: Precision | None = None) -> list[Timing]:
        """`timing` for every signature, on random samples."""
        precision = precision or target_options.default_precision
        return [self.random_timing(key, target_options, precision) for key in self.signatures]

    def random_timing(self, key: str, target_options: TargetOptions, precision: Precision) -> Timing:
        """`timing` on a random sample, or one that says why LiteRT failed on that."""
        try:
            return self.timing(key, target_options, precision, random_sample(self.model, self.signatures[key]))
        except ExecutionFault as fault:
            return autotune.untimed(self.loaded, key, precision, fault)


def _first_sample(signature: Signature, batch: Batch) -> dict[str, Array]:
    return {name: batch.values[tensor][0, ...] for name, tensor in signature.inputs.items()}


def _on_device(
    inputs: Mapping[str, Any], tensors: Mapping[str, Tensor], place: torch.device
) -> dict[str, torch.Tensor]:
    check_input_names(tensors, inputs)
    return {name: device_input(name, inputs[name], tensor, place) for name, tensor in tensors.items()}


def _on_host(sample: Mapping[str, torch.Tensor], tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    return {name: to_numpy(x.detach().cpu(), tensors[name].dtype) for name, x in sample.items()}
