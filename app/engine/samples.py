"""Reading a request's shapes as one sample or many, and putting the samples' outputs together again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from litesplit.config import Limits
from litesplit.engine.dtypes import Array, Shape
from litesplit.errors import InputMismatch, TooLarge


class Reading(Enum):
    AS_DECLARED = auto()
    # The samples lie along an axis of their own.
    EXTRA_AXIS = auto()
    # The samples stand in place of a declared leading 1.
    LEADING_AXIS = auto()


@dataclass(frozen=True, slots=True)
class Samples:
    reading: Reading
    rows: Sequence[Mapping[str, Array]]

    @property
    def is_batch(self) -> bool:
        return self.reading is not Reading.AS_DECLARED

    def join(self, name: str, outputs: Sequence[Array]) -> Array:
        if self.reading is Reading.AS_DECLARED:
            return outputs[0]
        shape = outputs[0].shape
        if others := {output.shape for output in outputs} - {shape}:
            raise InputMismatch(
                f"Output {name!r} has the shape {list(shape)} for one sample and {list(min(others))} for another, "
                "so they cannot be stacked: send the samples in separate requests."
            )
        return (
            np.concatenate(outputs) if self.reading is Reading.LEADING_AXIS and shape[:1] == (1,) else np.stack(outputs)
        )


def fits(shape: Shape, declared: Shape) -> bool:
    return shape == declared or (
        len(shape) == len(declared) and all(d in (n, -1) for n, d in zip(shape, declared, strict=True))
    )


def read_samples(inputs: Mapping[str, Array], declared: Mapping[str, Shape], limits: Limits) -> Samples:
    """By the first rule that fits."""
    pairs = [(inputs[name].shape, shape) for name, shape in declared.items()]
    if all(fits(*pair) for pair in pairs):
        return Samples(Reading.AS_DECLARED, [inputs])
    lengths = {shape[0] if shape else None for shape, _ in pairs}
    if len(lengths) == 1 and (count := lengths.pop()) is not None:
        if all(fits(shape[1:], wanted) for shape, wanted in pairs):
            return _split(Reading.EXTRA_AXIS, inputs, count, limits)
        if all(wanted[:1] == (1,) and fits(shape[1:], wanted[1:]) for shape, wanted in pairs):
            return _split(Reading.LEADING_AXIS, {name: array[:, None] for name, array in inputs.items()}, count, limits)
    restored = {name: x if fits(x.shape, declared[name]) else x[None] for name, x in inputs.items()}
    for name, wanted in declared.items():
        if not fits(restored[name].shape, wanted):
            raise InputMismatch(
                f"Input {name!r} has the shape {list(inputs[name].shape)}, but the model takes {list(wanted)}: "
                "send that, or several such samples along a leading axis of the same length in every input."
            )
    return Samples(Reading.AS_DECLARED, [restored])


def _split(reading: Reading, inputs: Mapping[str, Array], count: int, limits: Limits) -> Samples:
    if count > limits.max_samples:
        raise TooLarge(f"The inputs hold {count:,} samples, past {limits.named('max_samples')}: send fewer at once.")
    if not count:
        raise InputMismatch("The inputs hold 0 samples: send at least one.")
    return Samples(reading, [{name: array[row, ...] for name, array in inputs.items()} for row in range(count)])
