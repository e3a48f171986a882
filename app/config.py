"""A server's settings, as plain data that every process gets a copy of."""

from dataclasses import dataclass, field
from typing import Any

MIB, GIB = 1 << 20, 1 << 30


def _limit(default: int, meaning: str) -> Any:
    return field(default=default, metadata={"meaning": meaning})


@dataclass(frozen=True)
class Limits:
    """Each is set by the variable of its name in capitals, after `LITESPLIT_`."""

    max_upload_bytes: int = _limit(2 * GIB, "An uploaded file")
    max_request_bytes: int = _limit(256 * MIB, "Any other request's body, also after decompression")
    max_samples: int = _limit(65_536, "Samples in one request")
    max_queue: int = _limit(512, "Requests that one HTTP process has waiting for one worker")
    max_sequences: int = _limit(10_000, "Open sequences in one worker")
    sequence_idle_seconds: int = _limit(300, "How long a sequence lives without a request")

    @staticmethod
    def variable(name: str) -> str:
        return f"LITESPLIT_{name.upper()}"

    def named(self, name: str) -> str:
        """For the message that refuses what is past the limit."""
        return f"the limit of {getattr(self, name):,} ({self.variable(name)})"


@dataclass(frozen=True)
class Config:
    store: str
    host: str = "127.0.0.1"
    port: int = 8000
    # None means one for each GPU, or a share of the cores.
    workers: int | None = None
    device: str = "auto"
    target: str = "torch"
    timeout: float = 60
    allow_open_access: bool = False
    limits: Limits = field(default_factory=Limits)
