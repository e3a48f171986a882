"""Our own kernels on one device: whether they can run there, compiling them, and choosing their tiles."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import torch

from litesplit.engine.backends.torch import cuda
from litesplit.engine.backends.torch.tiers.cuda_graph import Action
from litesplit.engine.kernels.launch import Launch
from litesplit.engine.kernels.spec import Tile
from litesplit.engine.requests import Kernels
from litesplit.errors import BadConfiguration

log = logging.getLogger(__name__)
# On older GPUs, Triton cannot multiply int8 matrices.
MIN_CAPABILITY = 8, 0


def unavailable_reason(device: torch.device) -> str | None:
    """Why our own kernels cannot run on that device."""
    if not find_spec("triton"):
        return "Triton is not installed: a CUDA build of torch brings it, as does pip install triton"
    if device.type != "cuda":
        return None if is_interpreted() else "they need an NVIDIA GPU, or TRITON_INTERPRET=1 to run slowly on the CPU"
    if (capability := cuda.capability(device)) < MIN_CAPABILITY:
        return "the GPU has compute capability {}.{}, and they need {}.{}".format(*capability, *MIN_CAPABILITY)
    return None


def is_interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def triton_version() -> str:
    import triton

    return str(triton.__version__)


def are_enabled(choice: Kernels, device: torch.device) -> bool:
    """Whether our own kernels are used on the device. Raises if `triton` is asked for and they cannot run."""
    if choice is Kernels.TORCH or (choice is Kernels.AUTO and device.type != "cuda"):
        return False
    if (reason := unavailable_reason(device)) and choice is Kernels.TRITON:
        raise BadConfiguration(f"--kernels triton cannot be used on {device}, because {reason}. Use --kernels auto.")
    if reason:
        log.warning("Only torch's kernels run on %s and not litesplit's own, because %s", device, reason)
    return not reason


@dataclass(eq=False)
class OwnKernels:
    # Gives the seconds that an action's kernels take on the device. Without it they run in Triton's interpreter.
    timer: Callable[[Action], float] | None = None
    # The card and Triton's version, which a saved tile is valid for.
    conditions: str = ""
    # Where tiles are saved for other processes.
    folder: Path | None = None
    dropped: int = 0
    _tiles: dict[str, str] = field(default_factory=dict)

    def candidates(self, launch: Launch, rows: int) -> Sequence[Tile]:
        """The tiles to time, or only the saved one if there is one."""
        if not self.timer:
            return [launch.kernel.interpreted_tile(rows)]
        tiles, key = list(dict.fromkeys(launch.kernel.tiles())), self._key(launch, rows)
        if key not in self._tiles and self.folder and (self.folder / key).is_file():
            self._tiles[key] = (self.folder / key).read_text(errors="replace")
        return [tile for tile in tiles if repr(tile) == self._tiles.get(key)] or tiles

    def save_tile(self, launch: Launch, rows: int, tile: Tile) -> None:
        key = self._key(launch, rows)
        self._tiles[key] = repr(tile)
        if self.folder:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                (self.folder / key).write_text(repr(tile))
            except OSError as error:
                log.warning(
                    "Tile sizes are remembered in this process only, as %s cannot be written: %s", self.folder, error
                )
                self.folder = None

    def _key(self, launch: Launch, rows: int) -> str:
        return hashlib.sha256(repr((self.conditions, launch, rows)).encode()).hexdigest()

    def compile(self, launches: Iterable[Launch], rows: int) -> None:
        """Compile the launches in several threads. A kernel that fails here raises when it is launched."""
        if self.timer:
            import triton

            with ThreadPoolExecutor(torch.get_num_threads()) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
                for launch in launches:
                    for tile in self.candidates(launch, rows):
                        launch.compile(tile)
