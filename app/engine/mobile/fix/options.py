"""What a caller asks of `fix`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from litesplit.engine.tflite.dtypes import Shape


@dataclass(frozen=True, slots=True, kw_only=True)
class FixOptions:
    target: str
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    allow_io_changes: bool = False
    # Whether to run the result on the real accelerator, where there is a driver.
    on_accelerator: bool = True
