"""What a caller chooses about a run. Plain data, which crosses between processes."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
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


class PhonePrecision(StrEnum):
    """What a phone's GPU computes in."""

    EXACT = "exact"
    FP16 = "fp16"


class FixTarget(StrEnum):
    ML_DRIFT = "ml-drift"
    LITERT_GPU = "litert-gpu"


class Kernels(StrEnum):
    """Whose kernels compute what runs on torch's device: torch's alone, or ours in Triton where there is one."""

    AUTO = "auto"
    TORCH = "torch"
    TRITON = "triton"


def default_target(has_gpu: bool, precision: str | None = None, kernels: str = Kernels.AUTO) -> TargetName:
    """The target of what computes, where none is given. `fp16` and `triton` mean something only on torch."""
    needs_torch = precision == Precision.FP16 or kernels == Kernels.TRITON
    return TargetName.TORCH if has_gpu or needs_torch else TargetName.AUTO


def prefers_torch(target: str, has_gpu: Callable[[], bool]) -> bool:
    """Whether a small model is expected to run on torch, which on a CPU is no match for XNNPACK."""
    return target != TargetName.CPU and (target != TargetName.AUTO or has_gpu())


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


@dataclass(frozen=True, slots=True)
class PartitionSettings:
    # 0 means no limit.
    max_delegated_partitions: int
    allow_quant_ops: bool
    opencl: bool = True
