"""What `--load` has done under a name, from which a later start tells a replaced file from a name that has moved."""

import json
import logging
from typing import NamedTuple, Self

from litesplit.store.names import HistoryEntry

log = logging.getLogger(__name__)
_MOST_SEEN = 1000


class LoadOrigin(NamedTuple):
    """Where a loaded model lies."""

    host: str
    absolute_path: str
    # Within the loaded folder. For a file that is loaded by itself, its name.
    relative_path: str
    # Within a bundle, or empty.
    member: str


class Load(NamedTuple):
    # The file that the name belongs to, and the model that was last found in it.
    origin: LoadOrigin
    model_id: str
    # The entry of the name's history that `--load` last made, if any.
    given: HistoryEntry | None
    # Every model that a start has found for this name, newest first.
    seen: list[str]

    def to_bytes(self) -> bytes:
        fields = {"origin": self.origin._asdict(), "seen": self.seen[:_MOST_SEEN]}
        # orjson refuses a path that is not in UTF-8.
        return json.dumps(self._asdict() | fields | {"given": self.given and self.given._asdict()}).encode()

    @classmethod
    def parse(cls, key: str, stored: bytes) -> Self | None:
        """The stored record, or None if it is damaged."""
        try:
            fields = json.loads(stored)
            return cls(
                origin=LoadOrigin(**fields["origin"]),
                model_id=fields["model_id"],
                given=HistoryEntry(**fields["given"]) if fields["given"] else None,
                seen=list(map(str, fields["seen"])),
            )
        except (ValueError, TypeError, KeyError):
            log.warning("The store's %s is damaged, so only bytes that are new to the store move that name", key)
            return None
