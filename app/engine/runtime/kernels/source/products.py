"""Matrix products."""

import triton
import triton.language as tl

from litesplit.engine.runtime.kernels.source.arithmetic import requantize, unpacked
from litesplit.engine.runtime.kernels.source.epilogue import finish
from litesplit.engine.runtime.kernels.source.indexing import (
    below,
    divided,
    first_tap,
    load_or,
    offsets,
    pixel_of,
    tap_of,
    tile_of,
    within,
)
from litesplit.engine.runtime.kernels.source.intrinsics import signed_bytes


@triton.jit
def _interleaved(m: tl.tensor, phase: tl.tensor, SPEC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The positions that one phase of a transposed convolution writes, and whether they are in the output."""
    WINDOW: tl.constexpr = SPEC.window
    OUTPUT: tl.constexpr = SPEC.interleaving
    image, row, column = pixel_of(m, WINDOW)
    y = row * OUTPUT.stride_down + phase // OUTPUT.stride_across - OUTPUT.top
    x = column * OUTPUT.stride_across + phase % OUTPUT.stride_across - OUTPUT.left
    inside = within(y, OUTPUT.height) & within(x, OUTPUT.width)
    return (image * OUTPUT.height + y) * OUTPUT.width + x, inside


@triton.jit(do_not_specialize=["rows"])
def convolution(
    output: tl.tensor,
    tensors: tl.tuple,
    operands: tl.tuple,
    rows: tl.int32,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The sum of x * (w - weight_zero), with 0 for padding. The biases hold what the input's zero point adds."""
    inputs, weights, biases, multipliers = tensors[0], tensors[1], tensors[2], tensors[3]
    HOW: tl.constexpr = SPEC.requantization
    m, n = tile_of(tl.program_id(0), SPEC.channels, TILE)
    m_exists, n_exists = m < rows * SPEC.positions, below(n, SPEC.channels, TILE.n)
    group = tl.program_id(1) if SPEC.groups > 1 else tl.full((), 0, tl.int32)
    channel = group * SPEC.channels + n
    if SPEC.window is None:
        inputs += m * SPEC.depth
    else:
        WINDOW: tl.constexpr = SPEC.window
        DEPTH: tl.constexpr = SPEC.depth // (WINDOW.taps_down * WINDOW.taps_across)
        image, row, column = pixel_of(m, WINDOW)
        start, y, x = first_tap(image, row, column, WINDOW)
        inputs += start + group * DEPTH * (SPEC.interleaving is None)
    weights += channel * SPEC.stored_depth

    sums = tl.full((TILE.m, TILE.n), 0, tl.int32)
    # Tensor cores also sum each row of the inputs, into every column of the narrowest product.
    input_sums = tl.full((TILE.m, 16), 0, tl.int32)
    for step in range(SPEC.stored_depth // TILE.k):
        k = step * TILE.k + tl.arange(0, TILE.k)
        exists = m_exists & below(k, SPEC.depth, SPEC.stored_depth)[None, :]
        # Filling with 0 lets the copy go straight to shared memory.
        if SPEC.window is None:
            patch = tl.load(inputs + k[None, :], exists, 0)
        else:
            if DEPTH % TILE.k == 0:
                tap, block = divided(step, DEPTH // TILE.k)
                within_tap = block * TILE.k + tl.arange(0, TILE.k)[None, :]
            else:
                tap, within_tap = divided(k[None, :], DEPTH)
            down, across = divided(tap, WINDOW.taps_across)
            offset, inside = tap_of(y, x, down, across, WINDOW)
            patch = tl.load(inputs + (offset + within_tap), exists & inside, 0)
        patch = signed_bytes(patch)
        sums = tl.dot(patch, tl.load(weights + k[:, None], n_exists, 0), sums, out_dtype=tl.int32)
        if SPEC.weight_zero != 0:
            input_sums = tl.dot(patch, tl.full((TILE.k, 16), 1, tl.int8), input_sums, out_dtype=tl.int32)
    if SPEC.weight_zero != 0:
        sums -= SPEC.weight_zero * tl.max(input_sums, 1, keep_dims=True)

    if SPEC.has_borders:
        kind = tl.load(tensors[4] + row) + tl.load(tensors[4] + WINDOW.out_height + column)
        biases += kind * (SPEC.groups * SPEC.channels)
    if HOW.adds_biases:
        sums += tl.load(biases + channel, n_exists)
    codes = requantize(sums, multipliers, channel, n_exists, SPEC.groups * SPEC.channels, HOW)
    if SPEC.interleaving is None:
        finish(codes, output, operands, m, channel, m_exists, n_exists, SPEC.groups * SPEC.channels, EPILOGUE)
    else:
        position, is_kept = _interleaved(m, group, SPEC)
        finish(codes, output, operands, position, n, m_exists & is_kept, n_exists, SPEC.channels, EPILOGUE)


@triton.jit(do_not_specialize=["rows"])
def batch_matmul(
    output: tl.tensor,
    tensors: tl.tuple,
    operands: tl.tuple,
    rows: tl.int32,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    left, right, biases, multipliers = tensors
    TILES: tl.constexpr = ((SPEC.positions + TILE.m - 1) // TILE.m) * ((SPEC.channels + TILE.n - 1) // TILE.n)
    matrix = tl.program_id(0) // TILES
    m, n = tile_of(tl.program_id(0) % TILES, SPEC.channels, TILE)
    m_exists, n_exists = m < SPEC.positions, n < SPEC.channels
    LEFT_ZERO: tl.constexpr = SPEC.left.zero - 128 * (left.dtype.element_ty == tl.uint8)
    RIGHT_ZERO: tl.constexpr = SPEC.right.zero - 128 * (right.dtype.element_ty == tl.uint8)
    LEFT_STARTS: tl.constexpr = SPEC.left.starts
    RIGHT_STARTS: tl.constexpr = SPEC.right.starts
    left += offsets(matrix, LEFT_STARTS) + m * SPEC.left.across
    right += offsets(matrix, RIGHT_STARTS) + n * SPEC.right.across

    sums = tl.full((TILE.m, TILE.n), 0, tl.int32)
    left_sums, right_sums = tl.full((TILE.m,), 0, tl.int32), tl.full((TILE.n,), 0, tl.int32)
    for first in range(0, SPEC.depth, TILE.k):
        k = first + tl.arange(0, TILE.k)
        a = load_or(left + k[None, :] * SPEC.left.along, m_exists & (k[None, :] < SPEC.depth), SPEC.left.zero)
        b = load_or(right + k[:, None] * SPEC.right.along, n_exists & (k[:, None] < SPEC.depth), SPEC.right.zero)
        a, b = signed_bytes(a), signed_bytes(b)
        sums = tl.dot(a, b, sums, out_dtype=tl.int32)
        if RIGHT_ZERO != 0:
            left_sums += tl.sum(a.to(tl.int32), 1) - TILE.k * LEFT_ZERO
        if LEFT_ZERO != 0:
            right_sums += tl.sum(b.to(tl.int32), 0)
    sums += tl.load(biases + n, n_exists, 0) - LEFT_ZERO * right_sums[None, :] - RIGHT_ZERO * left_sums[:, None]

    HOW: tl.constexpr = SPEC.requantization
    codes = requantize(sums, multipliers, n, n_exists, SPEC.channels, HOW)
    finish(codes, output, operands, matrix * SPEC.positions + m, n, m_exists, n_exists, SPEC.channels, EPILOGUE)


@triton.jit
def _packed_filters(
    tensors: tl.tuple, n: tl.tensor, first: tl.tensor, SPEC: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Float32 weights [channel, depth], from `first` on. `n` is a column."""
    PACKING: tl.constexpr = SPEC.packing
    n_exists = n < SPEC.channels
    BYTES: tl.constexpr = TILE.k * PACKING.bits // 8
    byte = first // TILE.k * BYTES + tl.arange(0, BYTES)[None, :]
    codes = tl.load(tensors[1] + n * SPEC.stored_depth + byte, n_exists & (byte < SPEC.stored_depth), 0)
    if PACKING.bits == 4:
        codes = tl.interleave((codes << 4) >> 4, codes >> 4)
    if PACKING.block == 0:
        filters = unpacked(codes, tensors, n, n_exists, SPEC)
    else:
        block = (first + tl.arange(0, TILE.k)[None, :]) // PACKING.block
        BLOCKS: tl.constexpr = SPEC.depth // PACKING.block
        filters = unpacked(codes, tensors, n * BLOCKS + block, n_exists & (block < BLOCKS), SPEC)
    return filters


@triton.jit(do_not_specialize=["rows"])
def pointwise(
    output: tl.tensor,
    tensors: tl.tuple,
    operands: tl.tuple,
    rows: tl.int32,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    inputs, weights, biases = tensors[0], tensors[1], tensors[2]
    m, n = tile_of(tl.program_id(0), SPEC.channels, TILE)
    m_exists, n_exists = m < rows * SPEC.positions, n < SPEC.channels

    sums = tl.full((TILE.m, TILE.n), 0, tl.float32)
    for first in range(0, SPEC.depth, TILE.k):
        k = first + tl.arange(0, TILE.k)
        x = tl.load(inputs + m * SPEC.depth + k[None, :], m_exists & (k[None, :] < SPEC.depth), 0)
        if SPEC.packing is None:
            filters = tl.load(weights + n * SPEC.stored_depth + k[:, None], n_exists & (k[:, None] < SPEC.depth), 0)
        else:
            filters = tl.trans(_packed_filters(tensors, tl.trans(n), first, SPEC, TILE).to(x.dtype))
        sums = tl.dot(x, filters, sums, input_precision="tf32" if SPEC.allows_tf32 else "ieee")
    sums += tl.load(biases + n, n_exists, 0).to(tl.float32)
    finish(sums, output, operands, m, n, m_exists, n_exists, SPEC.channels, EPILOGUE)
