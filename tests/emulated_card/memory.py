"""Global memory, shared memory and parameters, which check the bounds and the alignment of every access.

An access moves one item of up to 16 bytes for each thread in a mask, and a mask of None stands for all threads.
"""

import numpy as np

from tests.emulated_card.errors import Fault

# What shared memory and registers hold before they are written. As a float it is huge, and as a code it is not 0.
POISON = 0xDB
# A real card keeps the first kilobyte, and swizzling depends on the address.
SHARED_START = 1024
PARAMETER_STRIDE = 8


def both(mask, other):
    return other if mask is None else mask if other is None else mask & other


def _first(addresses, mask):
    """The address of the first thread in the mask."""
    if mask is None:
        return int(addresses.flat[0])
    addresses, mask = np.broadcast_arrays(addresses, mask)
    return int(addresses.flat[mask.argmax()])


def _refuse(wrong, addresses, mask, problem):
    if wrong.any() and (wrong := both(mask, wrong)).any():
        raise Fault(f"address {_first(addresses, wrong):#x} is {problem}")


def _check_alignment(addresses, size, mask):
    if size > 1:
        _refuse((addresses & (size - 1)) != 0, addresses, mask, f"not aligned to {size} bytes")


def _items(content, size):
    return content[: len(content) // size * size].view(f"V{size}")


def _scatter(items, indices, values, mask):
    if mask is None:
        indices, values = np.broadcast_arrays(indices, values)
    else:
        indices, values, mask = np.broadcast_arrays(indices, values, mask)
        indices, values = indices[mask], values[mask]
    items.put(indices, values)


def _gather(items, indices):
    # A thread outside the mask may hold any address.
    return items.take(indices, mode="clip")


def memories_of(arguments, buffers):
    """By state space, what all blocks of a launch can reach: its integer arguments, and its tensors' bytes."""
    parameters = np.array(arguments, f"u{PARAMETER_STRIDE}").view(np.uint8)
    return {"param": Buffers([(0, parameters)]), "global": Buffers([(each.ctypes.data, each) for each in buffers])}


class Buffers:
    """Arrays of bytes, each with its address. Nothing between them can be reached."""

    def __init__(self, buffers):
        self.buffers = buffers

    def load(self, addresses, size, mask):
        loaded = None
        for items, indices, inside in self._locate(addresses, size, mask):
            values = _gather(items, indices)
            loaded = values if loaded is None else np.where(inside, values, loaded)
        return loaded

    def store(self, addresses, values, mask):
        for items, indices, inside in self._locate(addresses, values.itemsize, mask):
            _scatter(items, indices, values, inside)

    def _locate(self, addresses, size, mask):
        """For each buffer that is reached: its items, each thread's index into them, and the threads that reach it."""
        _check_alignment(addresses, size, mask)
        addresses = addresses.astype(np.uint64, copy=False)
        while True:
            start, items = self._items_around(_first(addresses, mask), size)
            indices = (addresses - start) >> (size.bit_length() - 1)
            inside = indices < len(items)
            is_all = inside.all()
            yield items, indices.view(np.int64), mask if is_all else both(mask, inside)
            if is_all or not (mask := both(mask, ~inside)).any():
                return

    def _items_around(self, address, size):
        for start, buffer in self.buffers:
            if start <= address <= start + len(buffer) - size:
                skipped = -start % size
                return start + skipped, _items(buffer[skipped:], size)
        raise Fault(f"address {address:#x} is out of bounds: no tensor of the launch has {size} byte(s) there")


class SharedMemory:
    """The shared memory of several blocks. Addresses have the block as their first axis, or are the same for all."""

    def __init__(self, blocks, size):
        self.size = size
        stride = (size // 16 + 1) * 16
        self.content = np.full(blocks * stride, POISON, np.uint8)
        self.starts = np.arange(blocks)[:, None] * stride

    def load(self, addresses, size, mask):
        return _gather(_items(self.content, size), self._indices(addresses, size, mask))

    def store(self, addresses, values, mask):
        _scatter(_items(self.content, values.itemsize), self._indices(addresses, values.itemsize, mask), values, mask)

    def _indices(self, addresses, size, mask):
        _check_alignment(addresses, size, mask)
        offsets = addresses.astype(np.int64) - SHARED_START
        outside = (offsets < 0) | (offsets > self.size - size)
        _refuse(outside, addresses, mask, f"out of bounds: shared memory has {self.size} bytes")
        shift = size.bit_length() - 1
        return (self.starts >> shift) + (offsets >> shift)
