"""Moving data between registers, parameters and memory."""

from typing import NamedTuple

import numpy as np

from tests.emulated_card.errors import Unsupported
from tests.emulated_card.instructions.table import decodes
from tests.emulated_card.memory import POISON, both
from tests.emulated_card.operands import address_reader, dtype_of, packed, parts, reader, stacked, unpacked, writer

_T = "(?P<t>[subf](?:8|16|32|64))"
# These only advise the caches.
_HINTS = r"(?:\.(?:nc|ca|cg|cs|wb|wt|L1::evict_(?:first|last)|L2::(?:64|128|256)B))*"
_ACCESS = rf"(?P<space>global|shared)(?:::cta)?{_HINTS}(?:\.v[24])?\.{_T}"


@decodes(r"mov\.(?P<t>pred|[subf](?:16|32|64))")
def move(destination, source, t):
    if isinstance(source, list):
        return _join(destination, source, t)
    if isinstance(destination, list):
        return _split(destination, source, t)
    write, read = writer(destination, t), reader(source, t)
    return lambda threads, mask: write(threads, read(threads), mask)


def _part_of(t, vector):
    return f"b{int(t[1:]) // len(vector)}"


def _vector_reader(vector, t):
    reads = [reader(part, t) for part in parts(vector)]
    return lambda threads: stacked([read(threads) for read in reads])


def _vector_writer(vector, t):
    writes = [writer(part, t) for part in parts(vector)]

    def write_all(threads, values, mask):
        elements = unpacked(values, dtype_of(t))
        for position, write in enumerate(writes):
            write(threads, elements[..., position], mask)

    return write_all


def _join(destination, vector, t):
    write, read = writer(destination, t), _vector_reader(vector, _part_of(t, vector))
    return lambda threads, mask: write(threads, packed(read(threads), dtype_of(t)), mask)


def _split(vector, source, t):
    write, read = _vector_writer(vector, _part_of(t, vector)), reader(source, t)
    return lambda threads, mask: write(threads, read(threads), mask)


@decodes(rf"ld\.(?P<space>param)(?:::entry)?\.{_T}")
@decodes(rf"ld\.{_ACCESS}")
def load(destination, address, space, t):
    write, addresses = _vector_writer(destination, t), address_reader(address)
    size = len(parts(destination)) * dtype_of(t).itemsize
    return lambda threads, mask: write(threads, threads.memories[space].load(addresses(threads), size, mask), mask)


@decodes(rf"st\.{_ACCESS}")
def store(address, source, space, t):
    read, addresses = _vector_reader(source, t), address_reader(address)
    return lambda threads, mask: threads.memories[space].store(addresses(threads), packed(read(threads)), mask)


class _Copy(NamedTuple):
    addresses: np.ndarray
    values: np.ndarray
    mask: np.ndarray | None
    group: np.ndarray


@decodes(rf"cp\.async\.c[ag]\.shared(?:::cta)?\.global{_HINTS}")
def start_copy(destination, source, size, source_size=None):
    """Until the copy is waited for, its destination holds neither the old bytes nor the new ones."""
    destinations, sources = address_reader(destination), address_reader(source)
    source_sizes = reader(size if source_size is None else source_size, "u32")
    zeros, poison = (packed(np.full((1, 1, size), byte, np.uint8)) for byte in (0, POISON))

    def step(threads, mask):
        sizes = source_sizes(threads)
        if both(mask, (sizes != 0) & (sizes != size)).any():
            raise Unsupported("only a part of an item is copied")
        values, reading = zeros, both(mask, sizes != 0)
        if reading.any():
            values = np.where(reading, threads.memories["global"].load(sources(threads), size, reading), zeros)
        threads.memories["shared"].store(destinations(threads), poison, mask)
        threads.copies.append(_Copy(destinations(threads), values, mask, threads.committed_groups))

    return step


@decodes(r"cp\.async\.commit_group")
def commit_copies():
    def step(threads, mask):
        threads.committed_groups = threads.committed_groups + (1 if mask is None else mask)

    return step


@decodes(r"cp\.async\.wait_group")
def wait_for_copies(groups_left):
    def step(threads, mask):
        copies, threads.copies = threads.copies, []
        for copy in copies:
            is_due = both(mask, threads.committed_groups - copy.group > groups_left)
            if is_due.all():
                threads.memories["shared"].store(copy.addresses, copy.values, copy.mask)
                continue
            if is_due.any():
                threads.memories["shared"].store(copy.addresses, copy.values, both(copy.mask, is_due))
                copy = copy._replace(mask=both(copy.mask, ~is_due))
            threads.copies.append(copy)

    return step
