"""A stage as a replayable graph for one batch size, with one transfer each way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import torch

from litesplit.engine.runtime.backends.torch.tracing.recording import Spec

Action = Callable[[], object]
StageFunction = Callable[..., Sequence[torch.Tensor]]
_ALIGNMENT = 256


@dataclass(frozen=True, slots=True)
class TransferBuffers:
    """The buffers that one batch holds while it is in flight, so that the next can be copied meanwhile."""

    host_in: torch.Tensor
    device_in: torch.Tensor
    host_out: torch.Tensor


class GraphApi(Protocol):
    """The CUDA calls that capture and replay need. Tests without a GPU use a stand-in."""

    device: torch.device

    @property
    def memory(self) -> tuple[int, int]:
        """The bytes that this process holds on the GPU, in graphs' pools too, and the bytes that the GPU has."""

    def release_memory(self) -> None:
        """Give back what the allocators of GPU and pinned memory keep for later."""

    def renew_pool(self) -> None:
        """Start a new memory pool. The old one is freed with the last graph that was captured in it."""

    def synchronize(self) -> None:
        """Raises if an earlier kernel has poisoned the context."""

    def host_bytes(self, size: int) -> torch.Tensor: ...

    def upload_bytes(self, size: int) -> torch.Tensor: ...

    def capture(self, work: Action) -> Action: ...

    def submit(
        self, buffers: TransferBuffers, static_in: torch.Tensor, replay: Action, static_out: torch.Tensor
    ) -> Action:
        """Queue the upload, the replay and the download, and return a function that waits for them."""


class PackedBuffer:
    """Several tensors, each with a leading axis of `rows`, packed in one byte buffer."""

    def __init__(self, specs: Sequence[Spec], rows: int) -> None:
        self.specs = [Spec((rows, *spec.shape), spec.dtype) for spec in specs]
        self.sizes = [spec.nbytes for spec in self.specs]
        *self.offsets, self.size = accumulate((size + -size % _ALIGNMENT for size in self.sizes), initial=0)

    def views(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        return [
            buffer[offset : offset + size].view(spec.dtype).view(spec.shape)
            for spec, offset, size in zip(self.specs, self.offsets, self.sizes, strict=True)
        ]


class CapturedGraph:
    def __init__(
        self, graph_api: GraphApi, function: StageFunction, inputs: Sequence[Spec], outputs: Sequence[Spec], rows: int
    ) -> None:
        self.graph_api = graph_api
        self.function = function
        self.layout_in, self.layout_out = PackedBuffer(inputs, rows), PackedBuffer(outputs, rows)
        # Zeros are valid for every kernel, since indices and divisors are guarded.
        self.static_in, self.static_out = self._device_bytes(self.layout_in), self._device_bytes(self.layout_out)
        self.inputs, self.outputs = self.layout_in.views(self.static_in), self.layout_out.views(self.static_out)
        self.replay = graph_api.capture(_copying_to_outputs(function, self.inputs, self.outputs))
        self.idle_buffers: list[tuple[TransferBuffers, list[torch.Tensor], list[torch.Tensor]]] = []
        self.pinned_bytes = 0

    def _device_bytes(self, layout: PackedBuffer) -> torch.Tensor:
        return torch.zeros(layout.size, dtype=torch.uint8, device=self.graph_api.device)

    def _new_buffers(self) -> tuple[TransferBuffers, list[torch.Tensor], list[torch.Tensor]]:
        host_in, host_out = (self.graph_api.host_bytes(layout.size) for layout in (self.layout_in, self.layout_out))
        buffers = TransferBuffers(host_in, self.graph_api.upload_bytes(self.layout_in.size), host_out)
        self.pinned_bytes += host_in.nbytes + host_out.nbytes
        return buffers, self.layout_in.views(host_in), self.layout_out.views(host_out)

    def launch(self, columns: Sequence[Sequence[torch.Tensor]], count: int) -> Callable[[], list[torch.Tensor]]:
        """Start on `count` rows of each input. The rest of the batch holds stale rows, which are ignored."""
        buffers, inputs, outputs = taken = self.idle_buffers.pop() if self.idle_buffers else self._new_buffers()
        for staged, column in zip(inputs, columns, strict=True):
            torch.stack(tuple(column), out=staged[:count])
        wait = self.graph_api.submit(buffers, self.static_in, self.replay, self.static_out)

        def collect() -> list[torch.Tensor]:
            wait()
            results = [output[:count].clone() for output in outputs]
            self.idle_buffers.append(taken)
            return results

        return collect


def _copying_to_outputs(
    function: StageFunction, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> Action:
    def work() -> None:
        for output, result in zip(outputs, function(*inputs), strict=True):
            output.copy_(result)

    return work
