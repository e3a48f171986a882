"""The kernels that copy, reduce or pick from runs of elements."""

import triton
import triton.language as tl

from litesplit.engine.runtime.kernels.source.arithmetic import high_product, rescale_by, rounded_quotient
from litesplit.engine.runtime.kernels.source.epilogue import apply_epilogue, finish, load_broadcast
from litesplit.engine.runtime.kernels.source.indexing import below, divided, tile_of, within
from litesplit.engine.runtime.kernels.source.intrinsics import load_each
from litesplit.engine.runtime.kernels.vectors import MAX_SUMMED

# The first guess of Newton's method for 1/x, 48/17 - 32/17 x, with 2 integer bits.
_GUESS, _GUESS_SLOPE = tl.constexpr(round(48 / 17 * 2**29)), tl.constexpr(-round(32 / 17 * 2**29))
# The integer bits of a softmax's sum of exponentials.
_SUM_BITS = tl.constexpr(12)
_INDICES = tl.constexpr(MAX_SUMMED)


@triton.jit(do_not_specialize=["rows"])
def copy(
    output: tl.tensor,
    tensors: tl.tuple,
    operands: tl.tuple,
    rows: tl.int32,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    m, n = tile_of(tl.program_id(0), 1, TILE)
    m_exists, n_exists = m < rows * SPEC.positions, n < 1
    SOURCE: tl.constexpr = SPEC.source
    values = load_broadcast(tensors[0], m, n, m_exists, n_exists, SOURCE)
    finish(values, output, operands, m, n, m_exists, n_exists, 1, EPILOGUE)


@triton.jit
def _copy_block(
    output: tl.tensor,
    part: tl.tensor,
    operands: tl.tuple,
    row: tl.tensor,
    block: tl.tensor,
    POSITION: tl.constexpr,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each address is one for the whole program plus a constant, which even a load of one byte can hold."""
    PART: tl.constexpr = SPEC.parts[POSITION]
    RUNS: tl.constexpr = SPEC.positions // SPEC.length
    SIZE: tl.constexpr = RUNS * PART.length
    first, index = block * TILE.m, tl.arange(0, TILE.m)[:, None]
    exists = index < SIZE - first
    part += row * SIZE * PART.per_row + first
    if (PART.start | PART.length | SPEC.length) % 16 == 0:
        codes = tl.load(part + index, exists).to(tl.int32)
    else:
        codes = load_each(part + index, exists, tl.full((), 0, tl.int32))
    start = row * SPEC.positions + PART.start + first
    if RUNS > 1:
        index += divided(first + index, PART.length)[0] * (SPEC.length - PART.length)
    n = tl.full((1, 1), 0, tl.int32)
    results = apply_epilogue(codes, output.dtype.element_ty, operands, start + index, n, exists, n == 0, 1, EPILOGUE)
    tl.store(output + start + index, results, exists)


@triton.jit(do_not_specialize=["rows"])
def concatenate(
    output: tl.tensor,
    tensors: tl.tuple,
    operands: tl.tuple,
    rows: tl.int32,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each program copies a block of one part."""
    row, block = divided(tl.program_id(0), SPEC.parts[-1].end_block)
    for i in tl.static_range(len(SPEC.parts)):
        if block >= SPEC.parts[i].first_block and block < SPEC.parts[i].end_block:
            _copy_block(output, tensors[i], operands, row, block - SPEC.parts[i].first_block, i, SPEC, EPILOGUE, TILE)


@triton.jit
def _combined(
    inputs: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    exists: tl.tensor,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
    HOW: tl.constexpr,
) -> tl.tensor:
    """The sum of the codes, or for "maximum" and "minimum" a key whose low bits count down from the first index."""
    inputs = (inputs + m * (SPEC.count * SPEC.channels) + n)[:, None, :]
    partial = tl.full((TILE.m, TILE.k, TILE.n), 0 if HOW == "sum" else -(1 << 31), tl.int32)
    for first in range(0, SPEC.count, TILE.k):
        k = first + tl.arange(0, TILE.k)[None, :, None]
        k_exists = below(k, SPEC.count, TILE.k)
        codes = tl.load(inputs + k * SPEC.channels, exists[:, None, :] & k_exists, 0).to(tl.int32)
        if HOW == "sum":
            partial += codes
        else:
            keys = codes * (_INDICES if HOW == "maximum" else -_INDICES) + (_INDICES - 1 - k)
            partial = tl.where(k_exists, tl.maximum(partial, keys), partial)
    return tl.sum(partial, 1) if HOW == "sum" else tl.max(partial, 1)


@triton.jit(do_not_specialize=["rows"])
def arg_extreme(
    output: tl.tensor,
    tensors: tl.tuple,
    operands: tl.tuple,
    rows: tl.int32,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    m, n = tile_of(tl.program_id(0), SPEC.channels, TILE)
    m_exists, n_exists = m < rows * SPEC.positions, n < SPEC.channels
    keys = _combined(tensors[0], m, n, m_exists & n_exists, SPEC, TILE, "maximum" if SPEC.is_maximum else "minimum")
    finish(~keys & (_INDICES - 1), output, operands, m, n, m_exists, n_exists, SPEC.channels, EPILOGUE)


@triton.jit(do_not_specialize=["rows"])
def reduce(
    output: tl.tensor,
    tensors: tl.tuple,
    operands: tl.tuple,
    rows: tl.int32,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    m, n = tile_of(tl.program_id(0), SPEC.channels, TILE)
    m_exists, n_exists = m < rows * SPEC.positions, n < SPEC.channels
    sums = _combined(tensors[0], m, n, m_exists & n_exists, SPEC, TILE, "sum") + SPEC.offset
    if SPEC.multiplier is None:
        centered = rounded_quotient(sums, tl.full((), SPEC.count, tl.int32))
    else:
        centered = rescale_by(sums, SPEC.multiplier[0], SPEC.multiplier[1])
    finish(centered + SPEC.zero, output, operands, m, n, m_exists, n_exists, SPEC.channels, EPILOGUE)


@triton.jit
def _reciprocal(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The reciprocal of a positive int64 below 2^32, as a 31-bit fraction, and the leading zeros of `x` in 32 bits."""
    headroom = 32 + 1022 - (x.to(tl.float64).to(tl.int64, bitcast=True) >> 52)
    half = (x << headroom) >> 1
    guess = high_product(half, _GUESS_SLOPE) + _GUESS
    for _ in tl.static_range(3):
        guess += high_product(guess, (1 << 29) - high_product(half, guess)) << 2
    return tl.minimum(guess << 1, 0x7FFFFFFF), headroom


@triton.jit(do_not_specialize=["rows"])
def softmax(
    output: tl.tensor,
    tensors: tl.tuple,
    operands: tl.tuple,
    rows: tl.int32,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    inputs, table = tensors
    m, n = tile_of(tl.program_id(0), SPEC.channels, TILE)
    m_exists, n_exists = m < rows * SPEC.positions, n < SPEC.channels
    codes = tl.where(n_exists, tl.load(inputs + m * SPEC.channels + n, m_exists & n_exists, 0).to(tl.int32), -128)
    distances = tl.max(codes, 1, keep_dims=True) - codes
    exponentials = tl.load(table + distances, n_exists, 0)
    total = tl.sum(((exponentials >> (_SUM_BITS - 1)) + 1) >> 1, 1, keep_dims=True)
    inverse, headroom = _reciprocal(total)
    right = -headroom + (_SUM_BITS + 31 - SPEC.bits)
    shares = ((high_product(exponentials, inverse) >> (right - 1)) + 1) >> 1
    finish(shares.to(tl.int32) + SPEC.limits[0], output, operands, m, n, m_exists, n_exists, SPEC.channels, EPILOGUE)


@triton.jit(do_not_specialize=["rows"])
def gather(
    output: tl.tensor,
    tensors: tl.tuple,
    operands: tl.tuple,
    rows: tl.int32,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    m, n = tile_of(tl.program_id(0), SPEC.channels, TILE)
    m_exists, n_exists = m < rows * SPEC.positions, n < SPEC.channels
    row, position = divided(m, SPEC.positions)
    coordinates = tensors[1] + row * SPEC.coordinates_stride + position * len(SPEC.sizes)
    place = tl.full(m.shape, 0, tl.int32)
    for axis in tl.static_range(len(SPEC.sizes)):
        coordinate = tl.load(coordinates + axis, m_exists, 0)
        place = place * SPEC.sizes[axis] + tl.minimum(tl.maximum(coordinate, 0), SPEC.sizes[axis] - 1)
    codes = tl.load(tensors[0] + row * SPEC.codes_stride + place * SPEC.channels + n, m_exists & n_exists, 0)
    finish(codes.to(tl.int32), output, operands, m, n, m_exists, n_exists, SPEC.channels, EPILOGUE)


@triton.jit(do_not_specialize=["rows"])
def any_outside(
    output: tl.tensor,
    tensors: tl.tuple,
    operands: tl.tuple,
    rows: tl.int32,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    outside = tl.full((TILE.k,), False, tl.int1)
    for first in range(0, SPEC.count, TILE.k):
        k = first + tl.arange(0, TILE.k)
        for axis in tl.static_range(len(SPEC.sizes)):
            coordinate = tl.load(tensors[0] + (row * SPEC.count + k) * len(SPEC.sizes) + axis, k < SPEC.count, 0)
            outside |= ~within(coordinate, SPEC.sizes[axis])
    tl.store(output + row, tl.max(outside.to(tl.int32), 0) > 0)
