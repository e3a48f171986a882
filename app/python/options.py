"""A Python caller's arguments, checked as the routes check theirs."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar

from litesplit.config import DEVICE_PATTERN, Limits, tile_cache
from litesplit.engine.media.formats import readable
from litesplit.engine.options import Kernels, Precision, RunOptions, TargetName, TargetOptions, default_target
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.tasks.setting_files import SETTING_FILES
from litesplit.engine.tasks.settings import Settings
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.errors import BadConfiguration, FallbackWarning, MalformedRequest
from litesplit.system.gpu_driver import has_nvidia_driver

if TYPE_CHECKING:
    from litesplit.engine.runtime.runner import ModelRunner

E = TypeVar("E", bound=StrEnum)


def member(kind: type[E], argument: str, value: str) -> E:
    if value not in list(kind):
        raise MalformedRequest(f"{argument} is {value!r}: set it to one of {', '.join(kind)}.")
    return kind(value)


def target_options_of(
    target: str, max_delegated_partitions: int | None = None, allow_quant_ops: bool | None = None, opencl: bool = True
) -> TargetOptions:
    if not isinstance(max_delegated_partitions, int | None) or (max_delegated_partitions or 0) < 0:
        raise MalformedRequest(
            f"max_delegated_partitions is {max_delegated_partitions!r}: give a count, or 0 for no limit."
        )
    name = member(TargetName, "target", target).value
    return TargetOptions(name, max_delegated_partitions, allow_quant_ops=allow_quant_ops, opencl=opencl)


def precision_of(precision: str | None) -> Precision | None:
    return None if precision is None else member(Precision, "precision", precision)


class SettingArguments(TypedDict, total=False):
    """The settings of a prediction. One that is left out, or None, is the model's own."""

    task: str | None
    top_k: int | None
    threshold: float | None
    iou: float | None
    labels: Sequence[str] | str | os.PathLike[str] | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    resize: str | None
    antialias: bool | None
    half_pixel: bool | None
    sample_rate: int | None
    hop: float | None
    scores: str | None
    white: float | None
    anchors: int | Sequence[int] | None
    vocabulary: Sequence[str] | str | os.PathLike[str] | None
    lines: bool | None
    track: bool | None


def settings_of(arguments: SettingArguments) -> Settings:
    """`Settings` checks each, and converts it to its own type."""
    given: dict[str, Any] = dict(arguments)
    return Settings(**given | {name: _listed_in(name, given.get(name)) for name in SETTING_FILES})


def _listed_in(setting: str, given: Any) -> Any:
    """The labels or the vocabulary themselves, where they are given as a file's path or bytes."""
    if isinstance(given, str | os.PathLike):
        with readable(str(given)):
            given = Path(given).expanduser().read_bytes()
    return _parsed(setting, given) if isinstance(given, bytes) else given


# A caller gives the same file with each input, and reading it takes longer than a small model's run.
@lru_cache(4)
def _parsed(setting: str, content: bytes) -> tuple[str, ...]:
    return tuple(SETTING_FILES[setting](content))


def library_limits() -> Limits:
    """What bounds one request to a server does not bound a program's own arrays."""
    return replace(Limits.from_environment(), max_samples=2**62)


@dataclass(frozen=True, slots=True)
class RunnerSettings:
    """Where and how a model computes."""

    device: str
    kernels: Kernels
    threads: int
    strict: bool

    @classmethod
    def checked(cls, device: object, kernels: str, threads: int, strict: bool) -> Self:
        """`device` may be a `torch.device`."""
        if not re.fullmatch(DEVICE_PATTERN, str(device)):
            raise BadConfiguration(f"device is {device!r}: set it to auto, cpu, cuda or cuda:N.")
        if not isinstance(threads, int) or threads < 1:
            raise BadConfiguration(f"threads is {threads!r}: set it to 1 or more.")
        return cls(str(device), member(Kernels, "kernels", kernels), threads, strict)

    @property
    def has_gpu(self) -> bool:
        """Whether the device is a GPU. It asks the driver first, so that a machine without one never imports torch."""
        if self.device != "auto":
            return self.device != "cpu"
        if not has_nvidia_driver():
            return False
        from litesplit.engine.runtime.backends.torch.device import current_device

        return current_device(self.device) != "cpu"

    def with_default_target(self, options: RunOptions) -> RunOptions:
        target = default_target(self.has_gpu, options.precision, self.kernels)
        return replace(options, target_options=options.target_options._replace(target=target.value))

    def runners(self) -> Callable[[TfliteModel], "ModelRunner"]:
        """Opens the device, which imports torch, and gives what makes a model's runner there."""
        from litesplit.engine.runtime.backends.torch.device import current_device, open_device
        from litesplit.engine.runtime.runner import ModelRunner

        device = open_device(current_device(self.device), self.kernels, tile_cache())
        return partial(ModelRunner, device=device, threads=self.threads, limits=library_limits(), strict=self.strict)


def warn_of_fallbacks(partitions: Sequence[PartitionRun], stacklevel: int) -> None:
    for partition in partitions:
        if partition.note:
            warnings.warn(partition.note, FallbackWarning, stacklevel=stacklevel + 1)
