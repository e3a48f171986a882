"""The device that a process computes on."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch

from app.engine.precision import Precision
from app.engine.runtime import cuda
from app.engine.runtime.compiling import Compiler
from app.engine.runtime.lru import Lru
from app.engine.runtime.staging import Captured, Replayer
from app.errors import BadConfiguration
from app.heap import keep_freed_memory

CACHED_GRAPHS = 128
# On a CPU a batch that outgrows the caches is slower than its rows in turn.
_CPU_BATCH_BYTES = 64 << 20
_CPU = f"a CPU with {torch.backends.cpu.get_cpu_capability()}"


@dataclass(eq=False)
class Device:
    torch_device: torch.device
    replayer: Replayer | None = None
    # How much the intermediates of one mapped call may take.
    batch_bytes: int = _CPU_BATCH_BYTES
    description: str = _CPU
    graphs: Lru[tuple[Hashable, int], Captured | None] = field(default_factory=lambda: Lru(CACHED_GRAPHS))
    compiler: Compiler | None = None
    # Entered for work that serves later requests too, which the deadline of the one at hand should not cut short.
    preparing: Callable[[], AbstractContextManager[None]] = nullcontext

    def __str__(self) -> str:
        return str(self.torch_device)

    def select(self, precision: Precision) -> None:
        if self.torch_device.type == "cuda":
            cuda.allow_tf32(precision is not Precision.EXACT)

    @property
    def memory(self) -> tuple[int, int]:
        """The bytes that torch holds on a GPU, and that the GPU has."""
        gpu = self.replayer
        return (gpu.used_bytes, gpu.memory_bytes) if isinstance(gpu, cuda.CudaReplayer) else (0, 0)

    def check_health(self) -> None:
        if isinstance(self.replayer, cuda.CudaReplayer):
            self.replayer.synchronize()


def resolve_devices(name: str) -> list[str]:
    """The devices that `auto`, `cpu`, `cuda` or `cuda:N` stands for on this machine."""
    gpus = [] if name == "cpu" else [f"cuda:{index}" for index in range(cuda.gpu_count())]
    chosen = gpus if name in ("auto", "cuda") else [gpu for gpu in gpus if gpu == name]
    if not chosen and name.startswith("cuda"):
        raise BadConfiguration(
            f"--device {name} needs that NVIDIA GPU, but torch {torch.__version__} sees {len(gpus)}: "
            "install a CUDA build of torch and its driver, or use --device cpu."
        )
    return chosen or ["cpu"]


def open_device(name: str, threads: int | None = None) -> Device:
    keep_freed_memory()
    if threads:
        torch.set_num_threads(threads)
    if not name.startswith("cuda"):
        return Device(torch.device(name))
    replayer = cuda.CudaReplayer(torch.device(name))
    return Device(replayer.device, replayer, replayer.memory_bytes // 16, replayer.name)
