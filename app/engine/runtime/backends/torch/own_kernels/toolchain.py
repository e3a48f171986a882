"""Our own kernels on one device: whether they can run there, compiling them, and choosing their tiles."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import iter_modules

import torch

from litesplit.engine.options import Kernels
from litesplit.engine.runtime import kernels
from litesplit.engine.runtime.backends.torch import cuda
from litesplit.engine.runtime.backends.torch.own_kernels.crash_marks import CrashMarks
from litesplit.engine.runtime.kernels.launch import Launch
from litesplit.engine.runtime.kernels.spec import Tile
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


def conditions_on(card: str) -> str:
    """All that a binary depends on besides its launch and its tile: the card, Triton's version and our source."""
    source = b"".join(file.read_bytes() for file in sorted(Path(kernels.__file__).parent.rglob("*.py")))
    return f"{card}, {triton_version()}, {hashlib.sha256(source).hexdigest()}"


@cache
def settle_cache_keys() -> None:
    """Give each of our Triton functions the key that it has in every other process, so that all share their binaries.

    A key covers the constants of only those callees that Triton has hashed before, which depends on what ran first.
    So all are hashed again until none changes.
    """
    from triton.runtime.jit import JITCallable

    package = import_module(f"{kernels.__name__}.source")
    modules = (import_module(f"{package.__name__}.{each.name}") for each in iter_modules(package.__path__))
    functions = [value for module in modules for value in vars(module).values() if isinstance(value, JITCallable)]
    keys = None
    while keys != (keys := [function.cache_key for function in functions]):
        for function in functions:
            function.hash = None


def are_enabled(wanted: Kernels, device: torch.device) -> bool:
    """Whether our own kernels are used on the device. Raises if `triton` is asked for and they cannot run."""
    if wanted is Kernels.TORCH or (wanted is Kernels.AUTO and device.type != "cuda"):
        return False
    if (reason := unavailable_reason(device)) and wanted is Kernels.TRITON:
        raise BadConfiguration(f"--kernels triton cannot be used on {device}, because {reason}. Use --kernels auto.")
    if reason:
        log.warning("Only torch's kernels run on %s and not litesplit's own, because %s", device, reason)
    return not reason


@dataclass(eq=False)
class OwnKernels:
    # Gives the seconds that an action's kernels take on the device. Without it they run in Triton's interpreter.
    timer: Callable[[cuda.Action], float] | None = None
    # What a saved tile or a mark is valid for.
    conditions: str = ""
    # Where tiles and marks are saved for other processes.
    folder: Path | None = None
    dropped: int = 0
    # Compiles a binary elsewhere, into Triton's cache. Without it the calling thread waits for the compiler.
    compiler: Callable[[Launch, Tile], Future[None]] | None = None
    # The keys of the binaries that have matched their torch steps.
    matched: set[str] = field(default_factory=set)
    _tiles: dict[str, str] = field(default_factory=dict)
    _compiling: dict[str, Future[None]] = field(default_factory=dict)

    @cached_property
    def marks(self) -> CrashMarks:
        return CrashMarks(self.folder and self.folder / "marks")

    def candidates(self, launch: Launch, rows: int) -> Sequence[Tile]:
        """The tiles to time, or only the saved one if there is one."""
        if not self.timer:
            return [launch.kernel.interpreted_tile(rows)]
        tiles = list(dict.fromkeys(launch.kernel.tiles()))
        key = self.key(launch, rows)
        if key not in self._tiles and self.folder and (self.folder / key).is_file():
            self._tiles[key] = (self.folder / key).read_text(errors="replace")
        return [tile for tile in tiles if repr(tile) == self._tiles.get(key)] or tiles

    def tile_to_check(self, launch: Launch, tile: Tile, rows: int) -> Tile:
        """The tile to check on so many rows, which is the given one if any card takes it.

        Triton's interpreter has no binary to check, and is slow on a tile that was made for fewer rows.
        """
        return tile if self.timer or tile in launch.kernel.tiles() else launch.kernel.interpreted_tile(rows)

    def save_tile(self, launch: Launch, rows: int, tile: Tile) -> None:
        key = self.key(launch, rows)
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

    def key(self, launch: Launch, *details: object) -> str:
        return hashlib.sha256(repr((self.conditions, launch, *details)).encode()).hexdigest()

    def trying(self, launch: Launch, tile: Tile, synchronize: Callable[[], None]) -> AbstractContextManager[None]:
        """Wraps launches of a binary that may yet fault or hang."""
        return self.marks.trying(self.key(launch, tile), synchronize)

    def blame(self, launch: Launch, tiles: Iterable[Tile]) -> str | None:
        """What the launch did to an earlier process with one of those tiles, and how to have it tried again."""
        blame = next(filter(None, (self.marks.blame(self.key(launch, tile)) for tile in tiles)), None)
        return blame and f"{blame} (to try it again, delete tiles/marks in litesplit's cache)"

    def poll(self, launches: Sequence[Launch], rows: int, seconds: float) -> bool:
        """Give the launches to `compiler`, and return whether the first is done in time. Raises if it failed."""
        first, *_ = ([self._submit(launch, tile) for tile in self.candidates(launch, rows)] for launch in launches)
        if wait(first, seconds).not_done:
            return False
        if error := next(filter(None, (future.exception() for future in first)), None):
            # A copy, since the kept error's traceback would keep the caller's model alive.
            raise copy(error)
        return True

    def _submit(self, launch: Launch, tile: Tile) -> Future[None]:
        assert self.compiler
        if (key := self.key(launch, tile)) not in self._compiling:
            self._compiling[key] = self.compiler(launch, tile)
        return self._compiling[key]

    def compile(self, launches: Iterable[Launch], rows: int) -> None:
        """Compile the launches in several threads. A kernel that fails here raises when it is launched."""
        if self.timer:
            import triton

            settle_cache_keys()
            with ThreadPoolExecutor(torch.get_num_threads()) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
                for launch in launches:
                    for tile in self.candidates(launch, rows):
                        launch.compile(tile)
