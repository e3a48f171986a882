"""Settings for a process that is litesplit's alone: a worker, a command or a benchmark. The library sets none."""

import logging
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from litesplit.engine.options import Kernels
from litesplit.system.heap import keep_freed_memory

if TYPE_CHECKING:
    from litesplit.engine.runtime.backends.torch.device import Device


def set_up_own_process() -> None:
    """Set how malloc keeps memory, and Pillow's limit."""
    # `Limits.max_image_pixels` takes its place.
    Image.MAX_IMAGE_PIXELS = None
    warnings.filterwarnings("ignore", module=r"PIL\.")
    # It logs each odd tag of a file that it then reads, or raises for.
    logging.getLogger("tifffile").disabled = True
    keep_freed_memory()


def open_own_device(
    name: str, threads: int, kernels: Kernels = Kernels.AUTO, tile_cache: Path | None = None
) -> "Device":
    """Set the process up, with torch's thread count and the current GPU too, and open the device."""
    # A decoder has no use for torch.
    import torch

    from litesplit.engine.runtime.backends.torch.device import open_device

    set_up_own_process()
    torch.set_num_threads(threads)
    if (place := torch.device(name)).type == "cuda":
        torch.cuda.set_device(place)
    device = open_device(name, kernels, tile_cache)
    device.has_host_program = False
    return device
