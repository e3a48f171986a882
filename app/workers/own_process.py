"""Settings for a process that is litesplit's alone: a worker, a command or a benchmark. The library sets none."""

from pathlib import Path

import torch

from litesplit.engine.backends.torch.device import Device, open_device
from litesplit.engine.requests import Kernels
from litesplit.heap import keep_freed_memory


def open_own_device(name: str, threads: int, kernels: Kernels = Kernels.AUTO, tile_cache: Path | None = None) -> Device:
    """Also sets torch's thread count, the current GPU, and how malloc keeps memory."""
    keep_freed_memory()
    torch.set_num_threads(threads)
    if (place := torch.device(name)).type == "cuda":
        torch.cuda.set_device(place)
    return open_device(name, kernels, tile_cache)
