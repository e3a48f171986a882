"""Depthwise convolution on words of four channels.

Every tensor here has one element for each thread, so that no value passes between threads. A thread computes one word
of several pixels, one below the other, and reads each word that their windows share once.
"""

import triton
import triton.language as tl

from litesplit.engine.runtime.kernels.source.arithmetic import requantize
from litesplit.engine.runtime.kernels.source.epilogue import finish
from litesplit.engine.runtime.kernels.source.indexing import divided, first_tap, within
from litesplit.engine.runtime.kernels.source.intrinsics import dot_of_pair, interleave_bytes, load_each, load_four


@triton.jit
def _joined(parts: tl.tuple) -> tl.tensor:
    return tl.join(tl.join(parts[0], parts[2]), tl.join(parts[1], parts[3])).reshape(parts[0].shape[0], 4)


@triton.jit
def _inside(
    index: tl.tensor, OFFSET: tl.constexpr, FIRST: tl.constexpr, LAST: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Whether `index + OFFSET` is within `SIZE`. It is a constant if that holds for any index from FIRST to LAST."""
    ALWAYS: tl.constexpr = FIRST + OFFSET >= 0 and LAST + OFFSET < SIZE
    return tl.full(index.shape, True, tl.int1) if ALWAYS else within(index + OFFSET, SIZE)


@triton.jit
def _tap(
    words: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    PIXEL: tl.constexpr,
    TAP: tl.constexpr,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The word under one tap of the window of one of a thread's pixels. The compiler merges equal loads."""
    W: tl.constexpr = SPEC.window
    DOWN: tl.constexpr = PIXEL * W.stride_down + TAP // W.taps_across * W.dilation_down
    ACROSS: tl.constexpr = TAP % W.taps_across * W.dilation_across
    inside = _inside(y, DOWN, -W.top, (W.out_height - TILE.m) * W.stride_down - W.top, W.height)
    inside &= _inside(x, ACROSS, -W.left, (W.out_width - 1) * W.stride_across - W.left, W.width)
    filler = tl.full((), (SPEC.input_zero & 0xFF) * 0x01010101, tl.uint32).to(tl.int32, bitcast=True)
    return load_each(words + (DOWN * W.width + ACROSS) * (W.channels // 4), inside, filler)


@triton.jit
def _add_pair(sums: tl.tuple, weights: tl.tuple, a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """The four channels' sums, with the products of two more taps, whose words are `a` and `b`."""
    low, high = interleave_bytes(a, b, 0), interleave_bytes(a, b, 1)
    return (
        dot_of_pair(weights[0], low, sums[0], 0, DTYPE),
        dot_of_pair(weights[1], low, sums[1], 1, DTYPE),
        dot_of_pair(weights[2], high, sums[2], 0, DTYPE),
        dot_of_pair(weights[3], high, sums[3], 1, DTYPE),
    )


@triton.jit
def _add_last(sums: tl.tuple, weights: tl.tuple, word: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Like `_add_pair` for a tap with no partner. Each weight has a 0 beside it, for the neighbouring channel."""
    return (
        dot_of_pair(weights[0], word, sums[0], 0, DTYPE),
        dot_of_pair(weights[1], word, sums[1], 0, DTYPE),
        dot_of_pair(weights[2], word, sums[2], 1, DTYPE),
        dot_of_pair(weights[3], word, sums[3], 1, DTYPE),
    )


@triton.jit
def _codes(
    tensors: tl.tuple,
    start: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    word: tl.tensor,
    PIXEL: tl.constexpr,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """One of each thread's pixels, as [thread, channel]."""
    inputs, weights, biases, multipliers = tensors
    HOW: tl.constexpr = SPEC.requantization
    TAPS: tl.constexpr = SPEC.window.taps_down * SPEC.window.taps_across
    DTYPE: tl.constexpr = inputs.dtype.element_ty
    words = inputs.to(tl.pointer_type(tl.int32)) + ((start >> 2) + word)
    weights += 4 * word
    sums = load_four(biases + 4 * word)
    for pair in tl.static_range(TAPS // 2):
        a, b = _tap(words, y, x, PIXEL, 2 * pair, SPEC, TILE), _tap(words, y, x, PIXEL, 2 * pair + 1, SPEC, TILE)
        sums = _add_pair(sums, load_four(weights + pair * SPEC.channels), a, b, DTYPE)
    if TAPS % 2:
        last = _tap(words, y, x, PIXEL, TAPS - 1, SPEC, TILE)
        sums = _add_last(sums, load_four(weights + TAPS // 2 * SPEC.channels), last, DTYPE)
    codes: tl.tuple = ()
    for i in tl.static_range(4):
        codes += (requantize(sums[i], multipliers + 4 * word, i, None, SPEC.channels, HOW),)
    return _joined(codes)


@triton.jit(do_not_specialize=["rows"])
def packed_depthwise(
    output: tl.tensor,
    tensors: tl.tuple,
    operands: tl.tuple,
    rows: tl.int32,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    W: tl.constexpr = SPEC.window
    PIXELS: tl.constexpr = TILE.m
    STRIPS: tl.constexpr = (W.out_height + TILE.m - 1) // TILE.m
    THREADS: tl.constexpr = SPEC.positions // W.out_height * STRIPS * (SPEC.channels // 4)
    # Spare threads, and a last strip that would pass the image, repeat others' work. So only padding needs a mask.
    thread = tl.minimum(tl.program_id(0) * TILE.n + tl.arange(0, TILE.n), rows * THREADS - 1)
    pixel, word = divided(thread, SPEC.channels // 4)
    strip, column = divided(pixel, W.out_width)
    image, strip = divided(strip, STRIPS)
    row = tl.minimum(strip * TILE.m, W.out_height - TILE.m)
    start, y, x = first_tap(image, row, column, W)

    # A store between two loads would keep the compiler from merging them.
    codes: tl.tuple = ()
    for i in tl.static_range(PIXELS):
        codes += (_codes(tensors, start, y, x, word, i, SPEC, TILE),)
    m = ((image * W.out_height + row) * W.out_width + column)[:, None]
    n = 4 * word[:, None] + tl.arange(0, 4)[None, :]
    exists = tl.full((1, 1), True, tl.int1)
    for i in tl.static_range(PIXELS):
        finish(codes[i], output, operands, m + i * W.out_width, n, exists, exists, SPEC.channels, EPILOGUE)
