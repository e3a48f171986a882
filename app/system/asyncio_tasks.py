"""asyncio tasks that nobody may ever await, whose exceptions would otherwise go unseen."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from litesplit.errors import LitesplitError

T = TypeVar("T")
log = logging.getLogger(__name__)
# The event loop holds its tasks only by weak references.
_running: set[asyncio.Task[Any]] = set()


def start_task(work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
    """Run `work` in a task that is kept until it ends, and log its failure as "<name> failed"."""
    task = asyncio.create_task(work, name=name)
    _running.add(task)
    task.add_done_callback(_finish)
    return task


def _finish(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    error = None if task.cancelled() else task.exception()
    if isinstance(error, LitesplitError):
        log.warning("%s failed: %s", task.get_name(), error)
    elif error:
        log.error("%s failed", task.get_name(), exc_info=error)
