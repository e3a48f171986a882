"""Stand-ins for CUDA, so that the code around it is tested on any machine."""

import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from itertools import count
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from litesplit.engine.runtime.backends.torch.device import Device


class HostGraphApi:
    """Works through its queue only when someone waits, as a stream may."""

    device = torch.device("cpu")
    memory = 0, 1 << 40

    def __init__(self):
        self.captures, self.queue, self.pools = 0, [], 1
        self.pinned = []

    def host_bytes(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    upload_bytes = host_bytes

    def pin(self, memory):
        self.pinned.append(range(memory.ctypes.data, memory.ctypes.data + memory.nbytes))

    def is_pinned(self, tensor):
        return any(tensor.data_ptr() in addresses for addresses in self.pinned)

    def synchronize(self):
        while self.queue:
            self.queue.pop(0)()

    def release_memory(self):
        pass

    def renew_pool(self):
        self.pools += 1

    def capture(self, work):
        self.captures += 1
        work()
        return work

    def submit(self, buffers, uploads, static_in, replay, static_out):
        def run():
            for source, place in uploads:
                buffers.device_in[place].copy_(source)
            static_in.copy_(buffers.device_in)
            replay()
            buffers.host_out.copy_(static_out)

        def wait():
            while run in self.queue:
                self.queue.pop(0)()

        self.queue.append(run)
        return wait


def replaying(graph_api=None, **fields):
    return Device(torch.device("cpu"), graph_api or HostGraphApi(), **fields)


class SmallMemory(TorchDispatchMode):
    """A GPU that has no room for a tensor past a size."""

    def __init__(self, max_bytes):
        super().__init__()
        self.max_bytes, self.refusals = max_bytes, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if any(isinstance(leaf, torch.Tensor) and leaf.nbytes > self.max_bytes for leaf in tree_leaves(result)):
            self.refusals += 1
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result


class InexactConvolutions(TorchDispatchMode):
    """As cuDNN may be, a hair under the true sums."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * (1 - 2**-23) if function.overloadpacket is torch.ops.aten.convolution else result


class CudaRuntime:
    """torch.cuda's graphs and cuBLAS's workspaces, as pytorch#193402 describes them, with the allocator's counts.

    Unless it `ends_failed_captures`, it leaves both allocators recording to such a capture's pool, as torch 2.11 does.
    """

    def __init__(self, monkeypatch, ends_failed_captures=True):
        self.workspace, self.capturing, self.pool_bytes = None, None, 0
        self.ends_failed_captures = ends_failed_captures
        self.is_invalidated = False
        # By pool, the graph that each allocator's filter points to.
        self.device_recording, self.pinned_recording = {}, {}
        self.pool_users = Counter()
        runtime = self

        class Graph:
            def __init__(self):
                self.workspaces = []
                weakref.finalize(self, runtime.clear_workspaces)

            def replay(self):
                assert not any(workspace.is_freed for workspace in self.workspaces), "an illegal memory access"

        replaced = {
            "CUDAGraph": Graph,
            "graph": self.graph,
            "graph_pool_handle": count().__next__,
            "current_device": lambda: 0,
            "stream": lambda _: nullcontext(),
            "device": lambda _: nullcontext(),
            "memory_allocated": lambda _: 0,
            "memory_reserved": lambda _: self.pool_bytes,
            "get_device_properties": lambda _: SimpleNamespace(total_memory=1 << 30),
        }
        ignored = "Stream", "set_device", "synchronize", "current_stream", "set_stream"
        for name, replacement in (dict.fromkeys(ignored, lambda *_: None) | replaced).items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", self.clear_workspaces, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", self.end_allocating, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_releasePool", self.release_pool, raising=False)

    @contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        if pool in self.device_recording or pool in self.pinned_recording:
            raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
        assert all(other() for other in self.pinned_recording.values()), "a filter reads a graph that was freed"
        self.device_recording[pool] = self.pinned_recording[pool] = weakref.ref(graph)
        self.pool_users[pool] += 1
        self.capturing, self.is_invalidated = graph, False
        try:
            yield
        finally:
            self.capturing = None
            if self.ends_failed_captures or not self.is_invalidated:
                del self.device_recording[pool], self.pinned_recording[pool]
                weakref.finalize(graph, self.release_pool, 0, pool)
            if self.is_invalidated:
                raise RuntimeError("operation failed due to a previous error during capture")

    def end_allocating(self, _, pool):
        if not self.device_recording.pop(pool, None):
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")

    def release_pool(self, _, pool):
        self.pool_users[pool] -= 1

    def wait_for_the_host(self):
        self.is_invalidated = self.capturing is not None

    def multiply(self):
        """A pool's memory stays mapped for as long as a graph uses the pool."""
        if self.workspace is None:
            self.workspace = SimpleNamespace(is_in_pool=self.capturing is not None, is_freed=False)
            self.pool_bytes += (32 << 20) * self.workspace.is_in_pool
        if self.capturing:
            self.capturing.workspaces.append(self.workspace)

    def clear_workspaces(self):
        if self.workspace:
            self.workspace.is_freed, self.workspace = not self.workspace.is_in_pool, None
