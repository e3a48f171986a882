"""All of a prediction but running the model: inputs to batches of samples, and their outputs to results.

It needs no torch, and holds none of the model's weights, so it can live in another process than the runner.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from litesplit.config import Limits
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.tasks.ports import Port, image_layout
from litesplit.engine.tasks.predictions import InputKind, Origin, Prediction, Predictions
from litesplit.engine.tasks.preprocess.preprocessor import Given, Prepared, Preprocessor
from litesplit.engine.tasks.resizing import place
from litesplit.engine.tasks.resolve import Resolved, resolve
from litesplit.engine.tasks.settings import INPUT_SETTINGS, NO_SETTINGS, TEXT_SETTINGS, Settings, SettingSource, Task
from litesplit.engine.tasks.task_detection import TaskDetection
from litesplit.engine.tensors.outputs import BatchOutputs, check_no_common_fault
from litesplit.engine.tensors.quantization import dequantized
from litesplit.engine.tflite.dtypes import Array, Shape
from litesplit.errors import (
    InputMismatch,
    InvalidModel,
    InvalidSettings,
    LitesplitError,
    UnknownTask,
)

NO_ARRAYS: Mapping[str, Array] = MappingProxyType({})
_CACHED_SHAPES = 8
_NO_PICTURE = place((1, 1), (1, 1))


class Sample(NamedTuple):
    """A model's checked inputs for one picture, text or window, with a leading axis of 1. A failed one has none."""

    origin: Origin
    inputs: Mapping[str, Array] = NO_ARRAYS

    @property
    def nbytes(self) -> int:
        return sum([array.nbytes for array in self.inputs.values()])

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [array.shape for array in self.inputs.values()]


class Computed(NamedTuple):
    """One sample's outputs. It has none if its origin has an error."""

    origin: Origin
    outputs: Mapping[str, Array] = NO_ARRAYS
    partitions: Sequence[PartitionRun] = ()


class TaskPipeline:
    """A task with the settings that it has been given."""

    takes: InputKind
    reads_text = False
    gives_angles = False

    def __init__(
        self, task: Task, settings: Settings, sources: Mapping[str, SettingSource], unused: Sequence[str]
    ) -> None:
        self.task = task
        self.settings = replace(settings, task=None, labels=None, vocabulary=None)
        self.sources = sources
        self.unused = unused

    def summary(
        self, results: Sequence[Prediction], partitions: Sequence[PartitionRun], only_arrays: bool = False
    ) -> Predictions:
        """With `only_arrays`, nothing had to be turned into a tensor, so the settings for that were not used."""
        idle = [name for name in (*INPUT_SETTINGS, *TEXT_SETTINGS) if name in self.sources] if only_arrays else []
        return Predictions(
            task=self.task,
            settings=replace(self.settings, **dict.fromkeys(idle)) if idle else self.settings,
            sources={name: source for name, source in self.sources.items() if name not in idle},
            unused=[*self.unused, *(name for name in idle if self.sources[name] in ("request", "saved"))],
            results=results,
            partitions=partitions,
        )


class Pipeline(TaskPipeline):
    """One signature under one set of settings. Any thread may use it."""

    def __init__(
        self, model: TaskDetection, limits: Limits, settings: Settings = NO_SETTINGS, saved: Settings = NO_SETTINGS
    ) -> None:
        """`settings` overrule the `saved` ones. Raises unless they fit the model."""
        self.model = model
        self._limits = limits
        self._chosen = settings, saved
        self._resolved = resolved = resolve(model, settings, saved)
        self._preprocessor = Preprocessor(model=model, limits=limits, settings=settings, saved=saved)
        super().__init__(resolved.postprocessor.task, resolved.settings, resolved.sources, resolved.unused)
        self.gives_angles = resolved.postprocessor.gives_angles
        self.takes = self._preprocessor.takes
        self.reads_text = self._preprocessor.reads_text
        self._resolved_for = lru_cache(_CACHED_SHAPES)(self._resolve_for)

    def prepare(self, name: str, given: Given, others: Mapping[str, Array] = NO_ARRAYS) -> Iterator[Sample]:
        """One sample, or one for each window or frame as it is asked for. `others` are the further inputs."""
        return map(self._checked, self._preprocessor.for_task(name, given, others))

    def prepare_all(self, inputs: Iterable[tuple[str, Given]], others: Mapping[str, Array]) -> Iterator[Sample]:
        """`prepare` for each name and input. One that is bad becomes a failed sample, and the others go on."""
        for name, given in inputs:
            try:
                yield from self.prepare(name, given, others)
            except (InvalidSettings, InvalidModel):
                raise
            except LitesplitError as error:
                yield Sample(Origin(name, error=error))

    def _checked(self, prepared: Prepared) -> Sample:
        origin = prepared.origin
        if origin.error:
            return Sample(origin)
        try:
            samples = self.model.inputs.read(prepared.inputs, self._limits)
        except LitesplitError as error:
            return Sample(origin._replace(error=error))
        if samples.count > 1:
            advice = f"The arrays hold {samples.count:,} samples, but an input gives one result: send them apart."
            return Sample(origin._replace(error=InputMismatch(advice)))
        if (picture := self.model.picture) and not origin.placement:
            size = image_layout(picture).size_of(samples.stacked[picture.name].shape[1:])
            origin = origin._replace(placement=place(size, size))
        return Sample(origin, samples.stacked)

    def read(self, computed: Computed) -> Prediction:
        origin = computed.origin
        if origin.error:
            return Prediction.of(origin)
        ports = self.model.ports.outputs
        shapes = tuple(computed.outputs[port.name].shape for port in ports)
        try:
            resolved = self._resolved
            if resolved.postprocessor.awaits_shapes or not all(map(Port.has_shape, ports, shapes)):
                resolved = self._resolved_for(shapes)
            # Postprocessors check for NaN themselves.
            with np.errstate(all="ignore"):
                outputs = {port.name: dequantized(computed.outputs[port.name], port.tensor) for port in ports}
                found = resolved.postprocessor.read(outputs, origin.placement or _NO_PICTURE, resolved.settings)
        except (InputMismatch, InvalidSettings, UnknownTask) as error:
            return Prediction.of(origin._replace(error=error))
        except (ValueError, IndexError) as error:
            mismatch = InputMismatch(
                f"The outputs have the shapes {list(map(list, shapes))}, which are no result of the task {self.task} "
                f"({str(error)[:120].rstrip('.')}): run the model for its raw tensors."
            )
            return Prediction.of(origin._replace(error=mismatch))
        return Prediction.of(origin, **found)

    def _resolve_for(self, shapes: Sequence[Shape]) -> Resolved:
        """The task and its settings for outputs whose shapes the file does not store, or stores wrongly."""
        shown = self.model.with_shapes({port.name: x for port, x in zip(self.model.ports.outputs, shapes, strict=True)})
        settings, saved = self._chosen
        return resolve(shown, replace(settings, task=self.task), saved)


class SampleBatch:
    """Consecutive samples of the same shapes, with any failed ones that lie among them."""

    def __init__(self) -> None:
        self.origins: list[Origin] = []
        self.nbytes = 0
        self._sound: list[Sample] = []

    @property
    def rows(self) -> int:
        return len(self._sound)

    def add(self, sample: Sample) -> bool:
        """Add the sample unless it has other shapes, and return whether it was."""
        if not sample.origin.error:
            if self._sound and sample.shapes != self._sound[0].shapes:
                return False
            self._sound.append(sample)
            self.nbytes += sample.nbytes
        self.origins.append(sample.origin)
        return True

    def stacked(self) -> dict[str, Array]:
        """Each input, with a leading axis of `rows`."""
        if len(self._sound) <= 1:
            return dict(self._sound[0].inputs) if self._sound else {}
        return {name: np.concatenate([each.inputs[name] for each in self._sound]) for name in self._sound[0].inputs}


def with_outputs(origins: Iterable[Origin], parts: Sequence[BatchOutputs]) -> Iterator[Computed]:
    """Each origin, with the next row of the outputs unless it had failed. Raises an error that is no input's fault."""
    rows = ((part, row) for part in parts for row in range(part.rows))
    for origin in origins:
        if origin.error:
            yield Computed(origin)
            continue
        part, row = next(rows)
        check_no_common_fault(part)
        yield Computed(origin._replace(error=part.error), part.sample(row), part.partitions)
