"""Which worker held each open sequence at its last step, so that a lost one can be told from an unknown one."""

import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from litesplit.workers.ipc.messages import SequenceId

# A model's id or name, and a sequence on it.
OwnerKey = tuple[str, SequenceId]


class Owner(NamedTuple):
    worker: str
    # None where the process is known to have ended.
    pid: int | None


class SequenceOwners:
    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        self._entries: OrderedDict[OwnerKey, tuple[Owner, float]] = OrderedDict()

    def find(self, keys: Iterable[OwnerKey]) -> Owner | None:
        """The owner under the first of the keys that has one."""
        oldest = time.monotonic() - self._idle_seconds
        while self._entries and next(iter(self._entries.values()))[1] < oldest:
            self._entries.popitem(last=False)
        return next((self._entries[key][0] for key in keys if key in self._entries), None)

    def exchange(self, owners: Mapping[OwnerKey, Owner | None]) -> dict[OwnerKey, Owner | None]:
        """Set these owners, where None removes one, and return those that were there."""
        before = {key: self._entries.pop(key, (None,))[0] for key in owners}
        self._entries.update((key, (owner, time.monotonic())) for key, owner in owners.items() if owner)
        return before
