"""Messages over a Unix socket that never blocks. Large arrays cross in shared memory."""

import os
import pickle
import socket
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from litesplit.workers.ipc.flat_messages import flattened, restored
from litesplit.workers.ipc.shared_memory import Ring, mapped_in, written_out

# The pickle's length, the count of buffers in shared memory, their position in the ring, and the flags below.
_HEADER = struct.Struct("<QIQB")
# Each comes with a descriptor, in this order.
_OPENS_RING, _OWN_MEMORY, _HAS_FILE = 1, 2, 4
_SHARED_FROM = 1 << 14
_READ_SIZE = 1 << 17


def pickled(message: Any, apart_from: int) -> tuple[bytes, list[memoryview]]:
    """Arrays of that many bytes or more are not copied into the pickle, but given beside it."""
    large: list[memoryview] = []

    def stays_inline(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) >= apart_from:
            large.append(raw)
        return len(raw) < apart_from

    return pickle.dumps(message, 5, buffer_callback=stays_inline), large


class Channel:
    """The messages between two flushes share one pickle and one system call, which costs far less than one each."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self._unpacked: list[Any] = []
        self._outgoing: deque[tuple[memoryview, list[int]]] = deque()
        self._incoming = bytearray()
        self._descriptors: deque[int] = deque()
        self._our_ring: Ring | None = None
        self._their_ring: Ring | None = None

    def send(self, message: Any, file: int | None = None) -> None:
        """Queues the message for `flush`. The other side gets its own descriptor of `file`."""
        self._unpacked.append(flattened(message))
        if file is not None:
            self._pack(file)

    def _pack(self, file: int | None = None) -> None:
        """A file belongs to the last message."""
        messages, self._unpacked, flags, position = self._unpacked, [], 0, None
        body, large = pickled(messages, _SHARED_FROM)
        descriptors: list[int] = []
        if large:
            if self._our_ring is None:
                descriptors.append(Ring.new_file())
                self._our_ring, flags = Ring(descriptors[0]), _OPENS_RING
            if (position := self._our_ring.put(large)) is None:
                descriptors.append(written_out(large))
                flags |= _OWN_MEMORY
        if file is not None:
            descriptors.append(os.dup(file))
            flags |= _HAS_FILE
        sizes = struct.pack(f"<{len(large)}Q", *map(len, large))
        self._outgoing.append(
            (memoryview(_HEADER.pack(len(body), len(large), position or 0, flags) + sizes + body), descriptors)
        )

    def flush(self) -> bool:
        """Whether all has gone out. Raises ConnectionError if the other side has."""
        if self._unpacked:
            self._pack()
        while self._outgoing:
            data, descriptors = self._outgoing[0]
            try:
                sent = socket.send_fds(self.socket, [data], descriptors) if descriptors else self.socket.send(data)
            except BlockingIOError:
                return False
            while descriptors:
                os.close(descriptors.pop())
            if sent < len(data):
                self._outgoing[0] = data[sent:], descriptors
            else:
                self._outgoing.popleft()
        return True

    def receive(self) -> Iterator[tuple[Any, int | None]]:
        """The messages that one read completes, each with its file. Raises ConnectionError at the end."""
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
            self._their_ring = Ring(descriptor := self._descriptors.popleft())
            os.close(descriptor)
        if flags & _OWN_MEMORY:
            return mapped_in(self._descriptors.popleft(), sizes)
        assert self._their_ring
        return self._their_ring.take(position, sizes)

    def close(self) -> None:
        for descriptor in (*self._descriptors, *(d for _, queued in self._outgoing for d in queued)):
            os.close(descriptor)
        self._descriptors.clear()
        self._outgoing.clear()
        self._unpacked.clear()
        self.socket.close()
