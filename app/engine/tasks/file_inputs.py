"""A file as the decoded inputs of a predictor."""

import io
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path

from litesplit.config import Limits
from litesplit.engine.media.audio import Source, recording_windows
from litesplit.engine.media.formats import START_BYTES, Kind, format_of, kind_of, readable
from litesplit.engine.media.image import read_picture
from litesplit.engine.options import File
from litesplit.engine.tasks.files import files_by_input, read_npy
from litesplit.engine.tasks.inputs import AudioWindow, Decoded, Picture
from litesplit.engine.tasks.predictor import Predictor
from litesplit.engine.tflite.dtypes import Array


def decoded(name: str, source: Source, predictor: Predictor, limits: Limits) -> Iterator[Decoded]:
    """The file's picture, text or arrays, or each window of its recording as it is asked for.

    A recording on disk is never read whole. One that is damaged may raise after some of its windows.
    """
    start = _read(name, source, START_BYTES)
    if kind_of(start) is Kind.RECORDING:
        rate, channels, frames, _ = predictor.waveform
        size, hop = frames and frames * channels, predictor.settings.hop or 0
        for span in recording_windows(name, source, rate, channels, size, hop, limits):
            yield AudioWindow(span.samples.reshape(-1, channels), span.start, span.end)
    elif predictor.takes == "text" and not format_of(start):
        yield _text(name, _read(name, source))
    elif kind_of(start) is Kind.ARRAY:
        yield _arrays(File(name, _read(name, source)), predictor, limits)
    else:
        yield Picture(read_picture(name, _read(name, source), limits, predictor.takes_alpha))


def _read(name: str, source: Source, size: int | None = None) -> bytes:
    if not isinstance(source, Path):
        return bytes(source[:size])
    with readable(name), source.open("rb") as file:
        return file.read(size)


def _text(name: str, content: bytes) -> str:
    with readable(name):
        return content.decode(json.detect_encoding(content))


def _arrays(file: File, predictor: Predictor, limits: Limits) -> Array | dict[str, Array]:
    """An .npz has an array for each input that has none among the predictor's own, and may replace those."""
    with readable(file.name):
        if not file.content.startswith(b"PK"):
            return read_npy(file.content)
        inputs = predictor.runner.signature(predictor.options.signature).inputs
        with zipfile.ZipFile(io.BytesIO(file.content)) as archive:
            held = archive.namelist()
        names = [name for name in inputs if name not in predictor.other_inputs or f"{name}.npy" in held]
        return {name: read_npy(part.content) for name, part in files_by_input(file, names, limits).items()}
