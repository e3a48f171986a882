"""The models that a worker holds, and their timings for the target `auto`, which it shares through the store."""

import gc
import hashlib
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import version

import torch

from litesplit import __version__
from litesplit.config import Limits
from litesplit.engine.results.encoding import to_plain
from litesplit.engine.results.runs import Timing
from litesplit.engine.runtime.backends.torch.device import Device
from litesplit.engine.runtime.backends.trace_trimming import trim_traces
from litesplit.engine.runtime.runner import ModelRunner
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import DiskFull, StoreUnavailable
from litesplit.store.models import ModelStore
from litesplit.system.heap import release_freed_memory
from litesplit.system.memory import PROCESS_MEMORY
from litesplit.workers.ipc.supervision import WorkerSpec
from litesplit.workers.worker.memory import resident_bytes
from litesplit.workers.worker.model_source import ModelSource

# The share of a GPU's memory that models may hold. The rest is for the batches.
_GPU_SHARE = 0.7
# The share that models may hold of what the machine or the container leaves to a worker.
_HOST_SHARE = 0.7
# The share of a worker's memory for what its models keep for each input shape.
_SHAPES_SHARE = 0.125


class ModelCache:
    def __init__(self, store: ModelStore, limits: Limits, device: Device, spec: WorkerSpec) -> None:
        self.source = ModelSource(store)
        self.limits = limits
        self.device = device
        self.spec = spec
        self.loaded: OrderedDict[str, ModelRunner] = OrderedDict()
        self.ids: Sequence[str] = ()
        self._idle_bytes = resident_bytes()
        # What the worker held when it last dropped the interpreters and traces of a model that alone is over budget.
        self._floor_bytes: int | None = None

    def get(self, model_id: str) -> ModelRunner:
        if model_id not in self.loaded:
            model = read_model(self.source.content(model_id), self.limits)
            timings = partial(stored_timing, self.source.store, model_id)
            self.loaded[model_id] = ModelRunner(
                model=model, device=self.device, threads=self.spec.threads, limits=self.limits, timing_store=timings
            )
            self.ids = tuple(sorted(self.loaded))
            self._floor_bytes = None
            self.trim()
        self.loaded.move_to_end(model_id)
        return self.loaded[model_id]

    def forget(self, model_id: str) -> None:
        self.source.forget(model_id)
        if self.loaded.pop(model_id, None):
            self.ids = tuple(sorted(self.loaded))
            self._release_memory()

    def _release_memory(self) -> None:
        gc.collect()
        release_freed_memory()
        self.device.release_memory()

    def reclaiming(self) -> Iterator[None]:
        """Make room for a request in stages: freed memory, each model's interpreters and traces, and then models."""
        self._release_memory()
        yield
        for runner in list(self.loaded.values()):
            if runner.executables:
                runner.executables.clear()
                self._release_memory()
                yield
        while len(self.loaded) > 1:
            self.forget(next(iter(self.loaded)))
            yield

    @property
    def budget_bytes(self) -> int:
        """What the worker may hold between requests, above an idle one."""
        return min(self.limits.worker_memory_bytes, int(_HOST_SHARE * PROCESS_MEMORY.recent.at_most))

    def trim(self, only_if_over: bool = False) -> None:
        """Evicts traces by their size, and models by the process's resident memory, since LiteRT reports none.

        The latest model always stays. `only_if_over` leaves freed memory with the allocator while the budget holds.
        """
        if trim_traces((runner.executables for runner in self.loaded.values()), self._shapes_budget):
            self._release_memory()
        if only_if_over and not self._is_over_budget():
            return
        release_freed_memory()
        if len(self.loaded) > 1 and self._is_over_budget():
            self.device.release_memory()
        while len(self.loaded) > 1 and self._is_over_budget():
            self.forget(next(iter(self.loaded)))
            if self._is_gpu_full():
                self.device.release_memory(with_graphs=True)
        if self.loaded and self._held_bytes > self.budget_bytes:
            self._shrink_last_model()

    def _shrink_last_model(self) -> None:
        """Drop the one model's interpreters and traces. An interpreter keeps the memory of the largest shape it saw.

        A model that needs as much again when it next runs is left alone, until it has grown by its shapes' share.
        """
        (runner,) = self.loaded.values()
        if not runner.executables:
            return
        if self._floor_bytes is None or self._held_bytes > self._floor_bytes + self._shapes_budget:
            self._floor_bytes = self._held_bytes
            runner.executables.clear()
            self._release_memory()

    @property
    def _shapes_budget(self) -> int:
        return int(_SHAPES_SHARE * self.budget_bytes)

    def _is_gpu_full(self) -> bool:
        used, total = self.device.memory
        return used > _GPU_SHARE * total / self.spec.workers_on_device

    @property
    def _held_bytes(self) -> int:
        """Pinned memory may count twice, as some drivers show it as resident."""
        return resident_bytes() - self._idle_bytes + self.device.pinned_bytes

    def _is_over_budget(self) -> bool:
        return self._is_gpu_full() or self._held_bytes > self.budget_bytes


log = logging.getLogger(__name__)
_VERSIONS = __version__, torch.__version__, version("ai-edge-litert")


def stored_timing(
    store: ModelStore, model_id: str, conditions: tuple[object, ...], measure: Callable[[], Timing]
) -> Timing:
    """The timing in the store, or else a new one, which is stored unless the store is away or full."""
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
