"""A stage as a replayable graph for one batch size, with its transfers each way."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch

from litesplit.engine.runtime.backends.torch.cuda import GraphApi, TransferBuffers, Upload
from litesplit.engine.runtime.backends.torch.tracing.recording import Spec

StageFunction = Callable[..., Sequence[torch.Tensor]]
# For each input, its rows in pieces along the leading axis.
Columns = Sequence[Sequence[torch.Tensor]]
_ALIGNMENT = 256
# Queuing a transfer takes the host about as long as copying so many bytes.
_DIRECT_BYTES = 1 << 16


class DeviceColumns(list[Sequence[torch.Tensor]]):
    """`Columns` that the device has computed, or will have once its stream gets there. All others are on the host."""


class PackedBuffer:
    """Several tensors, each with a leading axis of `rows`, packed in one byte buffer."""

    def __init__(self, specs: Sequence[Spec], rows: int) -> None:
        self.specs = [Spec((rows, *spec.shape), spec.dtype) for spec in specs]
        *self.offsets, self.size = accumulate((x.nbytes + -x.nbytes % _ALIGNMENT for x in self.specs), initial=0)

    def views(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        return [
            buffer[offset : offset + spec.nbytes].view(spec.dtype).view(spec.shape)
            for spec, offset in zip(self.specs, self.offsets, strict=True)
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
        self.inputs = arguments = self.layout_in.views(self.static_in)
        places = self.layout_out.views(self.static_out)

        def work() -> None:
            for place, result in zip(places, function(*arguments), strict=True):
                place.copy_(result)

        self.replay = graph_api.capture(work)
        self.idle_buffers: list[tuple[TransferBuffers, list[torch.Tensor], list[torch.Tensor]]] = []
        self.pinned_bytes = 0

    def _device_bytes(self, layout: PackedBuffer) -> torch.Tensor:
        return torch.zeros(layout.size, dtype=torch.uint8, device=self.graph_api.device)

    def _new_buffers(self) -> tuple[TransferBuffers, list[torch.Tensor], list[torch.Tensor]]:
        host_in, host_out = (self.graph_api.host_bytes(layout.size) for layout in (self.layout_in, self.layout_out))
        buffers = TransferBuffers(host_in, self.graph_api.upload_bytes(self.layout_in.size), host_out)
        self.pinned_bytes += host_in.nbytes + host_out.nbytes
        return buffers, self.layout_in.views(host_in), self.layout_out.views(host_out)

    def _direct_uploads(self, columns: Columns) -> list[Upload]:
        """A transfer for each piece from where it lies, or none unless all are large, contiguous and pinned."""
        uploads = []
        for column, start in zip(columns, self.layout_in.offsets, strict=True):
            for piece in column:
                if piece.nbytes < _DIRECT_BYTES or not (piece.is_contiguous() and self.graph_api.is_pinned(piece)):
                    return []
                uploads.append((piece.view(-1).view(torch.uint8), slice(start, start + piece.nbytes)))
                start += piece.nbytes
        return uploads

    def _replay_on(self, columns: DeviceColumns, count: int) -> None:
        """They are copied in the stream that computes them, which the upload stream would not wait for."""
        _join(columns, self.inputs, count)
        self.replay()

    def launch(self, columns: Columns, count: int) -> Callable[[], list[torch.Tensor]]:
        """Start on `count` rows of each input. The rest of the batch holds stale rows, which are ignored."""
        buffers, inputs, outputs = taken = self.idle_buffers.pop() if self.idle_buffers else self._new_buffers()
        replay = self.replay
        uploads: list[Upload] = []
        if isinstance(columns, DeviceColumns):
            replay = partial(self._replay_on, columns, count)
        elif not (uploads := self._direct_uploads(columns)):
            _join(columns, inputs, count)
            uploads = [(buffers.host_in, slice(None))]
        wait = self.graph_api.submit(buffers, uploads, self.static_in, replay, self.static_out)

        def collect() -> list[torch.Tensor]:
            wait()
            results = [output[:count].clone() for output in outputs]
            self.idle_buffers.append(taken)
            # The device has read these until now.
            uploads.clear()
            return results

        return collect


def _join(columns: Columns, places: Sequence[torch.Tensor], count: int) -> None:
    for place, column in zip(places, columns, strict=True):
        torch.cat(tuple(column), out=place[:count])
