"""What a run of a model needs in memory, from its inputs' shapes, and whether it can have that."""

import threading
from collections import deque
from contextlib import suppress
from functools import lru_cache, partial
from math import prod
from typing import NamedTuple

from cachetools import LRUCache

from litesplit.config import Limits
from litesplit.engine.options import Precision, TargetName, TargetOptions
from litesplit.engine.runtime.backends.targets import plan_for
from litesplit.engine.runtime.backends.torch.device import Device
from litesplit.engine.runtime.memory.footprint import Footprint, footprint
from litesplit.engine.runtime.memory.run_shapes import with_run_shapes
from litesplit.engine.tflite.dtypes import Shape
from litesplit.engine.tflite.graph import Signature, TfliteModel
from litesplit.errors import OutOfMemory
from litesplit.system.memory import NEGLIGIBLE_BYTES, PROCESS_MEMORY, check_sample_limit, inputs_of

# The shapes of one sample's inputs, in the order of its signature.
Shapes = tuple[Shape, ...]
_CACHED_SHAPES = 1024
_KEPT_FOOTPRINTS = 8
# An output is held for its sample, then joined with the others, and then copied to whoever asked.
_OUTPUT_COPIES = 3
# Each of two runs holds a tensor and gives out a copy, and their difference is taken in doubles.
_COMPARED_COPIES = 5


class Need(NamedTuple):
    """The bytes of one sample under one plan."""

    # On the host at the peak of its run, and from its start until its batch ends.
    peak: int
    held: int
    outputs: int
    on_gpu: int

    def of_samples(self, count: int) -> int:
        """The least that so many samples take on the host, which is when they run one by one."""
        return self.peak + _OUTPUT_COPIES * self.outputs * (count - 1)


class MemoryNeeds:
    def __init__(self, model: TfliteModel, device: Device, limits: Limits) -> None:
        self._model = model
        self._device = device
        self._limits = limits
        self._is_on_host = device.torch_device.type == "cpu"
        # Any thread may admit a request, and even a lookup changes these caches.
        self._lock = threading.Lock()
        self._bounds: LRUCache[tuple[str, Shapes, TargetOptions, Precision], Need] = LRUCache(_CACHED_SHAPES)
        self._footprints: LRUCache[tuple[str, Shapes], Footprint] = LRUCache(_CACHED_SHAPES)
        # For each signature, the footprints that were last worked out, from which those of other shapes are bounded.
        self._known: dict[str, deque[tuple[Shapes, Footprint]]] = {}
        self._delegated_share = lru_cache(_CACHED_SHAPES)(partial(_delegated_share, model))

    def admit(
        self, signature: Signature, shapes: Shapes, target_options: TargetOptions, precision: Precision, count: int = 1
    ) -> tuple[TargetOptions, Need]:
        """The plan for so many samples, and the need of each. Raises `OutOfMemory` if they cannot fit.

        The plan is `target_options`, unless that is `auto` and there is no room to hold both backends' memory.
        """
        key = signature.key, shapes, target_options, precision
        with self._lock:
            try:
                need = self._bounds[key]
            except KeyError:
                need = self._bounds[key] = self._need(self._bound(signature, shapes), target_options, precision, None)
        if self._is_ample(need, count):
            return target_options, need
        need = self.exact(signature, shapes, target_options, precision)
        with self._lock:
            self._bounds[key] = need
        subject = inputs_of(shapes)
        if target_options.target == TargetName.AUTO:
            if self._fits_twice(need, count):
                # Less may be freed than was counted on.
                with suppress(OutOfMemory):
                    PROCESS_MEMORY.require(need.of_samples(count), subject)
                    return target_options, need
            target_options, need = self._leaner_plan(signature, shapes, target_options, precision, count)
        self._check_limits(need, subject)
        many = f", for {count:,} samples," if count > 1 else ""
        PROCESS_MEMORY.require(need.of_samples(count), subject + many)
        return target_options, need

    def check_timing(
        self, signature: Signature, shapes: Shapes, target_options: TargetOptions, precision: Precision
    ) -> None:
        """Raise `OutOfMemory` unless `auto` has room to hold both backends' memory, as it does to time them."""
        if self.admit(signature, shapes, target_options, precision)[0] is not target_options:
            needed = self.exact(signature, shapes, target_options, precision).peak
            PROCESS_MEMORY.require(needed, "Timing the plans of the target auto")

    def check_comparison(self, signature: Signature, shapes: Shapes, need: Need) -> None:
        """Raise `OutOfMemory` unless there is room to keep every tensor of the plan's run and of the reference's."""
        found = self._bound(signature, shapes)
        if not PROCESS_MEMORY.is_ample_for(_COMPARED_COPIES * found.tensors):
            found = self.footprint(signature, shapes)
        PROCESS_MEMORY.require(need.peak + _COMPARED_COPIES * found.tensors, "Comparing every tensor at these shapes")

    def exact(self, signature: Signature, shapes: Shapes, target_options: TargetOptions, precision: Precision) -> Need:
        return self._need(self.footprint(signature, shapes), target_options, precision, signature.subgraph)

    def footprint(self, signature: Signature, shapes: Shapes) -> Footprint:
        with self._lock:
            if found := self._footprints.get((signature.key, shapes)):
                return found
        with self._device.preparing():
            given = dict(zip(signature.inputs.values(), shapes, strict=True))
            found = footprint(with_run_shapes(self._model, signature.subgraph, given, self._device.progress))
        with self._lock:
            self._footprints[signature.key, shapes] = found
            self._known_footprints(signature).append((shapes, found))
        return found

    def _known_footprints(self, signature: Signature) -> deque[tuple[Shapes, Footprint]]:
        if signature.key not in self._known:
            graph = self._model.graphs[signature.subgraph]
            stored = footprint([graph, *(self._model.graphs[index] for index in self._model.reachable(graph.nodes))])
            shapes = tuple(graph.tensors[index].shape for index in signature.inputs.values())
            self._known[signature.key] = deque([(shapes, stored)], _KEPT_FOOTPRINTS)
        return self._known[signature.key]

    def _bound(self, signature: Signature, shapes: Shapes) -> Footprint:
        """A cheap upper bound: a known footprint times the square of the inputs' growth, as attention grows."""
        known = list(self._known_footprints(signature))
        return min(found.times(max(map(_growth, before, shapes), default=1) ** 2) for before, found in known)

    def _need(
        self, found: Footprint, target_options: TargetOptions, precision: Precision, subgraph: int | None
    ) -> Need:
        """The need under that plan. Without a `subgraph`, a plan with torch is taken to use both backends."""
        if target_options.target == TargetName.CPU:
            uses_litert, uses_torch = True, False
        elif subgraph is None or target_options.target == TargetName.AUTO:
            uses_litert = uses_torch = True
        else:
            share = self._delegated_share(subgraph, target_options)
            uses_litert, uses_torch = share < 1, share > 0
        on_torch = uses_torch * (found.torch_exact if precision is Precision.EXACT else found.torch_fast)
        # An output is copied to whoever asked, and from a GPU through a buffer.
        torch_on_host = max(on_torch, 2 * found.outputs) if self._is_on_host else found.inputs + 3 * found.outputs
        return Need(
            peak=uses_litert * found.litert + uses_torch * torch_on_host,
            held=found.live if uses_litert and uses_torch else found.inputs + found.outputs,
            outputs=found.outputs,
            on_gpu=0 if self._is_on_host else on_torch,
        )

    def _is_ample(self, need: Need, count: int) -> bool:
        needed = need.peak if count == 1 else need.of_samples(count)
        return self._is_within_limits(need) and PROCESS_MEMORY.is_ample_for(needed)

    def _fits_twice(self, need: Need, count: int) -> bool:
        return self._is_within_limits(need) and 2 * need.of_samples(count) <= PROCESS_MEMORY.recent.at_most

    def _is_within_limits(self, need: Need) -> bool:
        fits_gpu = need.on_gpu <= NEGLIGIBLE_BYTES or need.on_gpu <= self._device.usable_bytes
        return fits_gpu and need.peak <= self._limits.max_model_memory_bytes

    def _leaner_plan(
        self, signature: Signature, shapes: Shapes, target_options: TargetOptions, precision: Precision, count: int
    ) -> tuple[TargetOptions, Need]:
        """LiteRT alone if it has room to spare, and else the backend that needs less."""
        plans = [target_options._replace(target=target) for target in (TargetName.CPU, TargetName.TORCH)]
        needs = [(plan, self.exact(signature, shapes, plan, precision)) for plan in plans]
        if self._fits_twice(needs[0][1], count):
            return needs[0]
        return min(needs, key=lambda each: (not self._is_within_limits(each[1]), each[1].peak))

    def _check_limits(self, need: Need, subject: str) -> None:
        check_sample_limit(need.peak, subject, self._limits)
        if not self._is_within_limits(need):
            raise OutOfMemory(
                f"{subject} would need about {need.on_gpu:,} bytes, but the GPU's memory leaves "
                f"{self._device.usable_bytes:,} for this process, whatever "
                f"{self._limits.variable('max_model_memory_bytes')} allows: send smaller ones, or use the target cpu."
            )


def _delegated_share(model: TfliteModel, subgraph: int, target_options: TargetOptions) -> float:
    claimed = plan_for(model, target_options).splits[subgraph].claimed
    return len(claimed) / max(len(model.graphs[subgraph].nodes), 1)


def _growth(before: Shape, shape: Shape) -> float:
    """How many times larger a tensor is, if no dimension that has shrunk makes up for one that has grown."""
    if len(before) != len(shape):
        return max(prod(shape), 1)
    return prod(max(new / max(old, 1), 1) for old, new in zip(before, shape, strict=True))
