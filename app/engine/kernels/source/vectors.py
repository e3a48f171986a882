"""Elementwise runs, concatenation, sums and softmax."""

import triton
import triton.language as tl

from litesplit.engine.kernels.source.arithmetic import clamp, high_product, rescale_by, rounded_quotient, to_codes
from litesplit.engine.kernels.source.epilogue import finish, load_broadcast
from litesplit.engine.kernels.source.indexing import tile_of

# The first guess of Newton's method for 1/x, 48/17 - 32/17 x, with 2 integer bits.
_GUESS, _GUESS_SLOPE = tl.constexpr(round(48 / 17 * 2**29)), tl.constexpr(-round(32 / 17 * 2**29))
# The integer bits of a softmax's sum of exponentials.
_SUM_BITS = tl.constexpr(12)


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
    m, n = tile_of(tl.program_id(0), 1, TILE)
    m_exists, n_exists = m < rows * SPEC.positions, n < 1
    codes = tl.full((TILE.m, 1), 0, tl.int32)
    for i in tl.static_range(len(SPEC.parts)):
        run = (m if SPEC.parts[i][2] else m % SPEC.positions) // SPEC.length
        within = m % SPEC.length - SPEC.parts[i][0]
        is_here = m_exists & (within >= 0) & (within < SPEC.parts[i][1])
        codes += tl.load(tensors[i] + run * SPEC.parts[i][1] + within, is_here, 0).to(tl.int32)
    finish(codes, output, operands, m, n, m_exists, n_exists, 1, EPILOGUE)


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
    inputs = (tensors[0] + m * (SPEC.count * SPEC.channels) + n)[:, None, :]
    exists = (m_exists & n_exists)[:, None, :]
    partial = tl.full((TILE.m, TILE.k, TILE.n), 0, tl.int32)
    for first in range(0, SPEC.count, TILE.k):
        k = first + tl.arange(0, TILE.k)[None, :, None]
        partial += tl.load(inputs + k * SPEC.channels, exists & (k < SPEC.count), 0).to(tl.int32)
    sums = tl.sum(partial, 1) + SPEC.offset
    if SPEC.multiplier is None:
        centered = rounded_quotient(sums, tl.full((), SPEC.count, tl.int32))
    else:
        centered = rescale_by(sums, SPEC.multiplier[0], SPEC.multiplier[1])
    HOW: tl.constexpr = SPEC.requantization
    codes = to_codes(centered, HOW)
    finish(codes, output, operands, m, n, m_exists, n_exists, SPEC.channels, EPILOGUE)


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
    result = clamp(shares.to(tl.int32) + SPEC.lowest, SPEC.lowest, SPEC.highest)
    finish(result, output, operands, m, n, m_exists, n_exists, SPEC.channels, EPILOGUE)
