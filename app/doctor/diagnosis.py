"""All of the doctor's checks. Each runs in a fork, so that one which crashes or hangs is reported like any other."""

import os
from collections.abc import Callable, Iterator
from functools import partial

from litesplit.doctor import installation
from litesplit.doctor.check import Check
from litesplit.doctor.trials import Mismatch, Outcome, trials
from litesplit.engine.backends.torch.device import resolve_devices
from litesplit.engine.requests import Kernels
from litesplit.errors import BadConfiguration
from litesplit.workers.processes import Crashed, isolated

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
    for name, trial in trials(place, kernels, threads).items():
        try:
            yield Check(name, *isolated(partial(_outcome, trial), _CHECK_SECONDS))
        except Crashed as error:
            yield Check(name, False, _error_text(error))


def _outcome(trial: Callable[[], Outcome]) -> Outcome:
    """Run the trial, and return any exception as text, since not every library's exception survives pickling."""
    try:
        return trial()
    except Exception as error:
        return False, _error_text(error)


def _error_text(error: Exception) -> str:
    if isinstance(error, Crashed):
        return f"The process {error}."
    return str(error) if isinstance(error, Mismatch | BadConfiguration) else f"{type(error).__name__}: {error}"
