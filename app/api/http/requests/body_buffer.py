"""Bytes that arrive in parts, made one with few copies and without holding them twice."""

import io

from litesplit.system.heap import MAPPED_BYTES, release_freed_memory

# So many parts are joined, which copies each byte once. A buffer that grows copies it several times.
_JOINED_PARTS = 16


class BodyBuffer:
    __slots__ = ("_grown", "_parts", "size")

    def __init__(self) -> None:
        self._parts: list[bytes | memoryview] = []
        # BytesIO takes and returns its buffer without a copy.
        self._grown: io.BytesIO | None = None
        self.size = 0

    def add(self, part: bytes | memoryview) -> None:
        before = self.size
        self.size += len(part)
        if self._grown is None:
            if len(self._parts) < _JOINED_PARTS and self.size < MAPPED_BYTES:
                self._parts.append(part)
                return
            self._grown = io.BytesIO(b"".join(self._parts))
            self._grown.seek(0, io.SEEK_END)
            self._parts.clear()
        self._grown.write(part)
        # Once it outgrows the heap, its smaller copies would stay in memory there. It may grow in place for a while.
        if self.size >= MAPPED_BYTES and self.size.bit_length() > before.bit_length():
            release_freed_memory()

    def whole(self) -> bytes:
        return b"".join(self._parts) if self._grown is None else self._grown.getvalue()
