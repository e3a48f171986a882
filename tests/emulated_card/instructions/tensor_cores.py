"""Matrix products, and the loads and stores of their fragments.

Across a warp, one register is a core matrix: 8 rows of 16 bytes, with four neighbouring lanes to a row.
"""

import numpy as np

from tests.emulated_card.errors import Unsupported
from tests.emulated_card.instructions.table import decodes
from tests.emulated_card.memory import both
from tests.emulated_card.operands import address_reader, dtype_of, packed, parts, reader, unpacked, writer
from tests.emulated_card.threads import WARP

_ROWS = 8
_ROW_BYTES = 16
_WARPGROUP = 4 * WARP
# By a descriptor's two highest bits, the bytes over which a row is swizzled.
_SWIZZLE_BYTES = np.array([16, 128, 64, 32])
_FRAGMENTS = r"\.sync\.aligned\.m8n8\.x[124](?P<transposes>\.trans)?\.shared(?:::cta)?\.b16"
_SATURATES = r"(?P<saturates>\.satfinite)?"
_FACTORS = r"(?P<total>s32|f32)\.(?P<left>[su]8|f16|tf32)\.(?P<right>[su]8|f16|tf32)"


def _core_matrices(threads, reads):
    """Registers as bytes [warp, register, row, byte]."""
    words = np.stack([threads.by_warp(read(threads)) for read in reads], 1)
    return words.view(np.uint8).reshape(-1, len(reads), _ROWS, _ROW_BYTES)


def _transposed(matrices):
    """Each core matrix, transposed as 8 x 8 elements of 16 bits."""
    return np.ascontiguousarray(matrices.view(np.uint16).swapaxes(-1, -2)).view(np.uint8)


def _words(registers):
    return [reader(register, "b32") for register in parts(registers)]


@decodes(f"ldmatrix{_FRAGMENTS}", collective=True)
def load_matrices(registers, address, transposes):
    """Each of the first lanes gives the address of one row."""
    writes, addresses = [writer(register, "b32") for register in parts(registers)], address_reader(address)

    def step(threads, mask):
        gives_row = both(mask, threads.lanes < _ROWS * len(writes))
        rows = threads.by_warp(threads.memories["shared"].load(addresses(threads), _ROW_BYTES, gives_row))
        matrices = unpacked(rows, np.uint8).reshape(len(rows), -1, _ROWS, _ROW_BYTES)
        words = (_transposed(matrices) if transposes else matrices).view(np.uint32)
        for position, write in enumerate(writes):
            write(threads, words[:, position].reshape(threads.shape), mask)

    return step


@decodes(f"stmatrix{_FRAGMENTS}", collective=True)
def store_matrices(address, registers, transposes):
    reads, addresses = _words(registers), address_reader(address)

    def step(threads, mask):
        matrices = _core_matrices(threads, reads)
        rows = packed(_transposed(matrices) if transposes else matrices).reshape(len(matrices), -1)
        by_lane = np.tile(rows, WARP // rows.shape[1]).reshape(threads.shape)
        threads.memories["shared"].store(addresses(threads), by_lane, both(mask, threads.lanes < rows.shape[1]))

    return step


def _numbers(matrix, type_):
    """A matrix of bytes as floats, in which one instruction's sum of integers is exact."""
    matrix = np.ascontiguousarray(matrix)
    if type_ == "tf32":
        return (matrix.view(np.uint32) >> 13 << 13).view(np.float32).astype(np.float64)
    return matrix.view(dtype_of(type_)).astype(np.float64 if type_ == "f16" else np.float32)


def _from_registers(threads, reads, rows):
    """Bytes [warp, row, byte]. The registers go down the rows first, and then along them."""
    cores = _core_matrices(threads, reads)
    by_column = packed(cores).reshape(len(cores), -1, rows)
    return np.ascontiguousarray(by_column.swapaxes(1, 2)).view(np.uint8)


def _accumulator(destinations, addends, total, saturates):
    """A function that adds products [warp, 16, column] to the addends. Four registers hold each 8 columns."""
    writes, reads = [writer(each, total) for each in destinations], [reader(each, total) for each in addends]
    exact, limits = np.int64 if total == "s32" else np.float64, np.iinfo(np.int32)

    def accumulate(threads, products, mask, keeps_addends=None):
        # As [warp, half of the rows, row, 8 columns, lane of the row, column of the lane].
        split = products.reshape(len(products), 2, _ROWS, -1, 4, 2)
        sums = split.transpose(3, 1, 5, 0, 2, 4).astype(exact, order="C").reshape(-1, *threads.shape)
        for fragment, read in zip(sums, reads, strict=True):
            fragment += read(threads) if keeps_addends is None else np.where(keeps_addends, read(threads), 0)
        if saturates:
            sums = sums.clip(limits.min, limits.max)
        for fragment, write in zip(sums, writes, strict=True):
            write(threads, fragment, mask)

    return accumulate


@decodes(rf"mma\.sync\.aligned\.m16n8k\d+\.row\.col{_SATURATES}\.{_FACTORS}\.(?P=total)", collective=True)
def warp_product(d, a, b, c, saturates, total, left, right):
    accumulate, a_words, b_words = _accumulator(d, c, total, saturates), _words(a), _words(b)

    def step(threads, mask):
        rows = _numbers(_from_registers(threads, a_words, 16), left)
        columns = _numbers(_from_registers(threads, b_words, 8), right)
        accumulate(threads, rows @ columns.swapaxes(1, 2), mask)

    return step


def _from_descriptor(threads, read, rows, is_transposed, mask):
    """Bytes [warpgroup, row, 32] from shared memory. Transposed, its 16-bit elements lie next to the next row's."""
    blocks = threads.shape[0]
    descriptors = np.broadcast_to(read(threads), threads.shape)[:, ::_WARPGROUP, None, None]
    active = None if mask is None else np.broadcast_to(mask, threads.shape)[:, ::_WARPGROUP, None, None]
    if both(active, descriptors >> 49 & 7 != 0).any():
        raise Unsupported("the matrix descriptor has a base offset")
    start, leading, stride = ((descriptors >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
    width = _SWIZZLE_BYTES[descriptors >> 62 & 3]

    # A line is contiguous but for swizzling: a row, or if transposed, one of the 16 summed terms of every row.
    lines, line_bytes = (16, 2 * rows) if is_transposed else (rows, 32)
    line, byte = np.arange(lines)[:, None], np.arange(0, line_bytes, _ROW_BYTES)
    if is_transposed:
        leading, stride = np.where(width == 16, (stride, leading), (leading, stride))
    addresses = start + line // _ROWS * stride + line % _ROWS * width + byte // width * leading + byte % width
    addresses ^= (addresses >> 7) % (width // _ROW_BYTES) << 4

    active = None if active is None else np.broadcast_to(active, addresses.shape).reshape(blocks, -1)
    loaded = threads.memories["shared"].load(addresses.reshape(blocks, -1), _ROW_BYTES, active)
    matrices = loaded.view(np.uint8).reshape(-1, lines, line_bytes)
    return _transposed(matrices) if is_transposed else matrices


@decodes(rf"wgmma\.mma_async\.sync\.aligned\.m64n(?P<n>\d+)k\d+{_SATURATES}\.{_FACTORS}", collective=True)
def warpgroup_product(d, a, b, keeps_d, *options, n, saturates, total, left, right):
    """Float products have a sign for each factor in `options`, and those of halves say which are transposed."""
    signs, transposes = options[:2], options[2:]
    *_, transposes_a, transposes_b = 0, 0, *transposes
    accumulate, read_keeps_d = _accumulator(d, d, total, saturates), reader(keeps_d, "pred")
    a_words = _words(a) if isinstance(a, list) else None
    read_a, read_b = None if a_words else reader(a, "s64"), reader(b, "s64")
    if -1 in signs:
        raise Unsupported("a factor is negated")

    def step(threads, mask):
        if a_words:
            rows = _from_registers(threads, a_words, 16).reshape(-1, 64, 32)
        else:
            rows = _from_descriptor(threads, read_a, 64, transposes_a, mask)
        columns = _from_descriptor(threads, read_b, int(n), transposes_b, mask)
        products = _numbers(rows, left) @ _numbers(columns, right).swapaxes(1, 2)
        keeps = read_keeps_d(threads)
        accumulate(threads, products.reshape(-1, 16, int(n)), mask, None if keeps.all() else keeps)

    return step
