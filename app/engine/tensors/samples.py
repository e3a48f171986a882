"""Reading a request's inputs as one sample or many."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, TypeVar

import numpy as np

from litesplit.config import Limits
from litesplit.engine.tflite.dtypes import Array, Shape
from litesplit.engine.tflite.graph import Signature, Tensor, TfliteModel
from litesplit.errors import InputMismatch, TooLarge, UnknownSignature

# A NumPy array or a torch tensor.
T = TypeVar("T", bound=Any)


class BatchAxis(Enum):
    """Where a request's samples lie."""

    # There is one sample, in the declared shapes.
    NONE = auto()
    # Along an axis of their own.
    EXTRA = auto()
    # In place of a declared leading 1.
    LEADING = auto()


@dataclass(frozen=True, slots=True)
class Samples(Generic[T]):
    axis: BatchAxis
    count: int
    # Each input with a leading axis of `count`, before its declared shape.
    stacked: dict[str, T]

    @property
    def is_batch(self) -> bool:
        return self.axis is not BatchAxis.NONE

    @property
    def shapes(self) -> dict[str, Shape]:
        """Those of one sample's inputs."""
        return {name: x.shape[1:] for name, x in self.stacked.items()}

    def sample(self, position: int) -> dict[str, T]:
        return {name: x[position, ...] for name, x in self.stacked.items()}

    def as_requested(self, stacked: T) -> T:
        """An output that has a leading axis of `count`, in the form that the inputs came in."""
        if self.axis is BatchAxis.LEADING and stacked.shape[1:2] == (1,):
            return stacked[:, 0, ...]  # type: ignore[no-any-return]
        return stacked if self.is_batch else stacked[0, ...]  # type: ignore[no-any-return]

    def rows(self, start: int, stop: int) -> "Samples[T]":
        return Samples(self.axis, stop - start, {name: x[start:stop] for name, x in self.stacked.items()})


class SignatureInputs:
    """The inputs that one signature takes."""

    def __init__(self, model: TfliteModel, signature: Signature) -> None:
        tensors = model.graphs[signature.subgraph].tensors
        unranked = model.unranked_inputs(signature)
        self.tensors = {name: tensors[index] for name, index in signature.inputs.items()}
        # None for one that takes any shape.
        self.shapes = {name: None if name in unranked else x.declared_shape for name, x in self.tensors.items()}

    def read(self, inputs: Mapping[str, Any], limits: Limits, any_shape: bool = False) -> Samples[Array]:
        """The inputs as samples. Raises unless their names, values and shapes fit."""
        check_input_names(self.tensors, inputs)
        arrays = {name: converted(name, inputs[name], tensor) for name, tensor in self.tensors.items()}
        return read_samples(arrays, {} if any_shape else self.shapes, limits)


def check_stackable(name: str, shapes: Sequence[Shape]) -> None:
    if others := set(shapes) - {shapes[0]}:
        raise InputMismatch(
            f"Output {name!r} has the shape {list(shapes[0])} for one sample and {list(min(others))} for another, "
            "so they cannot be stacked: send the samples in separate requests."
        )


def converted(name: str, given: Any, tensor: Tensor) -> Array:
    """The input as an array of the tensor's type. Floats may be rounded, and no other value may change."""
    dtype = tensor.dtype.numpy
    try:
        # NumPy's own string types would drop trailing zero bytes.
        array = np.asarray(given, object if dtype.kind == "O" else None)
    except ValueError as error:
        raise InputMismatch(f"Input {name!r} is not rectangular: give the lists of each level one length.") from error
    except (TypeError, RuntimeError) as error:
        raise InputMismatch(f"Input {name!r} cannot be read as an array: {str(error).rstrip('.')}.") from error
    if dtype.kind == "O" and all(isinstance(text, str | bytes) for text in array.flat):
        encoded = [text.encode() if isinstance(text, str) else text for text in array.flat]
        return np.array(encoded, object).reshape(array.shape)
    if dtype.kind != "O" and array.dtype == dtype:
        return array
    if dtype.kind != "O" and array.dtype.kind in ("biufc" if dtype.kind == "c" else "biuf"):
        with np.errstate(all="ignore"):
            result = array.astype(dtype)
            kept = np.isfinite(result) == np.isfinite(array) if dtype.kind in "fcV" else result == array
        if kept.all():
            return result
    raise cannot_hold(name, getattr(given, "dtype", array.dtype), tensor)


def cannot_hold(name: str, given: object, tensor: Tensor) -> InputMismatch:
    return InputMismatch(
        f"Input {name!r} holds {given} values that the model's type {tensor.dtype} cannot hold: convert them first."
    )


def fits(shape: Shape, declared: Shape) -> bool:
    return shape == declared or (
        len(shape) == len(declared) and all(d in (n, -1) for n, d in zip(shape, declared, strict=True))
    )


def read_samples(inputs: Mapping[str, T], shapes: Mapping[str, Shape | None], limits: Limits) -> Samples[T]:
    """The inputs as samples, by the first shape rule that fits. An input with no declared shape is taken whole."""
    for name, x in inputs.items():
        if x.shape != shapes.get(name):
            return _by_shape_rules(inputs, shapes, limits)
    return Samples(BatchAxis.NONE, 1, {name: x[None] for name, x in inputs.items()})


def _by_shape_rules(inputs: Mapping[str, T], shapes: Mapping[str, Shape | None], limits: Limits) -> Samples[T]:
    declared = {name: tuple(x.shape) if (shape := shapes.get(name)) is None else shape for name, x in inputs.items()}
    pairs = [(inputs[name].shape, shape) for name, shape in declared.items()]
    if all(fits(*pair) for pair in pairs):
        return Samples(BatchAxis.NONE, 1, {name: x[None] for name, x in inputs.items()})
    lengths = {shape[0] if shape else None for shape, _ in pairs}
    if len(lengths) == 1 and (count := lengths.pop()) is not None:
        if all(fits(shape[1:], wanted) for shape, wanted in pairs):
            return _batch(BatchAxis.EXTRA, dict(inputs), count, limits)
        if all(wanted[:1] == (1,) and fits(shape[1:], wanted[1:]) for shape, wanted in pairs):
            return _batch(BatchAxis.LEADING, {name: x[:, None] for name, x in inputs.items()}, count, limits)
    restored = {name: x if fits(x.shape, declared[name]) else x[None] for name, x in inputs.items()}
    for name, wanted in declared.items():
        if not fits(restored[name].shape, wanted):
            raise InputMismatch(
                f"Input {name!r} has the shape {list(inputs[name].shape)}, but the model takes {list(wanted)}: "
                "send that, or several such samples along a leading axis of the same length in every input."
            )
    return Samples(BatchAxis.NONE, 1, {name: x[None] for name, x in restored.items()})


def _batch(axis: BatchAxis, inputs: dict[str, T], count: int, limits: Limits) -> Samples[T]:
    if count > limits.max_samples:
        raise TooLarge(f"The inputs hold {count:,} samples, past {limits.named('max_samples')}: send fewer at once.")
    if not count:
        raise InputMismatch("The inputs hold 0 samples: send at least one.")
    return Samples(axis, count, inputs)


def check_one_step(samples: Samples[Any]) -> None:
    if samples.is_batch:
        raise InputMismatch("A step of a sequence takes one sample, in the declared shapes: send them one by one.")


def choose_signature(keys: Collection[str], key: str | None) -> str:
    """The key that was asked for, or the model's only one."""
    if key is None and len(keys) == 1:
        return next(iter(keys))
    if key is None or key not in keys:
        found = "none was named" if key is None else f"{str(key)[:80]!r} is not among them"
        raise UnknownSignature(f"The model has the signatures {list(keys)}, and {found}: set signature to one.")
    return key


def check_input_names(wanted: Collection[str], given: Collection[str]) -> None:
    if len(given) != len(wanted) or set(given) != set(wanted):
        came = [str(name)[:80] for name in list(given)[: len(wanted) + 8]]
        raise InputMismatch(
            f"The model takes the inputs {list(wanted)}, but the request has {came}: send each once, by name."
        )
