"""What a caller chooses about a run. Plain data, which crosses between processes."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from litesplit.engine.precision import Precision


class TargetName(StrEnum):
    TORCH = "torch"
    LITERT_GPU = "litert-gpu"
    GPU_CLASSIC = "gpu-classic"
    CPU = "cpu"
    AUTO = "auto"


class Kernels(StrEnum):
    """Whose kernels compute what runs on torch's device: torch's alone, or ours in Triton where there is one."""

    AUTO = "auto"
    TORCH = "torch"
    TRITON = "triton"


class Choice(NamedTuple):
    """A target and its settings. None takes the target's default."""

    target: str = TargetName.TORCH
    max_delegated_partitions: int | None = None
    allow_quant_ops: bool | None = None
    opencl: bool = True

    @property
    def default_precision(self) -> Precision:
        return Precision.FAST if self.target in ("cpu", "auto") else Precision.EXACT


@dataclass(frozen=True, slots=True)
class RunOptions:
    # None for the model's only one.
    signature: str | None = None
    choice: Choice = Choice()  # noqa: RUF009
    # None for the target's default.
    precision: Precision | None = None
    # The inputs are one sample whatever their shapes, as after LiteRT's `resize_tensor_input`.
    any_shape: bool = False


class File(NamedTuple):
    name: str
    content: bytes


class Files(NamedTuple):
    """One input, as files that are still to be decoded. Each gives one sample or more."""

    files: Sequence[File]
    # In place of the model's metadata: a pixel p, from 0 to 255, becomes (p - mean) / std.
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    sample_rate: int = 0
