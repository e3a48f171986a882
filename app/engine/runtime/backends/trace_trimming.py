"""Bounding, in bytes, the traces that models keep for the input shapes that they have seen."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from cachetools import Cache, LRUCache

from litesplit.engine.runtime.backends.executable import Executable
from litesplit.engine.runtime.backends.torch.program import Program, Trace
from litesplit.engine.runtime.backends.torch.segment import TorchSegment

K = TypeVar("K")
V = TypeVar("V")
# What a recorded step, with its closure and its place in a stage, takes in Python's objects.
_STEP_BYTES = 2048
_sizes: WeakKeyDictionary[Trace, int] = WeakKeyDictionary()


def trace_bytes(trace: Trace) -> int:
    """The memory of a trace's steps, and of the constants that were folded for its shapes alone, such as masks."""
    values = (*trace.recording.constants.values(), *trace.known.values())
    # A broadcast takes less than its shape says, and a view of the weights less than their storage.
    sizes = {
        value.tensor.data_ptr(): min(value.tensor.nbytes, value.tensor.untyped_storage().nbytes())
        for value in values
        if not value.is_static
    }
    return _STEP_BYTES * len(trace.recording.steps) + sum(sizes.values())


def trim_traces(caches: Iterable[LRUCache[Any, Executable]], max_bytes: int) -> int:
    """Drop the executables' traces, least recently used first, until the rest fit. Returns how many went.

    Each graph's latest trace stays, and is not counted, so that a model of one shape is never traced twice.
    """
    spare = [
        (program, key, trace)
        for program in _programs(executable for cache in caches for _, executable in _peek_items(cache))
        for key, trace in sorted(_peek_items(program.traces), key=lambda item: item[1].last_used)[:-1]
    ]
    _sizes.update({trace: trace_bytes(trace) for _, _, trace in spare if trace not in _sizes})
    excess = sum(_sizes[trace] for _, _, trace in spare) - max_bytes
    dropped = 0
    for program, key, trace in sorted(spare, key=lambda item: item[2].last_used):
        if excess > 0:
            del program.traces[key]
            excess -= _sizes[trace]
            dropped += 1
    return dropped


def _peek_items(cache: LRUCache[K, V]) -> list[tuple[K, V]]:
    """The cache's items. Its own `items` would count as a use of each."""
    return [(key, Cache.__getitem__(cache, key)) for key in cache]


def _programs(executables: Iterable[Executable]) -> Iterator[Program]:
    for executable in executables:
        for segment in executable.segments:
            if isinstance(segment, TorchSegment):
                yield from (segment.program, *segment.program.callees.values())
