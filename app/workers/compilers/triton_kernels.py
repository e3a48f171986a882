"""Compiling our own kernels in child processes, into Triton's cache on disk, where the worker then finds them.

Threads would not do: Triton's front end is Python, and beside it each of torch's calls would wait for the GIL.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue

from litesplit.engine.runtime.backends.torch import cuda
from litesplit.engine.runtime.backends.torch.device import Device
from litesplit.engine.runtime.backends.torch.own_kernels.backlog import Backlog
from litesplit.engine.runtime.backends.torch.own_kernels.toolchain import settle_cache_keys
from litesplit.engine.runtime.backends.torch.tiers.compiling import CompilingFailed
from litesplit.engine.runtime.kernels.launch import Launch
from litesplit.engine.runtime.kernels.spec import Tile
from litesplit.system.processes import ChildProcess, Crashed

# Each has torch and Triton in memory.
_MAX_CHILDREN = 4
_IDLE_SECONDS = 30
_COMPILE_SECONDS = 300
Compile = Callable[[Launch, Tile], None]


def prepare_in_background(device: Device, cores: int) -> Backlog:
    """Have no request wait for the device's own kernels, and return the backlog that the caller must then work off.

    Triton's interpreter compiles nothing, so there the backlog stays empty.
    """
    backlog = Backlog()
    if (kernels := device.kernels) and kernels.timer:
        device.backlog = backlog
        if not kernels.compiler:
            kernels.compiler = KernelCompiler(partial(compile_for, cuda.capability(device.torch_device)), cores)
    return backlog


def compile_for(capability: tuple[int, int], launch: Launch, tile: Tile) -> None:
    """Compile for a card of that capability without starting CUDA, whose context would take some of its memory."""
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    settle_cache_keys()
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda _: 0
    driver.get_device_capability = lambda _: capability
    triton.runtime.driver.set_active(driver)
    binary = launch.compile(tile)
    # Triton 3.6 builds a launcher for each signature with the C compiler, and caches that too.
    driver.launcher_cls(binary.src, binary.metadata)


def _compile_into(cache: str, compile_one: Compile, launch: Launch, tile: Tile) -> None:
    import triton

    triton.knobs.cache.dir = cache
    try:
        compile_one(launch, tile)
    except Exception as error:
        # Not all of Triton's errors survive pickling.
        raise CompilingFailed(str(error) or repr(error)) from None


class KernelCompiler:
    """Compiles launches in the background. Each thread has a child, which starts on demand and is ended when idle."""

    def __init__(self, compile_one: Compile, cores: int) -> None:
        from triton.runtime.cache import triton_key

        # Hashes all of Triton, which would otherwise hold up the requests behind the first launch.
        triton_key()
        # Otherwise this process might look for a binary under another key than the child's.
        settle_cache_keys()
        self.compile_one = compile_one
        self._jobs: SimpleQueue[tuple[Future[None], Callable[[], None]]] = SimpleQueue()
        # One core is left for serving. An executor's threads would keep a failing worker alive until all is compiled.
        for _ in range(min(max(cores - 1, 1), _MAX_CHILDREN)):
            threading.Thread(target=self._work, name="kernel-compiler", daemon=True).start()

    def __call__(self, launch: Launch, tile: Tile) -> Future[None]:
        import triton

        future: Future[None] = Future()
        # torch's compiler may move the cache at any time.
        self._jobs.put((future, partial(_compile_into, triton.knobs.cache.dir, self.compile_one, launch, tile)))
        return future

    def _work(self) -> None:
        child = ChildProcess(__name__, reuse=True)
        while True:
            try:
                future, job = self._jobs.get(timeout=_IDLE_SECONDS)
            except Empty:
                child.close()
                continue
            try:
                future.set_result(child.run(job, _COMPILE_SECONDS))
            except Crashed as crash:
                future.set_exception(CompilingFailed(f"the compiler {crash}"))
            except Exception as error:
                future.set_exception(error)
