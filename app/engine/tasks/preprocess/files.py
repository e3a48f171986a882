"""The files of a request for raw outputs, as one array for each input. Several samples make a batch."""

from collections.abc import Collection, Generator, Iterator, Mapping
from typing import Any

import numpy as np

from litesplit.config import Limits
from litesplit.engine.media.arrays import is_npz, missing_arrays, read_arrays
from litesplit.engine.media.formats import File, Kind
from litesplit.engine.pausing import run_to_end
from litesplit.engine.tasks.preprocess.preprocessor import Preprocessor
from litesplit.engine.tasks.settings import DEFAULTS, PICTURE_SETTINGS, SOUND_SETTINGS, Files, Settings
from litesplit.engine.tasks.task_detection import TaskDetection
from litesplit.engine.tensors.samples import converted
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import InputMismatch, TooLarge

# Why a setting has no effect on other files than those of its kind, and what to do.
IGNORED_BECAUSE = {
    Kind.IMAGE: "resize, antialias, half_pixel, white, mean and std apply only to images: leave them out, and scale "
    "an array beforehand",
    Kind.RECORDING: "sample_rate and hop apply only to recordings: leave them out, and resample an array beforehand",
}


def kinds_with_settings(settings: Settings) -> list[Kind]:
    """The kinds of file for which the settings differ from the defaults."""
    changed = {name for name, value in settings.given().items() if value != getattr(DEFAULTS, name)}
    names = {Kind.IMAGE: PICTURE_SETTINGS, Kind.RECORDING: SOUND_SETTINGS}
    return [kind for kind in names if changed.intersection(names[kind])]


def check_settings_apply(inputs: Collection[Files]) -> None:
    """Refuse a setting that applies to none of the inputs, or to only some files of one."""
    for kind in dict.fromkeys(kind for given in inputs for kind in kinds_with_settings(given.settings)):
        taking = [given for given in inputs if any(file.kind is kind for file in given.files)]
        for file in (file for given in taking or inputs for file in given.files):
            if file.kind is not kind:
                raise InputMismatch(f"The file {file.name[-120:]!r} is {file.kind}, but {IGNORED_BECAUSE[kind]}.")
        if not taking:
            raise InputMismatch(f"No file is given, but {IGNORED_BECAUSE[kind]}.")


def as_all_inputs(file: File, inputs: Collection[str], settings: Settings) -> dict[str, Files]:
    """One file for a whole signature: an .npz with an array for each input, or any file for the only input."""
    if len(inputs) > 1 and not is_npz(file):
        raise missing_arrays(inputs)
    return dict.fromkeys(inputs, Files([file], settings))


def decode_inputs(model: TaskDetection, inputs: Mapping[str, Any], limits: Limits) -> dict[str, Any]:
    """The inputs, with each that is `Files` decoded to an array."""
    return run_to_end(decoding_inputs(model, inputs, limits))


def decoding_inputs(
    model: TaskDetection, inputs: Mapping[str, Any], limits: Limits
) -> Generator[int, None, dict[str, Any]]:
    """`decode_inputs`, one file at a time. It yields the bytes that each file has become."""
    files = {name: given for name, given in inputs.items() if isinstance(given, Files)}
    tensors = {port.name: port.tensor for port in model.ports.inputs}
    # Each .npz that several inputs were given, which is read once.
    shared: dict[File, dict[str, Array]] = {}
    arrays = {}
    for name, given in files.items():
        preprocessor = Preprocessor(model=model, limits=limits, settings=given.settings, saved=given.saved)
        sharing = [other for other in files if files[other].files == given.files]
        decoded, size = [], 0
        for file in given.files:
            if len(sharing) > 1 and is_npz(file):
                if file not in shared:
                    shared[file] = read_arrays(file, sharing, limits)
                array = shared[file][name]
            else:
                array = _stacked((each.inputs[name] for each in preprocessor.for_input(name, file)), limits)
            decoded.append(converted(name, array, tensors[name]))
            if (size := size + decoded[-1].nbytes) > 4 * limits.max_request_bytes:
                raise TooLarge(f"The files unfold past four times {limits.named('max_request_bytes')}: send fewer.")
            yield decoded[-1].nbytes
        arrays[name] = _batch(name, decoded, len(tensors[name].shape))
    # After decoding, which refuses what only seemed to be an image.
    check_settings_apply(files.values())
    return {**inputs, **arrays}


def _stacked(windows: Iterator[Array], limits: Limits) -> Array:
    """The only array, or a recording's windows along a new axis, in one buffer that grows in place."""
    first = next(windows)
    content = bytearray()
    for count, samples in enumerate(windows, 2):
        if count > limits.max_samples:
            raise TooLarge(f"The recording has more windows than {limits.named('max_samples')}: cut it up.")
        if count * first.size > limits.max_request_bytes:
            raise TooLarge(f"The recording unfolds past four times {limits.named('max_request_bytes')}: cut it up.")
        content += samples.tobytes() if content else first.tobytes() + samples.tobytes()
    return np.frombuffer(content, first.dtype).reshape(-1, *first.shape) if content else first


def _batch(name: str, decoded: list[Array], rank: int) -> Array:
    """The only file's array, or the samples of all along a leading axis."""
    if len(decoded) == 1:
        return decoded[0]
    samples = [array.reshape((1,) * (rank + 1 - array.ndim) + array.shape) for array in decoded]
    if len(shapes := sorted({array.shape[1:] for array in samples})) > 1:
        raise InputMismatch(
            f"The files for input {name!r} have the shapes {list(shapes[0])} and {list(shapes[1])}, which make no "
            "batch: send them in separate requests."
        )
    return np.concatenate(samples)
