"""Scores: their scale, their order, and their calibration, a sigmoid for each class as the metadata defines it."""

from collections.abc import Callable

import numpy as np

from litesplit.engine.tasks.ports import Port
from litesplit.engine.tasks.postprocess.postprocessor import numbers
from litesplit.engine.tasks.settings import ScoreActivation, Settings
from litesplit.engine.tensors.quantization import dequantized, is_quantized
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.metadata import Calibration
from litesplit.errors import InputMismatch, InvalidModel, InvalidSettings

# How far quantisation may move a probability out of its range.
_SLACK = 0.05


def gives_probabilities(port: Port) -> bool:
    """Whether the graph, the metadata or the range of the output's 8-bit codes says so of its scores."""
    tensor = port.tensor
    if port.is_probability or port.metadata.calibration is not None or port.metadata.value_range == (0, 1):
        return True
    if not is_quantized(tensor) or tensor.has_channel_scales or tensor.dtype not in (DType.UINT8, DType.INT8):
        return False
    codes = np.iinfo(tensor.dtype.numpy)
    low, high = dequantized(np.array([codes.min, codes.max]), tensor)
    return bool(low == 0 and 0.99 < high < 1.001)


def activated(values: Array, scores: ScoreActivation | None) -> Array:
    """The scores after the activation that is set. The classes lie along the last axis."""
    if scores is ScoreActivation.SOFTMAX:
        powers = np.exp(values - values.max(-1, keepdims=True))
        values = powers / powers.sum(-1, keepdims=True)
    return numbers(sigmoid(values) if scores is ScoreActivation.SIGMOID else values, "scores")


def check_threshold(settings: Settings, stated: float | None) -> None:
    """Refuse a threshold on scores of unknown scale, unless it is the file's own."""
    if settings.threshold not in (None, stated) and not settings.scores:
        raise InvalidSettings(
            "The model's scores are not known to be probabilities, so a threshold has no scale: set scores to sigmoid "
            "or softmax if they are logits, or to raw to take them as they are."
        )


def check_no_softmax(settings: Settings) -> None:
    if settings.scores is ScoreActivation.SOFTMAX:
        raise InvalidSettings(
            "Each of the model's scores stands alone, so softmax would make it 1: set scores to sigmoid."
        )


def as_probabilities(values: Array, scores: ScoreActivation | None = None) -> Array:
    """Scores that their layout makes probabilities. Raises if they are none, unless the user has set `scores`."""
    values = activated(values, scores)
    if not scores and values.size and not -_SLACK <= values.min() <= values.max() <= 1 + _SLACK:
        raise InputMismatch(
            f"The model's scores run from {values.min():.3g} to {values.max():.3g}, and so are no probabilities: set "
            "scores to sigmoid if they are logits, or run the model for its raw tensors."
        )
    return values


def best_first(scores: Array, threshold: float | None) -> Array:
    """The positions of the scores that reach the threshold. Equal scores keep their order."""
    kept = np.flatnonzero(scores >= np.float32(-np.inf if threshold is None else threshold))
    return kept[np.argsort(-scores[kept], kind="stable")]


def sigmoid(values: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-values))
    return result


_LOG, _INVERSE_LOGISTIC = 1, 2
_SMALLEST = 1e-16


def calibrator(calibration: Calibration | None) -> Callable[[Array, Array], Array]:
    """A function from scores and their classes to calibrated scores. It raises if the parameters are damaged."""
    if calibration is None:
        return lambda scores, _: scores
    table = _parameters(calibration.parameters)

    def calibrated(scores: Array, classes: Array) -> Array:
        if table is None:
            raise InvalidModel(
                "The model's score calibration is missing, or has a line that is not 0, 3 or 4 numbers: "
                "write its metadata again."
            )
        scale, slope, offset, least = table[np.where((classes >= 0) & (classes < len(table)), classes, -1)].T
        x = scores.astype(np.float64)
        if calibration.transformation in (_LOG, _INVERSE_LOGISTIC):
            x = _log(x) - (_log(1 - x) if calibration.transformation == _INVERSE_LOGISTIC else 0)
        fitted = scale * sigmoid(slope * x + offset)
        return np.where(scores >= least, fitted, calibration.default_score).astype(np.float32)

    return calibrated


def _parameters(text: bytes) -> Array | None:
    """Each class's scale, slope, offset and least score, and a last row for other classes. NaN means the default."""
    try:
        rows = [[float(cell) for cell in line.split(b",")] if line.strip() else [] for line in text.splitlines()]
    except ValueError:
        return None
    if not rows or any(len(row) not in (0, 3, 4) for row in rows):
        return None
    return np.array([[*row, -np.inf][:4] if row else [np.nan] * 4 for row in [*rows, []]], np.float32)


def _log(x: Array) -> Array:
    """The logarithm, mirrored below a tiny value so that it stays finite and keeps the order."""
    return np.where(x < _SMALLEST, 2 * np.log(_SMALLEST) - np.log(2 * _SMALLEST - x), np.log(x))
