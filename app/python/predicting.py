"""What `Model.predict` takes, as a predictor's inputs."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from litesplit.engine.media.audio import sample_windows
from litesplit.engine.media.formats import readable
from litesplit.engine.media.image import plain_picture
from litesplit.engine.media.labels import read_labels
from litesplit.engine.results.predictions import Prediction, Predictions
from litesplit.engine.tasks.inputs import AudioWindow, Decoded, Picture
from litesplit.engine.tasks.predictor import Predictor, Prepared
from litesplit.engine.tasks.preparing import prepared_inputs, text_name
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import InputMismatch, InvalidSettings, LitesplitError, MalformedRequest


def labels_in(labels: Any) -> Any:
    """The labels themselves, where they are given as a file's path or bytes."""
    if isinstance(labels, str | os.PathLike):
        with readable(str(labels)):
            labels = Path(labels).expanduser().read_bytes()
    return read_labels(labels) if isinstance(labels, bytes) else labels


def arrays_in(inputs: Mapping[str, Any]) -> dict[str, Array]:
    return {name: _as_array(value) for name, value in inputs.items()}


def _as_array(given: Any) -> Array:
    try:
        return np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    except (ValueError, TypeError) as error:
        raise InputMismatch(f"The input makes no array ({str(error)[:120].rstrip('.')}): give a NumPy one.") from error


def predictions(predictor: Predictor, inputs: object, text: object) -> Predictions:
    if (inputs is None) == (text is None):
        raise MalformedRequest("predict takes inputs or text: give one of the two.")
    given = _each(inputs if text is None else text)
    items = (
        item for position, each in enumerate(given) for item in _prepared(predictor, position, each, text is not None)
    )
    return predictor.summary(list(predictor.predict(items)))


def _each(given: object) -> Iterable[object]:
    is_one = isinstance(given, str | bytes | bytearray | memoryview | Mapping) or any(
        hasattr(given, name) for name in ("__array__", "read")
    )
    # A column of a table holds many inputs, where any other array is one.
    is_column = getattr(getattr(given, "dtype", None), "kind", None) in ("O", "U")
    return given if isinstance(given, Iterable) and (is_column or not is_one) else [given]


def _prepared(predictor: Predictor, position: int, given: object, is_text: bool) -> Iterator[Prepared | Prediction]:
    if is_text and not isinstance(given, str):
        error = InputMismatch(f"The text is a {type(given).__name__}: give a str.")
        yield Prediction.failed(str(position), error)
    elif isinstance(given, str) and (is_text or predictor.takes == "text"):
        yield from prepared_inputs(predictor, [(text_name(given), given)])
    elif isinstance(given, str | os.PathLike):
        name = os.fsdecode(given).encode(errors="replace").decode()
        yield from prepared_inputs(predictor, [(name, Path(given).expanduser())])
    else:
        try:
            yield from prepared_inputs(predictor, ((str(position), each) for each in _in_memory(predictor, given)))
        except InvalidSettings:
            raise
        except LitesplitError as error:
            yield Prediction.failed(str(position), error)


def _in_memory(predictor: Predictor, given: Any) -> Iterator[bytes | Decoded]:
    given = given.read() if hasattr(given, "read") else given
    if isinstance(given, bytes | bytearray | memoryview):
        yield bytes(given)
    elif isinstance(given, str):
        yield given
    elif isinstance(given, Mapping):
        yield arrays_in(given)
    elif isinstance(given, Image.Image):
        with readable(getattr(given, "filename", "") or "image"):
            given.load()
            yield Picture(plain_picture(given, predictor.takes_alpha))
    elif hasattr(given, "__array__"):
        yield from _from_array(predictor, _as_array(given))
    else:
        raise InputMismatch(f"The input is a {type(given).__name__}: give a path, bytes, a PIL image or an array.")


def _from_array(predictor: Predictor, array: Array) -> Iterator[Decoded]:
    """Pixels in uint8 are a picture, and floats for a model of sound a recording. Any other is the input itself."""
    if predictor.takes == "image" and array.dtype == np.uint8 and array.ndim in (2, 3):
        has_alpha = array.shape[2:] == (4,) and array.size
        yield Picture(plain_picture(Image.fromarray(array), predictor.takes_alpha) if has_alpha else array)
    elif predictor.takes == "audio" and array.dtype.kind == "f" and array.ndim == 1:
        rate, channels, frames, _ = predictor.waveform
        blocks, size = iter([array.astype(np.float32).repeat(channels)]), frames and frames * channels
        for span in sample_windows(blocks, rate, channels, size, predictor.settings.hop or 0, predictor.runner.limits):
            yield AudioWindow(span.samples.reshape(-1, channels), span.start, span.end)
    else:
        yield array
