"""What a task's module gives for a model whose outputs fit it, and what the tasks share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Any

import numpy as np

from litesplit.engine.tasks.ports import Port, Ports
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tasks.settings import Settings, Task
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import InputMismatch

# One sample's outputs by name, as real numbers.
Outputs = Mapping[str, Array]
# The fields of a `Prediction` that belong to the task.
Fields = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Postprocessor:
    task: Task
    read: Callable[[Outputs, Placement, Settings], Fields]
    # False where the outputs fit the task, and nothing says that it is the model's.
    is_sure: bool = True
    # How many labels it takes: 0 for any number, and None for none.
    classes: int | None = None
    # The settings that `read` looks at, beside the labels.
    uses: Collection[str] = ()
    # What the metadata says, and what the maker's own code assumes where it says nothing.
    stated: Settings = Settings()  # noqa: RUF009
    defaults: Settings = Settings()  # noqa: RUF009
    # The level of the pixels around a letterboxed picture.
    padding: int = 0
    # Raises `InvalidSettings` for settings under which `read` would have to guess.
    check: Callable[[Settings], None] = lambda _: None
    # What the user should know before setting this task, where it is not sure.
    caveat: str = ""
    # The file stores no shape for the outputs, so another postprocessor is found once they have been computed.
    awaits_shapes: bool = False
    # Its boxes are rotated.
    gives_angles: bool = False


def numbers(values: Array, what: str) -> Array:
    """The values. Raises if one is NaN, since dropping it would pass for finding nothing."""
    if values.dtype.kind == "f" and values.size and np.isnan(values.min()):
        raise InputMismatch(
            f"The model gives NaN among its {what} for this input: check the input, which may be silent or blank, "
            "and the settings."
        )
    return values


def stated_settings(labels: Sequence[str], threshold: float | None = None) -> Settings:
    return Settings(labels=labels or None, threshold=threshold if threshold is None or isfinite(threshold) else None)


def labels_of(ports: Ports, port: Port, count: int) -> Sequence[str]:
    """The output's own labels, or else the file's only list, if there is one for each class."""
    for labels in port.metadata.axis_labels, ports.metadata.loose_labels:
        if len(labels) >= count and not any(labels[count:]):
            return labels[:count]
    return ()


def label_at(labels: Sequence[str] | None, index: int) -> str | None:
    return labels[index] or None if labels and 0 <= index < len(labels) else None
