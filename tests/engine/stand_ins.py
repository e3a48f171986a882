"""Stand-ins for CUDA, so that the code around it is tested on any machine."""

import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from litesplit.engine.backends.torch.device import Device


class HostGraphApi:
    """Works through its queue only when someone waits, as a stream may."""

    device = torch.device("cpu")
    memory = 0, 1 << 40

    def __init__(self):
        self.captures, self.queue, self.pools = 0, [], 1

    def host_bytes(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    upload_bytes = host_bytes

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

    def submit(self, buffers, static_in, replay, static_out):
        def run():
            static_in.copy_(buffers.device_in.copy_(buffers.host_in))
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
    """torch.cuda's graphs and cuBLAS's workspaces, as pytorch#193402 describes them, with the allocator's counts."""

    def __init__(self, monkeypatch):
        self.workspace, self.capturing, self.pool_bytes = None, None, 0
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
            "stream": lambda _: nullcontext(),
            "device": lambda _: nullcontext(),
            "memory_allocated": lambda _: 0,
            "memory_reserved": lambda _: self.pool_bytes,
            "get_device_properties": lambda _: SimpleNamespace(total_memory=1 << 30),
        }
        ignored = "Stream", "graph_pool_handle", "set_device", "synchronize", "current_stream", "set_stream"
        for name, replacement in (dict.fromkeys(ignored, lambda *_: None) | replaced).items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", self.clear_workspaces, raising=False)

    @contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        self.capturing = graph
        yield
        self.capturing = None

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
