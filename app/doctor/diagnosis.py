"""All of the doctor's checks. Each has its own process, so one that crashes or hangs is reported like any other."""

import os
from collections.abc import Iterator
from functools import partial

from litesplit.doctor import installation
from litesplit.doctor.installation import Check
from litesplit.doctor.trials import Mismatch, trials
from litesplit.engine.mobile.verify.accelerator.process import Accelerator
from litesplit.engine.options import Kernels
from litesplit.engine.runtime.backends.torch.device import resolve_devices
from litesplit.errors import BadConfiguration, NoVulkan
from litesplit.system.processes import Crashed, isolated

_CHECK_SECONDS = 300


def diagnose(device: str, kernels: Kernels, threads: int) -> Iterator[Check]:
    """Run every check. This process never starts CUDA itself, or its forks could not use it."""
    wants_gpu = device != "cpu" and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    try:
        place = isolated(partial(resolve_devices, device), _CHECK_SECONDS)[0]
    except (BadConfiguration, Crashed) as error:
        place = "cpu"
        yield Check("device", False, str(error))
    try:
        found = isolated(partial(installation.examine, place), _CHECK_SECONDS)
        yield from installation.checks(found, threads, wants_gpu, kernels is not Kernels.TORCH)
    except Exception as error:
        yield Check("installation", False, _error_text(error))
    yield vulkan_check()
    for name, trial in trials(place, kernels, threads).items():
        try:
            yield Check(name, *isolated(trial, _CHECK_SECONDS))
        except Exception as error:
            yield Check(name, False, _error_text(error))


def vulkan_check() -> Check:
    """Whether LiteRT's GPU accelerator works. Only `verify` needs a Vulkan driver, so to have none is no failure."""
    try:
        with Accelerator() as accelerator:
            driver = accelerator.find_driver(_CHECK_SECONDS)
    except NoVulkan as error:
        return Check("vulkan", None, str(error))
    if driver is None:
        return Check("vulkan", False, f"LiteRT's GPU accelerator compiled nothing in {_CHECK_SECONDS} s.")
    return Check("vulkan", True, f"LiteRT's GPU accelerator compiles on {driver}")


def _error_text(error: Exception) -> str:
    if isinstance(error, Crashed):
        return f"The process {error}."
    return str(error) if isinstance(error, Mismatch | BadConfiguration) else f"{type(error).__name__}: {error}"
