"""What the target `auto` has measured, remembered in the store for every worker of the same kind."""

import hashlib
import logging
from collections.abc import Callable
from importlib.metadata import version

import torch

from litesplit import __version__
from litesplit.engine.results.encoding import to_plain
from litesplit.engine.results.runs import Timing
from litesplit.errors import DiskFull, StoreUnavailable
from litesplit.store.models import ModelStore

log = logging.getLogger(__name__)
_VERSIONS = __version__, torch.__version__, version("ai-edge-litert")


def stored_timing(
    store: ModelStore, model_id: str, conditions: tuple[object, ...], measure: Callable[[], Timing]
) -> Timing:
    """Measures only if the store has none. A store that is away or full costs only the remembering."""
    key = hashlib.sha256(repr((_VERSIONS, *conditions)).encode()).hexdigest()
    try:
        if known := store.tuned(model_id, key):
            return Timing.from_plain(known)
    except StoreUnavailable as error:
        log.warning("The stored timings of %s cannot be read, so they are measured again: %s", model_id, error)
    measured = measure()
    try:
        # Another worker may have finished first, and all should run the plan that is shown.
        if known := store.tuned(model_id, key):
            return Timing.from_plain(known)
        if not measured.torch_failure:
            store.remember_tuned(model_id, key, to_plain(measured))
    except (StoreUnavailable, DiskFull) as error:
        log.warning("The timings of %s cannot be stored: %s", model_id, error)
    return measured
