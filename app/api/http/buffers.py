"""The bytes that requests and replies hold in one process, and who gives way when they reach `max_buffered_bytes`."""

from collections.abc import Callable
from time import monotonic

from litesplit.config import Limits
from litesplit.errors import QueueFull

# A client is slow once it is this far behind a pace that would move what it holds in `_TURNOVER_SECONDS`.
_GRACE_SECONDS = 0.5
_TURNOVER_SECONDS = 30


class Buffers:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.held = 0
        # The allowances that wait for their clients, longest first.
        self.waiting: dict[BodyAllowance, None] = {}

    def make_room(self, allowance: "BodyAllowance", is_complete: bool) -> bool:
        """Drop slow clients until the bytes fit, and return whether they do. An allowance that is alone always fits.

        For a body that is complete, those that are still arriving give way too, slow or not.
        """
        most = max(self.limits.max_buffered_bytes, allowance.held)
        if self.held > most:
            now = monotonic()
            others = [other for other in self.waiting if other is not allowance]
            slow = [other for other in others if other.due < now]
            unfinished = [other for other in others if is_complete and other.due >= now and not other.is_reply]
            if self.held - sum(other.held for other in slow + unfinished) > most and not allowance.is_reply:
                return False
            for other in slow + unfinished:
                if self.held > most:
                    other.release()
                    other.drop()
        return self.held <= most


class BodyAllowance:
    """What one body holds. `drop` ends its transfer."""

    __slots__ = ("_buffers", "_credit", "drop", "due", "held", "is_reply")

    def __init__(self, buffers: Buffers, drop: Callable[[], None], is_reply: bool = False) -> None:
        self._buffers = buffers
        self.drop = drop
        self.is_reply = is_reply
        self.held = 0
        self.due = 0.0
        self._credit = _GRACE_SECONDS

    def add(self, size: int, is_complete: bool = False) -> None:
        """Count more bytes. Raises `QueueFull` if a request's do not fit. A reply is computed already, so it stays."""
        self.held += size
        self._buffers.held += size
        if not self._buffers.make_room(self, is_complete) and not self.is_reply:
            limit = self._buffers.limits.named("max_buffered_bytes")
            raise QueueFull(f"The bytes of waiting requests have reached {limit}: try again shortly.")

    def remove(self, size: int) -> None:
        self.held -= size
        self._buffers.held -= size

    def wait(self) -> None:
        """Start waiting for the client. Only such time counts against it."""
        if self.held:
            self.due = monotonic() + self._credit
            self._buffers.waiting[self] = None

    def moved(self, size: int) -> None:
        """Stop waiting, since the client has sent or read this many bytes."""
        if self in self._buffers.waiting:
            del self._buffers.waiting[self]
            left = max(self.due - monotonic(), 0)
            self._credit = min(left + _TURNOVER_SECONDS * size / self.held, _GRACE_SECONDS)

    def release(self) -> None:
        self._buffers.waiting.pop(self, None)
        self._buffers.held -= self.held
        self.held = 0
