"""Bounding, in bytes, the traces that models keep for the input shapes that they have seen."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from cachetools import Cache, LRUCache

from litesplit.engine.runtime.backends.executable import Executable
from litesplit.engine.runtime.backends.torch.program import Program
from litesplit.engine.runtime.backends.torch.segment import TorchSegment

K = TypeVar("K")
V = TypeVar("V")


def trim_traces(caches: Iterable[LRUCache[Any, Executable]], max_bytes: int) -> int:
    """Drop the executables' traces, least recently used first, until the rest fit. Returns how many went.

    Each graph's latest trace stays, and is not counted, so that a model of one shape is never traced twice.
    """
    spare = [
        (program, key, trace)
        for program in _programs(executable for cache in caches for _, executable in _peek_items(cache))
        for key, trace in sorted(_peek_items(program.traces), key=lambda item: item[1].last_used)[:-1]
    ]
    excess = sum(trace.nbytes for _, _, trace in spare) - max_bytes
    dropped = 0
    for program, key, trace in sorted(spare, key=lambda item: item[2].last_used):
        if excess > 0:
            del program.traces[key]
            excess -= trace.nbytes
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
