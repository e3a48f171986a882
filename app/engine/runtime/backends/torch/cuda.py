"""The only code that calls `torch.cuda`."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from litesplit.engine.tflite.dtypes import Array

Action = Callable[[], object]
# Pinned bytes on the host, and where among a graph's packed inputs they belong.
Upload = tuple[torch.Tensor, slice]
_WARM_UP_RUNS = 2
_TIMED_RUNS, _TIMED_ROUNDS = 8, 3
# About a millisecond, in which the host queues the launches that are timed.
_HEAD_START_CYCLES = 2_000_000


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def is_started_by_parent() -> bool:
    """Whether this is a forked child of a process that used CUDA, which then refuses the child."""
    return bool(torch.cuda._is_in_bad_fork())


def start_error() -> str | None:
    """Why CUDA does not start, in torch's words."""
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@contextmanager
def settings(device: torch.device, allows_tf32: bool) -> Iterator[None]:
    """Make the device current and set its rounding modes, then restore the process's own settings.

    The modes take effect on kernels as those are launched or captured. By default cuDNN would round float32 to 10 bits.
    """
    conv: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    matmul = torch.backends.cuda.matmul
    mode = "tf32" if allows_tf32 else "ieee"
    before = conv.fp32_precision, matmul.fp32_precision, matmul.allow_fp16_reduced_precision_reduction
    conv.fp32_precision, matmul.fp32_precision, matmul.allow_fp16_reduced_precision_reduction = mode, mode, False
    try:
        with torch.cuda.device(device):
            yield
    finally:
        conv.fp32_precision, matmul.fp32_precision, matmul.allow_fp16_reduced_precision_reduction = before


@dataclass(frozen=True, slots=True)
class TransferBuffers:
    """The buffers that one batch holds while it is in flight, so that the next can be copied meanwhile."""

    host_in: torch.Tensor
    device_in: torch.Tensor
    host_out: torch.Tensor


class GraphApi:
    """The CUDA calls that capture and replay need. Tests without a GPU use a stand-in."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._uploads, self._captures = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._failed_graphs: list[torch.cuda.CUDAGraph] = []
        self.renew_pool()

    def renew_pool(self) -> None:
        """Start a new memory pool. The old one is freed with the last graph that was captured in it."""
        # Graphs can share their working memory because they run in one stream and keep no results in it.
        self._pool = torch.cuda.graph_pool_handle()
        # torch frees a pool with its last graph and then rejects its handle, so one graph is kept alive.
        with torch.cuda.device(self.device):
            self._keepalive_graph = self._capture(torch.cuda.CUDAGraph(), self._allocate_scalar)

    def _allocate_scalar(self) -> None:
        torch.ones(1, device=self.device)

    @property
    def memory(self) -> tuple[int, int]:
        """The bytes that this process has reserved, and the GPU's. A pool is not allocated between replays."""
        return torch.cuda.memory_reserved(self.device), torch.cuda.get_device_properties(self.device).total_memory

    def release_memory(self) -> None:
        """Give back what the allocators of GPU and pinned memory keep for later."""
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()

    def synchronize(self) -> None:
        """Raises if an earlier kernel has poisoned the context."""
        torch.cuda.synchronize(self.device)

    def seconds(self, work: Action) -> float:
        """The device time of the work. A sleep comes first, since a launch can take longer than its kernel."""
        work()
        rounds = []
        for _ in range(_TIMED_ROUNDS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(_HEAD_START_CYCLES)
            start.record()
            for _ in range(_TIMED_RUNS):
                work()
            end.record()
            end.synchronize()
            rounds.append(start.elapsed_time(end))
        return float(min(rounds)) / 1000 / _TIMED_RUNS

    def host_bytes(self, size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.uint8, pin_memory=True)

    def pin(self, memory: Array) -> None:
        """Pin a mapping for as long as the array or a view of it lives. Raises `RuntimeError` if the driver refuses."""
        runtime = torch.cuda.cudart()
        address = memory.ctypes.data
        if status := int(runtime.cudaHostRegister(address, memory.nbytes, 0)):
            # The error stays until a launch asks for it, and would fail that one.
            with suppress(RuntimeError):
                self._allocate_scalar()
            raise RuntimeError(f"cudaHostRegister gave the error {status}")
        # The finaliser holds the mapping, which must outlast its registration.
        weakref.finalize(memory, lambda _: runtime.cudaHostUnregister(address), memory.base).atexit = False

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.is_pinned()

    def capture(self, work: Action) -> Action:
        graph = torch.cuda.CUDAGraph()
        try:
            return self._capture(graph, work)
        except RuntimeError as error:
            # A new pool costs memory, and running out of that leaves the old one as it was.
            if self._stop_allocating(graph) or not isinstance(error, torch.OutOfMemoryError):
                # Its first capture also takes torch's random generator out of the failed one.
                self.renew_pool()
            raise

    def _stop_allocating(self, failed: torch.cuda.CUDAGraph) -> bool:
        """End a failed capture's use of the pool, and return whether torch had not, as 2.11 does not (pytorch#180395).

        Until then the allocator frees no cached memory. The allocator of pinned memory has no such call: it goes on
        refusing that pool, and asking the failed graph about each stream, so that graph must never be freed.
        """
        index = torch.cuda.current_device()
        try:
            torch._C._cuda_endAllocateToPool(index, self._pool)
        except RuntimeError as error:
            if "not currently recording" not in str(error):
                raise
            return False
        torch._C._cuda_releasePool(index, self._pool)
        self._failed_graphs.append(failed)
        return True

    def _capture(self, graph: torch.cuda.CUDAGraph, work: Action) -> Action:
        self.synchronize()
        with torch.cuda.stream(self._captures):
            for _ in range(_WARM_UP_RUNS):
                work()
        serving = torch.cuda.current_stream()
        # cuBLAS keeps one workspace for each stream, which torch frees with any graph of that stream. Cleared before
        # and after, it is allocated within the capture, and so belongs to the pool (pytorch#193402).
        torch._C._cuda_clearCublasWorkspaces()
        try:
            with torch.cuda.graph(graph, pool=self._pool, stream=self._captures, capture_error_mode="thread_local"):
                work()
        finally:
            # A capture that fails does not switch back.
            torch.cuda.set_stream(serving)
            torch._C._cuda_clearCublasWorkspaces()
        return graph.replay

    def submit(
        self,
        buffers: TransferBuffers,
        uploads: Sequence[Upload],
        static_in: torch.Tensor,
        replay: Action,
        static_out: torch.Tensor,
    ) -> Action:
        """Queue the uploads, the replay and the download, and return a function that waits for them."""
        serving = torch.cuda.current_stream()
        if serving.query():
            for source, place in uploads:
                static_in[place].copy_(source, non_blocking=True)
        else:
            with torch.cuda.stream(self._uploads):
                for source, place in uploads:
                    buffers.device_in[place].copy_(source, non_blocking=True)
            serving.wait_stream(self._uploads)
            static_in.copy_(buffers.device_in)
        replay()
        buffers.host_out.copy_(static_out, non_blocking=True)
        wait: Action = serving.record_event().synchronize
        return wait

    def upload_bytes(self, size: int) -> torch.Tensor:
        """Device memory for the upload stream. The serving stream's could still be in use by its queued kernels."""
        with torch.cuda.stream(self._uploads):
            return torch.zeros(size, dtype=torch.uint8, device=self.device)
