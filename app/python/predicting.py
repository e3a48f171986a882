"""What `Model.predict` takes, as a predictor's inputs."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from litesplit.engine.media.formats import File
from litesplit.engine.tasks.pipeline import Sample, TaskPipeline
from litesplit.engine.tasks.predictions import InputKind, Origin, Prediction, Predictions, text_name
from litesplit.engine.tasks.predictor import Predictor
from litesplit.engine.tasks.preprocess.audio import Sound
from litesplit.engine.tasks.preprocess.preprocessor import Given
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import InputMismatch, LitesplitError, MalformedRequest


class PredictionRun(NamedTuple):
    # They are computed as they are asked for.
    results: Iterator[Prediction]
    # Gives them with the settings, and with what has run so far.
    summary: Callable[[Sequence[Prediction]], Predictions]


def arrays_in(inputs: Mapping[str, Any]) -> dict[str, Array]:
    return {name: _as_array(value) for name, value in inputs.items()}


def _as_array(given: Any) -> Array:
    try:
        return np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    except (ValueError, TypeError) as error:
        raise InputMismatch(f"The input makes no array ({str(error)[:120].rstrip('.')}): give a NumPy one.") from error


def prediction_run(predictor: Predictor, inputs: object, text: object) -> PredictionRun:
    pipeline = predictor.pipeline
    named = named_inputs(pipeline, inputs, text)
    are_arrays = set()

    def samples() -> Iterator[Sample]:
        for name, given in named:
            if isinstance(given, LitesplitError):
                yield Sample(Origin(name, error=given))
                continue
            for sample in pipeline.prepare_all([(name, given)], predictor.other_inputs):
                if not sample.origin.error:
                    are_arrays.add(sample.origin.is_array)
                yield sample

    return PredictionRun(
        predictor.predict(samples()),
        lambda results: pipeline.summary(results, predictor.partitions, only_arrays=are_arrays == {True}),
    )


def named_inputs(pipeline: TaskPipeline, inputs: object, text: object) -> Iterator[tuple[str, Given | LitesplitError]]:
    """Each input with its name, or with why it is none."""
    if (inputs is None) == (text is None):
        raise MalformedRequest("predict takes inputs or text: give one of the two.")

    def named(position: int, given: object) -> tuple[str, Given | LitesplitError]:
        try:
            return _named_input(pipeline, str(position), given, text is not None)
        except LitesplitError as error:
            return str(position), error

    return starmap(named, enumerate(_each(inputs if text is None else text)))


def _each(given: object) -> Iterable[object]:
    is_one = isinstance(given, str | bytes | bytearray | memoryview | Mapping) or any(
        hasattr(given, name) for name in ("__array__", "read")
    )
    # A column of a table holds many inputs, where any other array is one.
    is_column = getattr(getattr(given, "dtype", None), "kind", None) in ("O", "U")
    return given if isinstance(given, Iterable) and (is_column or not is_one) else [given]


def _named_input(pipeline: TaskPipeline, position: str, given: Any, is_text: bool) -> tuple[str, Given]:
    """The input's name in its result, and the input. One in memory is named by its position."""
    if is_text and not isinstance(given, str):
        raise InputMismatch(f"The text is a {type(given).__name__}: give a str.")
    takes = pipeline.takes
    # A model with no vocabulary takes files of token ids.
    if isinstance(given, str) and (is_text or pipeline.reads_text or (takes == "text" and not os.path.isfile(given))):  # noqa: PTH113
        return text_name(given), given
    if isinstance(given, str | os.PathLike):
        name = os.fsdecode(given).encode(errors="replace").decode()
        return name, File(name, Path(given).expanduser())
    given = given.read() if hasattr(given, "read") else given
    if isinstance(given, bytes | bytearray | memoryview):
        return position, File(position, bytes(given))
    if isinstance(given, str | Image.Image):
        return position, given
    if isinstance(given, Mapping):
        return position, arrays_in(given)
    if hasattr(given, "__array__"):
        return position, _from_array(takes, _as_array(given))
    raise InputMismatch(f"The input is a {type(given).__name__}: give a path, bytes, a PIL image or an array.")


def _from_array(takes: InputKind, array: Array) -> Given:
    """Pixels in uint8 are a picture, and floats for a model of sound a recording. Any other is the input itself."""
    if takes == "audio" and array.dtype.kind == "f" and array.ndim == 1:
        return Sound(array)
    if takes != "image" or array.dtype != np.uint8 or array.ndim not in (2, 3):
        return array
    if array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputMismatch(f"The picture is uint8{list(array.shape)}: give it as height by width by channels.")
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
