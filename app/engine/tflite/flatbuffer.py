"""A flatbuffer cursor that checks every offset.

The generated bindings trust the file: a negative offset wraps round, and a string is silently cut at the end.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from struct import Struct

import numpy as np

from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import InvalidModel

BYTE, INT, UINT, ULONG = Struct("<b"), Struct("<i"), Struct("<I"), Struct("<Q")
FLOAT, _SHORT = Struct("<f"), Struct("<H")
# Tables may share data, so a small file can expand into a huge graph. No converter's output comes near these limits.
_MAX_EXPANSION = 16
_MAX_EXTRA_BYTES = 16 << 20
_MAX_REVISITS = 10_000


class Buffer:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.view = memoryview(data)
        self._bytes_left = min(_MAX_EXPANSION * len(data), len(data) + _MAX_EXTRA_BYTES)
        self._visited: set[int] = set()
        self._visits = 0
        self._layouts: dict[int, tuple[int, ...]] = {}

    def check(self, start: int, size: int) -> None:
        if start < 0 or start + size > len(self.data):
            raise InvalidModel(
                f"The model points at bytes {start} to {start + size}, but the file has {len(self.data)}: "
                "it is damaged or cut short, so export or download it again."
            )

    def count_decoded(self, size: int) -> None:
        """Count decoded bytes against the limit on expansion, and raise `InvalidModel` past it."""
        self._bytes_left -= size
        if self._bytes_left < 0 or self._visits - len(self._visited) > _MAX_REVISITS:
            raise InvalidModel(
                f"The model's tables share data so that they unfold past the limit, which is {_MAX_EXPANSION} "
                f"times the file's size, {_MAX_EXTRA_BYTES >> 20} MiB more than it, or {_MAX_REVISITS:,} tables met "
                "again: export it again."
            )

    def number(self, kind: Struct, position: int) -> int:
        self.check(position, kind.size)
        value: int = kind.unpack_from(self.data, position)[0]
        return value

    def span(self, start: int, size: int) -> memoryview:
        self.check(start, size)
        return self.view[start : start + size]

    def table(self, pointer: int) -> "Table":
        position = pointer + self.number(UINT, pointer)
        vtable = position - self.number(INT, position)
        layout = self._layouts.get(vtable) or self._layout(vtable)
        self.check(position, layout[1])
        self._visited.add(position)
        self._visits += 1
        self.count_decoded(8)
        return Table(self, position, layout)

    def _layout(self, vtable: int) -> tuple[int, ...]:
        size = max(self.number(_SHORT, vtable), 4) & ~1
        self.count_decoded(size)
        layout = self._layouts[vtable] = tuple(self.span(vtable, size).cast("H"))
        return layout


@dataclass(slots=True, eq=False)
class Table:
    """A flatbuffer table. Fields are addressed by their slot: the position of their declaration in the schema."""

    buffer: Buffer
    position: int
    # The vtable: its own size, the table's size, then an offset for each slot.
    layout: tuple[int, ...]

    @property
    def is_empty(self) -> bool:
        return not any(self.layout[2:])

    def _field(self, slot: int) -> int:
        offset = self.layout[slot + 2] if slot + 2 < len(self.layout) else 0
        return offset and self.position + offset

    def number(self, slot: int, kind: Struct, default: int = 0) -> int:
        field = self._field(slot)
        return self.buffer.number(kind, field) if field else default

    def table(self, slot: int) -> "Table | None":
        field = self._field(slot)
        return self.buffer.table(field) if field else None

    def _vector(self, slot: int, width: int) -> range | None:
        field = self._field(slot)
        if not field:
            return None
        header = field + self.buffer.number(UINT, field)
        size = width * self.buffer.number(UINT, header)
        self.buffer.check(header + 4, size)
        return range(header + 4, header + 4 + size, width)

    def raw(self, slot: int, width: int = 1) -> memoryview | None:
        vector = self._vector(slot, width)
        return None if vector is None else self.buffer.view[vector.start : vector.stop]

    def array(self, slot: int, dtype: str) -> Array:
        return np.frombuffer(self.raw(slot, np.dtype(dtype).itemsize) or b"", dtype)

    def ints(self, slot: int) -> tuple[int, ...]:
        raw = self.raw(slot, 4)
        if not raw:
            return ()
        self.buffer.count_decoded(len(raw))
        return tuple(raw.cast("i"))

    def text(self, slot: int) -> str:
        raw = self.raw(slot) or b""
        self.buffer.count_decoded(len(raw))
        return str(raw, "utf-8", "replace")

    def count(self, slot: int) -> int:
        return len(self._vector(slot, 4) or ())

    def tables(self, slot: int) -> Iterator["Table"]:
        return map(self.buffer.table, self._vector(slot, 4) or ())

    def entry(self, slot: int, index: int) -> "Table | None":
        """One of `tables`, or None if there is none at that index."""
        pointers = self._vector(slot, 4) or range(0)
        return self.buffer.table(pointers[index]) if 0 <= index < len(pointers) else None
