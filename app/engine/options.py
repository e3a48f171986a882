"""What a caller chooses about a run. Plain data, which crosses between processes."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple


class Precision(StrEnum):
    EXACT = "exact"
    FAST = "fast"
    FP16 = "fp16"


class TargetName(StrEnum):
    TORCH = "torch"
    ML_DRIFT = "ml-drift"
    LITERT_GPU = "litert-gpu"
    GPU_CLASSIC = "gpu-classic"
    CPU = "cpu"
    AUTO = "auto"


class FixTarget(StrEnum):
    ML_DRIFT = "ml-drift"
    LITERT_GPU = "litert-gpu"


class Kernels(StrEnum):
    """Whose kernels compute what runs on torch's device: torch's alone, or ours in Triton where there is one."""

    AUTO = "auto"
    TORCH = "torch"
    TRITON = "triton"


class Resize(StrEnum):
    """How a picture is fitted to an input of other proportions: distorted, padded, or cut to its centre."""

    STRETCH = "stretch"
    LETTERBOX = "letterbox"
    CROP = "crop"


class TargetOptions(NamedTuple):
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
    target_options: TargetOptions = TargetOptions()  # noqa: RUF009
    # None for the target's default.
    precision: Precision | None = None
    # The inputs are one sample whatever their shapes, as after LiteRT's `resize_tensor_input`.
    any_shape: bool = False


class File(NamedTuple):
    name: str
    content: bytes


class FileOnDisk(NamedTuple):
    """A file that is read as it is decoded, since it may be larger than memory."""

    name: str
    content: Path


class Files(NamedTuple):
    """One input, as files that are still to be decoded. Each gives one sample or more."""

    files: Sequence[File]
    # In place of the model's metadata: a pixel p, from 0 to 255, becomes (p - mean) / std.
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    sample_rate: int = 0
    # Seconds from the start of one window of a recording to that of the next. With 0, each starts where one ends.
    hop: float = 0
    resize: Resize = Resize.STRETCH
    antialias: bool = True


@dataclass(frozen=True, slots=True)
class PartitionSettings:
    # 0 means no limit.
    max_delegated_partitions: int
    allow_quant_ops: bool
    opencl: bool = True
