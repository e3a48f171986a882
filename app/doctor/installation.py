"""The card, its driver and the libraries, and whether they fit one another."""

import os
import platform
import re
import shutil
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec

import torch

from litesplit import __version__
from litesplit.engine.runtime.backends.torch import cuda
from litesplit.engine.runtime.backends.torch.own_kernels import toolchain
from litesplit.system.processes import TimedOut, run_program
from litesplit.system.threads import usable_cores

# By CUDA's major version, the first Linux driver that runs it.
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
# With a card that has failed, nvidia-smi may never answer.
_DRIVER_SECONDS = 60
_NO_GPU = "No NVIDIA GPU is in use."


@dataclass(frozen=True, slots=True)
class Check:
    """One line of the doctor's report."""

    name: str
    # None where it cannot be tried on this machine.
    ok: bool | None
    detail: str


@dataclass(frozen=True, slots=True)
class Installation:
    # As the driver lists them, whether or not torch can use them.
    cards: tuple[str, ...]
    driver: str | None
    driver_error: str | None
    torch_version: str
    # The CUDA version that torch was built for, or None for a CPU build.
    cuda_version: str | None
    # The name and the compute capability of the GPU that torch would compute on.
    gpu: tuple[str, tuple[int, int]] | None
    # Why torch cannot start CUDA, where it was built with it.
    cuda_error: str | None
    triton_version: str | None
    has_c_compiler: bool


def examine(device: str) -> Installation:
    """What is installed. This starts CUDA. `device` is the one in use, or `cpu`."""
    cards, driver, driver_error = _ask_driver()
    place = torch.device(device)
    return Installation(
        cards=cards,
        driver=driver,
        driver_error=driver_error,
        torch_version=str(torch.__version__),
        cuda_version=torch.version.cuda,
        gpu=(cuda.name(place), cuda.capability(place)) if place.type == "cuda" else None,
        cuda_error=cuda.start_error() if torch.version.cuda else None,
        triton_version=toolchain.triton_version() if find_spec("triton") else None,
        has_c_compiler=any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))),
    )


def _ask_driver() -> tuple[tuple[str, ...], str | None, str | None]:
    if not shutil.which("nvidia-smi"):
        return (), None, None
    command = ["nvidia-smi", "--query-gpu=driver_version,name,memory.total", "--format=csv,noheader"]
    try:
        status, output = run_program(command, _DRIVER_SECONDS)
    except TimedOut as late:
        return (), None, f"it {late}"
    # Warnings come among the rows.
    rows = re.findall(r"^([\d.]+), (.+)", output, re.MULTILINE)
    if status or not rows:
        return (), None, " ".join(output.split()) or "it lists no GPU"
    return tuple(card for _, card in rows), rows[0][0], None


def checks(found: Installation, threads: int, wants_gpu: bool, wants_kernels: bool) -> list[Check]:
    software = f"{__version__}, LiteRT {version('ai-edge-litert')}, Python {platform.python_version()}"
    cpu = f"{usable_cores()} usable core(s), {threads} thread(s), {torch.backends.cpu.get_cpu_capability()}"
    return [
        Check("litesplit", True, f"{software}, {platform.platform()}"),
        Check("cpu", True, cpu),
        _driver(found, wants_gpu),
        _gpu(found),
        _torch(found, wants_gpu),
        _triton(found, wants_kernels),
    ]


def _driver(found: Installation, wants_gpu: bool) -> Check:
    if found.driver_error:
        return Check("driver", False if wants_gpu else None, f"nvidia-smi failed: {found.driver_error}")
    return Check("driver", True if found.driver else None, found.driver or "There is no nvidia-smi to ask.")


def _gpu(found: Installation) -> Check:
    if found.gpu:
        name, (major, minor) = found.gpu
        return Check("gpu", True, f"{name}, compute capability {major}.{minor}")
    return Check("gpu", None, f"{_NO_GPU} The driver lists: {'; '.join(found.cards) or 'none'}.")


def _torch(found: Installation, wants_gpu: bool) -> Check:
    build = f"{found.torch_version}, built {f'for CUDA {found.cuda_version}' if found.cuda_version else 'without CUDA'}"
    if found.gpu or not (wants_gpu and found.driver):
        return Check("torch", True, build)
    if not found.cuda_version:
        return Check("torch", False, f"{build}, so it cannot use the GPU: install a CUDA build of torch.")
    major = int(found.cuda_version.partition(".")[0])
    if int(found.driver.partition(".")[0]) < (needed := _FIRST_DRIVER.get(major, 0)):
        remedy = "update the driver, or install a build of torch for an older CUDA (see pytorch.org/get-started)"
        return Check(
            "torch", False, f"{build}, needs a CUDA {major} driver, {needed} or later, not {found.driver}: {remedy}."
        )
    return Check("torch", False, f"{build}, cannot use the GPU: {found.cuda_error or 'it sees none'}")


def _triton(found: Installation, wants_kernels: bool) -> Check:
    installed = found.triton_version or "Not installed"
    if not found.gpu or not wants_kernels:
        return Check("triton", True if found.triton_version else None, f"{installed}, and not needed here")
    if found.gpu[1] < toolchain.MIN_CAPABILITY:
        return Check(
            "triton", None, f"{installed}. The GPU is older than compute capability 8.0, so torch's kernels run."
        )
    if not found.triton_version:
        return Check("triton", False, "Not installed, so only torch's kernels run: a CUDA build of torch brings it.")
    if not found.has_c_compiler:
        return Check("triton", False, f"{installed}, which needs a C compiler: install gcc and Python's headers.")
    return Check("triton", True, installed)
