"""Messages over a Unix socket that never blocks. Large arrays cross in shared memory.

The calling end owns an arena. It puts a call's arrays in slots of that, and lends a further slot for the reply's. What
finds no slot crosses in a memory file of the message's own.
"""

import os
import socket
import struct
from collections import deque
from collections.abc import Iterator

import numpy as np

from litesplit.engine.tflite.dtypes import Array
from litesplit.workers.ipc.codec import Codec, Location, raw_bytes
from litesplit.workers.ipc.messages import Message
from litesplit.workers.ipc.shared_memory import (
    SHARED_FROM_BYTES,
    STEP_BYTES,
    Arena,
    aligned,
    anonymous_file,
    map_memory_file,
    offset_in,
    write_to_memory_file,
)

# The body's length, and the flags below. Each flag that is set comes with a descriptor, in this order.
_HEADER = struct.Struct("<QB")
_HAS_MEMORY_FILE, _HAS_FILE = 1, 2
# A location is the offset of a slot and one within that, or this and an offset in the message's memory file.
_IN_MEMORY_FILE = -1
_MEMORY_FILE_FROM_BYTES = 1 << 17
_READ_SIZE = 1 << 17


class Channel:
    """One end of a connection. The messages between two flushes share one system call."""

    # Whether a flush copies only a step of a large message, whose arrays must then not change.
    _is_paced = False

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.codec = Codec(self._place, self._find)
        self._queued: list[bytes] = []
        # Each piece, its descriptors, and the steps that are left of copying its arrays.
        self._outgoing: deque[tuple[memoryview, list[int], Iterator[bool]]] = deque()
        self._incoming = bytearray()
        self._descriptors: deque[int] = deque()
        # For the memory file of the message that is being encoded, each array's offset and bytes.
        self._overflow: list[tuple[int, memoryview]] = []
        # The memory file of the message that is being decoded.
        self._memory_file: Array | None = None

    def _put_in_slot(self, array: Array) -> Location | None:
        raise NotImplementedError

    def _slot_at(self, offset: int) -> Array:
        raise NotImplementedError

    def _place(self, array: Array) -> Location | None:
        if array.nbytes < SHARED_FROM_BYTES:
            return None
        if (location := self._put_in_slot(array)) or array.nbytes < _MEMORY_FILE_FROM_BYTES:
            return location
        offset = aligned(self._overflow[-1][0] + len(self._overflow[-1][1])) if self._overflow else 0
        self._overflow.append((offset, raw_bytes(array)))
        return _IN_MEMORY_FILE, offset

    def _find(self, location: Location) -> Array:
        start, offset = location
        memory = self._memory_file if start == _IN_MEMORY_FILE else self._slot_at(start)
        assert memory is not None
        return memory[offset:]

    @property
    def is_mid_message(self) -> bool:
        """Whether a message has crossed only in part, in either direction."""
        return bool(self._incoming or self._outgoing)

    def _queue(self, message: Message, file: int | None = None) -> None:
        try:
            body = self.codec.encode(message)
        finally:
            overflow, self._overflow = self._overflow, []
        flags = bool(overflow) * _HAS_MEMORY_FILE | (file is not None) * _HAS_FILE
        if not flags and len(body) <= STEP_BYTES:
            self._queued += _HEADER.pack(len(body), 0), body
            return
        descriptors = []
        copying: Iterator[bool] = iter(())
        if overflow:
            descriptors.append(anonymous_file())
            copying = write_to_memory_file(descriptors[0], overflow)
            if not self._is_paced:
                deque(copying, maxlen=0)
        if file is not None:
            descriptors.append(os.dup(file))
        self._pack()
        head = _HEADER.pack(len(body), flags)
        self._outgoing += (memoryview(head), descriptors, copying), (memoryview(body), [], copying)

    def _pack(self) -> None:
        if self._queued:
            self._outgoing.append((memoryview(b"".join(self._queued)), [], iter(())))
            self._queued.clear()

    def flush(self) -> bool:
        """Send what the socket takes, and return whether that was all. Raises ConnectionError if the peer is gone."""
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

    def receive(self) -> Iterator[tuple[Message, int | None]]:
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
            length, flags = _HEADER.unpack_from(self._incoming)
            if len(self._incoming) < (end := _HEADER.size + length):
                return
            if flags & _HAS_MEMORY_FILE:
                self._memory_file = map_memory_file(self._descriptors.popleft(), populate=True)
            message = self.codec.decode(self._incoming[_HEADER.size : end])
            self._memory_file = None
            del self._incoming[:end]
            yield message, self._descriptors.popleft() if flags & _HAS_FILE else None

    def close(self) -> None:
        for descriptor in (*self._descriptors, *(d for _, queued, _ in self._outgoing for d in queued)):
            os.close(descriptor)
        self._descriptors.clear()
        self._outgoing.clear()
        self._queued.clear()
        self.socket.close()
        self.codec.close()


class CallerChannel(Channel):
    """The end that calls, from an event loop."""

    _is_paced = True

    def __init__(self, connection: socket.socket, arena: Arena) -> None:
        super().__init__(connection)
        self._arena = arena
        self._lent: list[Array] = []

    def send(self, message: Message, file: int | None = None) -> list[Array]:
        """Queue the message, and return the slots that it lends: keep them until the worker has answered or ended.

        The other side gets its own descriptor of `file`.
        """
        try:
            self._queue(message, file)
            return self._lent
        finally:
            self._lent = []

    def _put_in_slot(self, array: Array) -> Location | None:
        if (offset := offset_in(self._arena.memory, array)) is None:
            if not (found := self._arena.allocate(array.nbytes)):
                return None
            offset, slot = found
            np.ndarray(array.shape, array.dtype, slot)[...] = array
            array = slot
        self._lent.append(array)
        return offset, 0

    def _slot_at(self, offset: int) -> Array:
        return self._arena.slot_at(offset)


class WorkerChannel(Channel):
    """The end that answers. Once it has answered a call, it may neither read nor write that call's slots."""

    def __init__(self, connection: socket.socket, arena: Array) -> None:
        super().__init__(connection)
        self.arena = arena
        self._reply_slot: Array | None = None
        self._filled = 0

    def send(self, message: Message, reply_slot: Array | None = None) -> None:
        """Queue the message, with as many of its arrays in the slot as fit."""
        self._reply_slot = reply_slot
        self._filled = 0
        try:
            self._queue(message)
        finally:
            self._reply_slot = None

    def _put_in_slot(self, array: Array) -> Location | None:
        slot, offset = self._reply_slot, self._filled
        if slot is None or offset + array.nbytes > len(slot) or (start := offset_in(self.arena, slot)) is None:
            return None
        np.ndarray(array.shape, array.dtype, slot, offset)[...] = array
        self._filled = aligned(offset + array.nbytes)
        return start, offset

    def _slot_at(self, offset: int) -> Array:
        return self.arena[offset:]
