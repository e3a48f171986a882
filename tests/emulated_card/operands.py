"""Functions that read and write an instruction's operands as one of PTX's types.

Registers hold unsigned bits. A packed type such as `f16x2` is read with its elements along a third axis.
"""

from functools import cache

import numpy as np

from tests.emulated_card.errors import Unsupported
from tests.emulated_card.parser import Register
from tests.emulated_card.threads import STORAGE

_KINDS = {"s": "i", "u": "u", "b": "u", "f": "f"}


@cache
def dtype_of(type_):
    """The NumPy type of a value, or of each element if it is packed."""
    return np.dtype(bool if type_ == "pred" else f"{_KINDS[type_[0]]}{int(type_[1:].partition('x')[0]) // 8}")


@cache
def _storage_of(type_):
    count = int(type_.partition("x")[2] or 1)
    return STORAGE[1 if type_ == "pred" else 8 * dtype_of(type_).itemsize * count]


def unpacked(values, dtype):
    """The elements that each value's bytes hold, along a new last axis."""
    return values[..., None].view(dtype)


def packed(elements, dtype=None):
    """The last axis as one value, which by default is raw bytes."""
    return np.ascontiguousarray(elements).view(dtype or f"V{elements.shape[-1] * elements.itemsize}")[..., 0]


def stacked(values):
    return np.stack(np.broadcast_arrays(*values), -1)


def _typed(bits, type_):
    bits = bits.astype(_storage_of(type_), copy=False)
    return unpacked(bits, dtype_of(type_)) if "x" in type_ else bits.view(dtype_of(type_))


@cache
def _integer(number, type_):
    return _typed(np.full((1, 1), number % (1 << 64), np.uint64), type_)


def _constant(number, type_):
    dtype = dtype_of(type_)
    if isinstance(number, int) and (dtype.kind != "f" or "x" in type_):
        return _integer(number, type_)
    if isinstance(number, int | np.floating) and dtype.kind == "f":
        return np.full((1, 1), number, dtype)
    if isinstance(number, np.floating):
        return np.full((1, 1), number).view(dtype)
    raise Unsupported(f"{number} is no operand of type {type_}")


def reader(operand, type_):
    """A function of the threads that gives the operand's value. A wider register gives its low bits."""
    if not isinstance(operand, Register):
        value = _constant(operand, type_)
        return lambda threads: value
    slot, dtype = operand.slot, dtype_of(type_)
    if STORAGE[operand.bits] != _storage_of(type_) or "x" in type_:
        return lambda threads: _typed(threads.registers[slot], type_)
    return lambda threads: threads.registers[slot].view(dtype)


def writer(operand, type_):
    """A function of the threads, a value and a mask that sets the operand. A wider register extends the value."""
    if operand is None:
        return lambda threads, value, mask: None
    if not isinstance(operand, Register):
        raise Unsupported(f"{operand} cannot be written as {type_}")
    slot, dtype, storage = operand.slot, dtype_of(type_), STORAGE[operand.bits]
    is_packed = "x" in type_
    is_narrow = dtype.itemsize < storage.itemsize

    def write(threads, value, mask):
        value = value.astype(dtype, copy=False)
        bits = packed(value, storage) if is_packed else value.astype(storage) if is_narrow else value.view(storage)
        threads.registers[slot] = bits if mask is None else np.where(mask, bits, threads.registers[slot])

    return write


def address_reader(address):
    if not isinstance(address.base, Register):
        return reader(address.base + address.offset, "u32")
    slot, offset = address.base.slot, address.offset % (1 << address.base.bits)
    return lambda threads: threads.registers[slot] + offset if offset else threads.registers[slot]


def parts(operand):
    """The registers of a vector, or a lone one as a vector of one."""
    return operand if isinstance(operand, list) else [operand]
