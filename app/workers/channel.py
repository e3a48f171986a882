"""Messages over a Unix socket that never blocks. Large arrays cross in shared memory.

Nothing here has a name in the file system, so nothing outlives the processes or is open to another user.
"""

import mmap
import os
import pickle
import socket
import struct
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

# The pickle's length, the count of buffers in shared memory, and whether a file comes along.
_HEADER = struct.Struct("<QI?")
_SHARED_FROM = 1 << 16
_ALIGNMENT = 64
_READ_SIZE = 1 << 17


def anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("litesplit")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _offsets(sizes: Sequence[int]) -> list[int]:
    return list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))


def _shared(buffers: Sequence[memoryview]) -> int:
    memory = anonymous_file()
    for buffer, offset in zip(buffers, _offsets([len(buffer) for buffer in buffers]), strict=False):
        while buffer:
            written = os.pwrite(memory, buffer, offset)
            buffer, offset = buffer[written:], offset + written
    return memory


def _mapped(memory: int, sizes: Sequence[int]) -> list[memoryview]:
    try:
        view = memoryview(mmap.mmap(memory, 0, flags=mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)))
    finally:
        os.close(memory)
    return [view[offset : offset + size] for offset, size in zip(_offsets(sizes), sizes, strict=False)]


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self._outgoing: deque[tuple[memoryview, list[int]]] = deque()
        self._incoming = bytearray()
        self._descriptors: deque[int] = deque()

    def send(self, message: Any, file: int | None = None) -> None:
        """Queues the message for `flush`. The other side gets its own descriptor of `file`."""
        large: list[memoryview] = []

        def stays_inline(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if len(raw) >= _SHARED_FROM:
                large.append(raw)
            return len(raw) < _SHARED_FROM

        body = pickle.dumps(message, 5, buffer_callback=stays_inline)
        sizes = struct.pack(f"<{len(large)}Q", *map(len, large))
        descriptors = ([_shared(large)] if large else []) + ([] if file is None else [os.dup(file)])
        self._outgoing.append(
            (memoryview(_HEADER.pack(len(body), len(large), file is not None) + sizes + body), descriptors)
        )

    def flush(self) -> bool:
        """Whether all has gone out. Raises ConnectionError if the other side has."""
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
            length, count, has_file = _HEADER.unpack_from(self._incoming)
            start = _HEADER.size + 8 * count
            if len(self._incoming) < start + length:
                return
            sizes = struct.unpack_from(f"<{count}Q", self._incoming, _HEADER.size)
            buffers = _mapped(self._descriptors.popleft(), sizes) if count else ()
            message = pickle.loads(self._incoming[start : start + length], buffers=buffers)
            del self._incoming[: start + length]
            yield message, self._descriptors.popleft() if has_file else None

    def close(self) -> None:
        for descriptor in (*self._descriptors, *(d for _, queued in self._outgoing for d in queued)):
            os.close(descriptor)
        self._descriptors.clear()
        self._outgoing.clear()
        self.socket.close()
