"""Messages over a Unix socket that never blocks. Large arrays cross in shared memory."""

import os
import pickle
import socket
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from litesplit.workers.ipc.flat_messages import flattened, restored
from litesplit.workers.ipc.shared_memory import STEP_BYTES, Ring, anonymous_file, map_memory_file, write_to_memory_file

# The pickle's length, the count of buffers in shared memory, their position in the ring, and the flags below.
_HEADER = struct.Struct("<QIQB")
# Each flag that is set comes with a descriptor, in this order.
_OPENS_RING, _OWN_MEMORY, _HAS_FILE = 1, 2, 4
_SHARED_FROM_BYTES = 1 << 14
_READ_SIZE = 1 << 17


def pickled(message: Any, out_of_band_bytes: int) -> tuple[bytes, list[memoryview]]:
    """The message's pickle, and the buffers of `out_of_band_bytes` or more, which are not copied into it."""
    large: list[memoryview] = []

    def stays_inline(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) >= out_of_band_bytes:
            large.append(raw)
        return len(raw) < out_of_band_bytes

    return pickle.dumps(message, 5, buffer_callback=stays_inline), large


class Channel:
    """One end of a connection. The messages between two flushes share one pickle and one system call.

    An event loop's end `is_paced`: a flush then copies only a step of a large message, whose arrays must not change.
    """

    def __init__(self, connection: socket.socket, is_paced: bool = False) -> None:
        connection.setblocking(False)
        self.socket, self._is_paced = connection, is_paced
        self._queued: list[Any] = []
        # Each frame, its descriptors, and the steps that are left of copying its arrays.
        self._outgoing: deque[tuple[memoryview, list[int], Iterator[bool]]] = deque()
        self._incoming = bytearray()
        self._descriptors: deque[int] = deque()
        self._send_ring: Ring | None = None
        self._receive_ring: Ring | None = None

    @property
    def is_mid_message(self) -> bool:
        """Whether a frame has crossed only in part, in either direction."""
        return bool(self._incoming or self._outgoing)

    def send(self, message: Any, file: int | None = None) -> None:
        """Queues the message for `flush`. The other side gets its own descriptor of `file`."""
        self._queued.append(flattened(message))
        if file is not None:
            self._pack(file)

    def _pack(self, file: int | None = None) -> None:
        """Pack the queued messages into one frame. `file` belongs to the last of them."""
        messages, self._queued, flags, position = self._queued, [], 0, None
        body, large = pickled(messages, _SHARED_FROM_BYTES)
        descriptors: list[int] = []
        copying: Iterator[bool] = iter(())
        if large:
            if self._send_ring is None:
                descriptors.append(Ring.new_file())
                self._send_ring, flags = Ring(descriptors[0]), _OPENS_RING
            if (position := self._send_ring.put(large)) is None:
                descriptors.append(anonymous_file())
                copying = write_to_memory_file(descriptors[-1], large)
                if not self._is_paced:
                    deque(copying, maxlen=0)
                flags |= _OWN_MEMORY
        if file is not None:
            descriptors.append(os.dup(file))
            flags |= _HAS_FILE
        sizes = struct.pack(f"<{len(large)}Q", *map(len, large))
        head = _HEADER.pack(len(body), len(large), position or 0, flags) + sizes
        if len(body) > STEP_BYTES:
            self._outgoing += (memoryview(head), descriptors, copying), (memoryview(body), [], copying)
        else:
            self._outgoing.append((memoryview(head + body), descriptors, copying))

    def flush(self) -> bool:
        """Send what the socket takes, and return whether that was all. Raises ConnectionError if the peer is gone."""
        if self._queued:
            self._pack()
        while self._outgoing:
            data, descriptors, copying = self._outgoing[0]
            if next(copying, False):
                return False
            try:
                sent = socket.send_fds(self.socket, [data], descriptors) if descriptors else self.socket.send(data)
            except BlockingIOError:
                return False
            while descriptors:
                os.close(descriptors.pop())
            if sent < len(data):
                self._outgoing[0] = data[sent:], descriptors, copying
                if self._is_paced:
                    return False
            else:
                self._outgoing.popleft()
        return True

    def receive(self) -> Iterator[tuple[Any, int | None]]:
        """The messages that one read completes, each with its file. Raises ConnectionError if the peer is gone."""
        try:
            data, descriptors, _, _ = socket.recv_fds(self.socket, _READ_SIZE, 16)
        except BlockingIOError:
            return
        if not data:
            raise ConnectionResetError
        self._descriptors += descriptors
        self._incoming += data
        while len(self._incoming) >= _HEADER.size:
            length, count, position, flags = _HEADER.unpack_from(self._incoming)
            start = _HEADER.size + 8 * count
            if len(self._incoming) < start + length:
                return
            buffers = (
                self._buffers(struct.unpack_from(f"<{count}Q", self._incoming, _HEADER.size), position, flags)
                if count
                else ()
            )
            *earlier, last = map(restored, pickle.loads(self._incoming[start : start + length], buffers=buffers))
            del self._incoming[: start + length]
            for message in earlier:
                yield message, None
            yield last, self._descriptors.popleft() if flags & _HAS_FILE else None

    def _buffers(self, sizes: Sequence[int], position: int, flags: int) -> Sequence[memoryview | bytearray]:
        if flags & _OPENS_RING:
            self._receive_ring = Ring(descriptor := self._descriptors.popleft())
            os.close(descriptor)
        if flags & _OWN_MEMORY:
            return map_memory_file(self._descriptors.popleft(), sizes)
        assert self._receive_ring
        return self._receive_ring.take(position, sizes)

    def close(self) -> None:
        for descriptor in (*self._descriptors, *(d for _, queued, _ in self._outgoing for d in queued)):
            os.close(descriptor)
        self._descriptors.clear()
        self._outgoing.clear()
        self._queued.clear()
        self.socket.close()
