"""Limits, cache folders and a server's settings, as plain data that every process gets a copy of."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from platformdirs import user_cache_path

from litesplit.errors import BadConfiguration, TooLarge

MIB, GIB = 1 << 20, 1 << 30
DEVICE_PATTERN = r"auto|cpu|cuda(:\d+)?"


def _limit(default: int, meaning: str) -> Any:
    return field(default=default, metadata={"meaning": meaning})


@dataclass(frozen=True)
class Limits:
    """Limits on requests, models and workers. Each is set by `LITESPLIT_` and its name in capitals."""

    max_upload_bytes: int = _limit(2 * GIB, "An uploaded file")
    max_request_bytes: int = _limit(256 * MIB, "Any other request's body, also after decompression")
    max_reply_bytes: int = _limit(512 * MIB, "The outputs of one request, before they are encoded")
    max_buffered_bytes: int = _limit(
        GIB, "The bodies, decoded files and unread replies that one HTTP process holds at once"
    )
    max_json_depth: int = _limit(32, "Levels of lists in a tensor that is sent as JSON")
    max_json_lists: int = _limit(20_000_000, "Lists and objects in one JSON body")
    max_json_fields: int = _limit(16_384, "Fields and objects in one JSON body of more than 8 KiB")
    max_strings: int = _limit(1_000_000, "Strings in one input")
    max_nodes: int = _limit(250_000, "Nodes in a model, which may have four times as many tensors")
    max_call_depth: int = _limit(32, "Subgraphs that call one another in a chain")
    max_model_memory_bytes: int = _limit(
        8 * GIB, "A model's peak memory for one sample, at its stored shapes and at a request's"
    )
    max_bundle_bytes: int = _limit(2 * GIB, "What a bundle expands to, nested ones included")
    max_bundle_files: int = _limit(256, "Files in a bundle, nested ones included")
    max_image_pixels: int = _limit(120_000_000, "Pixels in one image")
    max_samples: int = _limit(65_536, "Samples in one request")
    max_queue: int = _limit(512, "Requests that one HTTP process has waiting for one worker")
    max_sequences: int = _limit(10_000, "Open sequences of one API key in one worker")
    sequence_idle_seconds: int = _limit(300, "How long a sequence lives without a request")
    max_worker_deaths: int = _limit(3, "Workers that one model may end in a row before it is quarantined")
    worker_memory_bytes: int = _limit(8 * GIB, "What a worker may hold, above an idle one, before it unloads models")
    max_compile_cache_bytes: int = _limit(4 * GIB, "Compiled code on disk, of which the least recently used goes first")
    ray_lease_seconds: int = _limit(30, "How long a Ray worker outlives the last server that used it")

    @staticmethod
    def variable(name: str) -> str:
        return f"LITESPLIT_{name.upper()}"

    @classmethod
    def from_environment(cls) -> Self:
        given = {}
        for limit in fields(cls):
            variable = cls.variable(limit.name)
            if text := os.environ.get(variable, "").strip():
                if not text.isdecimal() or not int(text):
                    raise BadConfiguration(f"{variable} is {text!r}, but must be a whole number above 0.")
                given[limit.name] = int(text)
        return cls(**given)

    def named(self, name: str) -> str:
        """The limit's value and variable, as words for an error's message."""
        return f"the limit of {getattr(self, name):,} ({self.variable(name)})"

    def check_reply(self, size: int, content: str = "outputs") -> None:
        if size > self.max_reply_bytes:
            raise TooLarge(
                f"The {content} take {size:,} bytes or more, past {self.named('max_reply_bytes')}: ask for less."
            )


DEFAULT_LIMITS = Limits()


def _cache() -> Path:
    return Path(os.environ.get("LITESPLIT_CACHE") or user_cache_path("litesplit")).absolute()


def compile_cache() -> Path:
    return _cache() / "compiled"


def timing_cache() -> Path:
    return _cache() / "timings"


def tile_cache() -> Path:
    return _cache() / "tiles"


@dataclass(frozen=True)
class Config:
    store: str
    host: str = "127.0.0.1"
    port: int = 8000
    # None serves no gRPC.
    grpc_port: int | None = None
    # The prefix that a proxy strips, such as "/models-api".
    root_path: str = ""
    # Seconds that an idle connection stays open. Google's load balancers reuse one for 600, and most others for less.
    keep_alive: int = 620
    # None means one for each GPU, or a share of the cores.
    workers: int | None = None
    device: str = "auto"
    kernels: str = "auto"
    # Each worker's. None means its share of the cores.
    threads: int | None = None
    # None means `torch` on a GPU, and `auto` without one.
    target: str | None = None
    timeout: float = 60
    allow_open_access: bool = False
    # Each key, with whether it is an administrator's.
    api_keys: Mapping[str, bool] = field(default_factory=dict, repr=False)
    allowed_hosts: frozenset[str] = frozenset()
    # For both, None means as many as suit the cores.
    http_workers: int | None = None
    decoders: int | None = None
    access_log: bool = False
    # Where compiled partitions are kept, or None to compile nothing.
    compile_cache: Path | None = None
    # Where the tile sizes that were measured on a GPU are kept.
    tile_cache: Path | None = None
    load: tuple[Path, ...] = ()
    # The ids and names that every worker warms before the server is ready.
    warm: tuple[str, ...] = ()
    ray_address: str | None = None
    limits: Limits = field(default_factory=Limits)
