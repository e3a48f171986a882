"""Keeping the decoding and encoding of large messages off the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from litesplit.config import MIB

T = TypeVar("T")
# Past this many bytes, the work would hold up health checks and other callers.
_LARGE_BYTES = 4 * MIB


async def in_thread_if_large(size: int, work: Callable[[], T]) -> T:
    return await asyncio.to_thread(work) if size > _LARGE_BYTES else work()
