"""The models that a worker holds."""

import gc
import time
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

from litesplit.config import Limits
from litesplit.engine.backends.torch.device import Device
from litesplit.engine.runner import ModelRunner
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import StoreUnavailable
from litesplit.heap import release_freed_memory
from litesplit.store.models import ModelStore
from litesplit.workers.ipc.worker_spec import WorkerSpec
from litesplit.workers.worker.memory import resident_bytes
from litesplit.workers.worker.stored_timings import stored_timing

# The rest of a GPU is for the batches.
_GPU_SHARE = 0.7
# After the store fails, requests fail at once for this long, so that queued ones do not each wait for its timeout.
STORE_BACKOFF_SECONDS = 1.0


class ModelCache:
    def __init__(self, store: ModelStore, limits: Limits, device: Device, spec: WorkerSpec) -> None:
        self.store, self.limits, self.device, self.spec = store, limits, device, spec
        self.loaded: OrderedDict[str, ModelRunner] = OrderedDict()
        self.ids: Sequence[str] = ()
        self._idle_bytes = resident_bytes()
        self._store_failure, self._retry_at = "", 0.0

    def _content(self, model_id: str) -> bytes:
        if time.monotonic() < self._retry_at:
            raise StoreUnavailable(self._store_failure)
        try:
            return self.store.content(model_id)
        except StoreUnavailable as error:
            self._store_failure, self._retry_at = str(error), time.monotonic() + STORE_BACKOFF_SECONDS
            raise

    def get(self, model_id: str) -> ModelRunner:
        if model_id not in self.loaded:
            model = read_model(self._content(model_id), self.limits)
            timings = partial(stored_timing, self.store, model_id)
            self.loaded[model_id] = ModelRunner(
                model, self.device, self.spec.threads, self.limits, timing_store=timings
            )
            self.ids = tuple(sorted(self.loaded))
            self.trim()
        self.loaded.move_to_end(model_id)
        return self.loaded[model_id]

    def forget(self, model_id: str) -> None:
        if self.loaded.pop(model_id, None):
            self.ids = tuple(sorted(self.loaded))
            gc.collect()
            release_freed_memory()
            self.device.release_memory()

    def trim(self) -> None:
        """Evicts models by the process's resident memory, since LiteRT reports none. The latest model always stays."""
        release_freed_memory()
        if len(self.loaded) > 1 and self._is_over_budget():
            self.device.release_memory()
        while len(self.loaded) > 1 and self._is_over_budget():
            self.forget(next(iter(self.loaded)))
            if self._is_gpu_full():
                self.device.release_memory(with_graphs=True)

    def _is_gpu_full(self) -> bool:
        used, total = self.device.memory
        return used > _GPU_SHARE * total / self.spec.workers_on_device

    def _is_over_budget(self) -> bool:
        """Whether the worker holds too much. Pinned memory may count twice, as some drivers show it as resident."""
        held = resident_bytes() - self._idle_bytes + self.device.pinned_bytes
        return self._is_gpu_full() or held > self.limits.worker_memory_bytes
