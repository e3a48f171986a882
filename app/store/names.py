"""Names, the models that each has held, and what `--load` has done under each.

A change takes effect in the one write to `names/<name>`.
"""

import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import NamedTuple, Self

import orjson

from litesplit.store.objects import Objects

log = logging.getLogger(__name__)
MODEL_ID = re.compile(r"[0-9a-f]{64}")
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
HISTORY_LENGTH = 100
_MOST_SEEN = 1000


class HistoryEntry(NamedTuple):
    """A model in a name's history, and when the name came to it."""

    model_id: str
    at: str


def timestamp(moment: datetime | None = None) -> str:
    return (moment or datetime.now(UTC)).astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def name_key(name: str) -> str:
    """A name's key in the store, with each capital marked, since some file systems ignore case."""
    return re.sub("[A-Z]", lambda capital: "+" + capital[0].lower(), name)


def name_of(key: str) -> str:
    return re.sub(r"\+(.)", lambda marked: marked[1].upper(), key)


def _id_in(stored: bytes | None) -> str:
    """The id in a stored object, or "". An editor may have added a line's end or a byte order mark."""
    text = (stored or b"").decode("utf-8-sig", "replace").strip().lower()
    return text if MODEL_ID.fullmatch(text) else ""


class Names:
    """Reads and writes names and their histories.

    `history/<name>` holds the history from before and from after the latest change, and is written first.
    The name's own object says which of the two is true, so a change that is cut short leaves no trace.
    """

    def __init__(self, objects: Objects, get: Callable[[str], bytes | None]) -> None:
        self.objects = objects
        self._get = get

    def holder(self, name: str) -> str:
        """The id that the name holds, or ""."""
        stored = self._get(key := f"names/{name_key(name)}")
        if not (model_id := _id_in(stored)) and stored is not None:
            log.warning("The store's %s holds no id: upload the model again under that name", key)
        return model_id

    def history(self, name: str) -> list[HistoryEntry]:
        """The name's model and its earlier ones, newest first. It is empty for an unknown name."""
        while model_id := self.holder(name):
            before, after = self._histories(name)
            for history in after, before:
                if holder(history) == model_id:
                    return history
            written = self.objects.written_at(f"names/{name_key(name)}")
            # Unless it has moved meanwhile, it is new, or was last moved by a release that keeps no history.
            if written and self.holder(name) == model_id:
                return [HistoryEntry(model_id, timestamp(written)), *after]
        return []

    def _histories(self, name: str) -> tuple[list[HistoryEntry], list[HistoryEntry]]:
        stored = self._get(key := f"history/{name_key(name)}")
        if stored is None:
            return [], []
        with suppress(ValueError, TypeError, KeyError):
            parsed = orjson.loads(stored.decode("utf-8-sig"))
            before, after = (
                [HistoryEntry(e["model_id"], e["at"]) for e in parsed[side]] for side in ("before", "after")
            )
            if all(MODEL_ID.fullmatch(model_id) and isinstance(at, str) for model_id, at in before + after):
                return before, after
        log.warning("The store's %s is damaged, so the name's earlier models are forgotten", key)
        return [], []

    @contextmanager
    def changing(self, name: str) -> Iterator[list[HistoryEntry]]:
        """The name's history, which no other server changes within the block. In a folder, hold `write_lock` too."""
        with self.objects.lock(name_key(name)):
            yield self.history(name)

    def write(self, name: str, before: list[HistoryEntry], after: list[HistoryEntry]) -> None:
        """Move the name to the first model of `after`, or remove it if that is empty."""
        key = name_key(name)
        if not after:
            hints = (f"aliases/{entry.model_id}" for entry in before[:1])
            for folder in "names", "history", "upcoming", "loads", *hints:
                self.objects.delete(f"{folder}/{key}")
            return
        if before:
            sides = {"before": before, "after": after[:HISTORY_LENGTH]}
            self.objects.put(f"history/{key}", orjson.dumps(sides, default=HistoryEntry._asdict))
        else:
            for left_over in filter(self.objects.has, (f"history/{key}", f"loads/{key}")):
                self.objects.delete(left_over)
        self.objects.put(f"aliases/{after[0].model_id}/{key}", b"")
        self.objects.put(f"names/{key}", after[0].model_id.encode())

    def upcoming(self, name: str) -> str:
        """The model that some server is warming for the name, or ""."""
        return _id_in(self._get(f"upcoming/{name_key(name)}"))

    def set_upcoming(self, name: str, model_id: str | None) -> None:
        if model_id:
            self.objects.put(f"upcoming/{name_key(name)}", model_id.encode())
        else:
            self.objects.delete(f"upcoming/{name_key(name)}")


def holder(history: list[HistoryEntry]) -> str:
    """The id of the model that has the name now, or ""."""
    return history[0].model_id if history else ""


def moved_to(model_id: str, history: list[HistoryEntry]) -> list[HistoryEntry]:
    """The history once the name holds that model."""
    return history if holder(history) == model_id else [HistoryEntry(model_id, timestamp()), *history]


def rolled_back(history: list[HistoryEntry]) -> list[HistoryEntry]:
    """The history without its newest model, so that a second rollback goes further back."""
    return [HistoryEntry(history[1].model_id, timestamp()), *history[2:]]


class LoadOrigin(NamedTuple):
    """Where a loaded model lies."""

    host: str
    absolute_path: str
    # Within the loaded folder. For a file that is loaded by itself, its name.
    relative_path: str
    # Within a bundle, or empty.
    member: str


class Load(NamedTuple):
    """What `--load` has done under a name, so that a later start can tell a replaced file from a moved name."""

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
