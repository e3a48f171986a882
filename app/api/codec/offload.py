"""Keeping the decoding and encoding of large messages off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from litesplit.config import MIB

T = TypeVar("T")
# Past this many bytes, the work would hold up health checks and other callers.
LARGE_BYTES = 2 * MIB
# Apart from the default threads, which read the store. Each busy one makes the loop wait longer for Python's lock.
_THREADS = ThreadPoolExecutor(3, "codec")


async def in_thread(work: Callable[[], T]) -> T:
    """The result of `work`, which must not hold Python's lock for long at a time."""
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work)


async def in_thread_if_large(size: int, work: Callable[[], T]) -> T:
    return await in_thread(work) if size > LARGE_BYTES else work()
