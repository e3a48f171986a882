"""Reading models from the store, in a worker that a failing store or model must not hold."""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

from cachetools import LRUCache

from litesplit.errors import DamagedModel, LitesplitError, StoreUnavailable
from litesplit.store.models import ModelStore

# After the store fails, requests fail at once for this long, so that queued ones do not each wait for its timeout.
STORE_BACKOFF_SECONDS = 1.0
# A model that failed slowly is left alone for so many times as long, so that asking for it cannot hold the worker.
_BACKOFF_FACTOR = 10
_PROBE_SECONDS = 1.0
_REMEMBERED_FAILURES = 1024


class _Failure(NamedTuple):
    error: LitesplitError
    retry_at: float
    # The version of the stored bytes that failed their hash. Any other version is tried at once.
    version: str | None


class ModelSource:
    def __init__(self, store: ModelStore) -> None:
        self.store = store
        # By model, or under None for the whole store.
        self._failures: LRUCache[str | None, _Failure] = LRUCache(_REMEMBERED_FAILURES)
        self._prober = ThreadPoolExecutor(1, "store")

    def content(self, model_id: str) -> bytes:
        start = time.monotonic()
        for key in None, model_id:
            failure = self._failures.get(key)
            if not failure or start >= failure.retry_at:
                continue
            if failure.version is None or failure.version == self.store.check_blob(model_id):
                raise type(failure.error)(str(failure.error))
        try:
            return self.store.content(model_id)
        except StoreUnavailable as error:
            if self._store_answers():
                self._note_failure(model_id, error, _BACKOFF_FACTOR * (time.monotonic() - start))
            else:
                self._note_failure(None, error, STORE_BACKOFF_SECONDS)
            raise
        except DamagedModel as error:
            pause = _BACKOFF_FACTOR * (time.monotonic() - start)
            self._note_failure(model_id, error, pause, self.store.check_blob(model_id))
            raise

    def _note_failure(self, key: str | None, error: LitesplitError, pause: float, version: str | None = None) -> None:
        # A copy, since the error's traceback holds the bytes.
        self._failures[key] = _Failure(type(error)(str(error)), time.monotonic() + pause, version)

    def _store_answers(self) -> bool:
        """Whether the rest of the store can be read. A silent one is not waited for a second time."""
        probe = self._prober.submit(self.store.is_reachable)
        is_done = bool(wait([probe], _PROBE_SECONDS).done)
        probe.cancel()
        return is_done and probe.result()

    def forget(self, model_id: str) -> None:
        self._failures.pop(model_id, None)
