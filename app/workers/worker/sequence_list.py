"""Which sequences a worker has open, in a file that outlives its process, so that the next can report their loss."""

import hashlib
import os
import struct

from litesplit.workers.ipc.messages import SequenceId

# A digest, which is zeros in a free entry, and when its sequence expires.
_ENTRY = struct.Struct("16sd")


def _digest(reference: str, sequence: SequenceId) -> bytes:
    return hashlib.blake2b(repr((reference, *sequence)).encode(), digest_size=16).digest()


class SequenceList:
    """A sequence has an entry under each `reference`: its model's id, and the names that its steps have come under."""

    def __init__(self, descriptor: int, now: float) -> None:
        self._descriptor = descriptor
        self._size = os.fstat(descriptor).st_size
        self._offsets: dict[bytes, int] = {}
        self._free: list[int] = []
        self._lost_until: dict[bytes, float] = {}
        for position, (digest, expires) in enumerate(_ENTRY.iter_unpack(os.pread(descriptor, self._size, 0))):
            if expires > now:
                self._offsets[digest] = position * _ENTRY.size
                self._lost_until[digest] = expires
            else:
                self._free.append(position * _ENTRY.size)

    def is_lost(self, reference: str, sequence: SequenceId, now: float) -> bool:
        """Whether the sequence was open in an earlier process of this worker."""
        return self._lost_until.get(_digest(reference, sequence), 0) > now

    def add(self, reference: str, sequence: SequenceId, expires: float) -> None:
        if (digest := _digest(reference, sequence)) not in self._offsets:
            self._offsets[digest] = self._free.pop() if self._free else self._size
            self._size = max(self._size, self._offsets[digest] + _ENTRY.size)
        os.pwrite(self._descriptor, _ENTRY.pack(digest, expires), self._offsets[digest])

    def remove(self, reference: str, sequence: SequenceId) -> None:
        self._lost_until.pop(digest := _digest(reference, sequence), None)
        if (offset := self._offsets.pop(digest, None)) is not None:
            os.pwrite(self._descriptor, bytes(_ENTRY.size), offset)
            self._free.append(offset)
