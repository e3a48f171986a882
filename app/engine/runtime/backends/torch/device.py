"""The device that a process computes on."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from weakref import ref

import torch
from cachetools import Cache, LRUCache

from litesplit.engine.options import Kernels, Precision
from litesplit.engine.runtime.backends.torch import cuda
from litesplit.engine.runtime.backends.torch.own_kernels import toolchain
from litesplit.engine.runtime.backends.torch.own_kernels.backlog import Backlog
from litesplit.engine.runtime.backends.torch.tiers.compiling import Compiler
from litesplit.engine.runtime.backends.torch.tiers.cuda_graph import CapturedGraph
from litesplit.errors import BadConfiguration

CACHED_GRAPHS = 128
# On a CPU a batch that outgrows the caches is slower than its rows in turn.
_CPU_BATCH_BYTES = 64 << 20
_CPU = f"a CPU with {torch.backends.cpu.get_cpu_capability()}"


@dataclass(eq=False)
class Device:
    torch_device: torch.device
    graph_api: cuda.GraphApi | None = None
    # How much the intermediates of one mapped call may take.
    batch_bytes: int = _CPU_BATCH_BYTES
    description: str = _CPU
    # By the trace that owns each, and its batch bucket. None where capturing failed.
    graphs: LRUCache[tuple[ref[object], int], CapturedGraph | None] = field(
        default_factory=lambda: LRUCache(CACHED_GRAPHS)
    )
    compiler: Compiler | None = None
    # None where only torch's kernels run.
    kernels: toolchain.OwnKernels | None = None
    # Set where requests do not wait for our own kernels, as someone prepares those between requests.
    backlog: Backlog | None = None
    # Wraps work that later requests reuse, such as tracing, so that the current request's deadline does not end it.
    preparing: Callable[[], AbstractContextManager[None]] = nullcontext
    # Called on each turn of a loop that the host drives, so that a supervisor can tell a long run from a stuck one.
    progress: Callable[[], None] = lambda: None
    # How many workers share its memory.
    sharers: int = 1
    # False in a process of litesplit's own, where nothing else sets torch's modes.
    has_host_program: bool = True

    def __str__(self) -> str:
        return str(self.torch_device)

    def computing(self, precision: Precision) -> AbstractContextManager[None]:
        """Set torch's global modes as the engine needs them, and restore the host program's afterwards."""
        is_cuda = self.torch_device.type == "cuda"
        rounding = cuda.settings(self.torch_device, precision is not Precision.EXACT) if is_cuda else nullcontext()
        return self._without_host_modes(rounding) if self.has_host_program else rounding

    @contextmanager
    def _without_host_modes(self, rounding: AbstractContextManager[None]) -> Iterator[None]:
        kind = self.torch_device.type
        with rounding, ExitStack() as settings:
            if kind != "meta" and torch.is_autocast_enabled(kind):
                settings.enter_context(torch.autocast(kind, enabled=False))
            if torch.is_inference_mode_enabled():
                # Weights and buffers that were made in that mode would fail a later run outside it.
                settings.enter_context(torch.inference_mode(False))
                settings.enter_context(torch.no_grad())
            if torch.get_default_device().type != "cpu":
                settings.enter_context(torch.device("cpu"))
            if (default_dtype := torch.get_default_dtype()) is not torch.float32:
                settings.callback(torch.set_default_dtype, default_dtype)
                torch.set_default_dtype(torch.float32)
            yield

    @property
    def memory(self) -> tuple[int, int]:
        """The bytes that this process holds on a GPU, and that the GPU has."""
        return self.graph_api.memory if self.graph_api else (0, 0)

    @cached_property
    def usable_bytes(self) -> int:
        """This process's share of a GPU's memory, or no limit on any other device."""
        return self.memory[1] // self.sharers or sys.maxsize

    @property
    def pinned_bytes(self) -> int:
        self.drop_orphaned_graphs()
        # `values` would count as a use of each graph.
        return sum(graph.pinned_bytes for key in self.graphs if (graph := Cache.__getitem__(self.graphs, key)))

    def drop_orphaned_graphs(self) -> None:
        """Drop the graphs whose trace is gone, and with them its weights.

        A finaliser cannot do this, as it could run in the middle of an update of the cache.
        """
        for key in [key for key in self.graphs if key[0]() is None]:
            del self.graphs[key]

    def release_memory(self, with_graphs: bool = False) -> None:
        """Free cached memory. The graphs' shared pool shrinks only `with_graphs`, which drops all of them."""
        if self.graph_api:
            self.drop_orphaned_graphs()
            if with_graphs:
                self.graph_api.synchronize()
                self.graphs.clear()
                self.graph_api.release_memory()
                self.graph_api.renew_pool()
            self.graph_api.release_memory()

    def check_health(self) -> None:
        if self.graph_api:
            self.graph_api.synchronize()


def resolve_devices(name: str, kernels: Kernels = Kernels.AUTO) -> list[str]:
    """The devices that `auto`, `cpu`, `cuda` or `cuda:N` stands for. Raises unless each can run those kernels."""
    gpus = [] if name == "cpu" else [f"cuda:{index}" for index in range(cuda.gpu_count())]
    if gpus and cuda.is_started_by_parent():
        raise BadConfiguration(
            "CUDA cannot be used in a forked child once its parent has used it: start the child with "
            "multiprocessing.get_context('spawn'), or load the model there with device='cpu'."
        )
    chosen = gpus if name in ("auto", "cuda") else [gpu for gpu in gpus if gpu == name]
    if not chosen and name.startswith("cuda"):
        raise BadConfiguration(
            f"--device {name} needs that NVIDIA GPU, but torch {torch.__version__} sees {len(gpus)}: "
            "install a CUDA build of torch and its driver, or use --device cpu."
        )
    for device in chosen or ["cpu"] if kernels is Kernels.TRITON else ():
        toolchain.are_enabled(kernels, torch.device(device))
    return chosen or ["cpu"]


def current_device(name: str) -> str:
    """The one device that a name stands for in a program that may have chosen its GPU with `torch.cuda.set_device`."""
    if name not in ("auto", "cuda") and not name.startswith("cuda:"):
        return name
    devices = resolve_devices(name)
    return devices[torch.cuda.current_device()] if len(devices) > 1 else devices[0]


def open_device(name: str, kernels: Kernels = Kernels.AUTO, tile_cache: Path | None = None) -> Device:
    """Open the device of that name, without changing any setting of the process."""
    place = torch.device(name)
    own = toolchain.OwnKernels() if toolchain.are_enabled(kernels, place) else None
    if place.type != "cuda":
        return Device(place, kernels=own)
    graph_api, card = cuda.GraphApi(place), cuda.name(place)
    if own and not toolchain.is_interpreted():
        own = toolchain.OwnKernels(graph_api.seconds, toolchain.conditions_on(card), tile_cache)
    return Device(
        torch_device=place, graph_api=graph_api, batch_bytes=graph_api.memory[1] // 16, description=card, kernels=own
    )
