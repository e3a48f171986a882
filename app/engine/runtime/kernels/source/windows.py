"""Depthwise convolution, pooling and resizing."""

import triton
import triton.language as tl

from litesplit.engine.runtime.kernels.source.arithmetic import requantize, rounded_quotient, unpacked
from litesplit.engine.runtime.kernels.source.epilogue import finish
from litesplit.engine.runtime.kernels.source.indexing import first_tap, load_or, pixel_of, tap_of, term, tile_of


@triton.jit(do_not_specialize=["rows"])
def depthwise(
    output: tl.tensor,
    tensors: tl.tuple,
    operands: tl.tuple,
    rows: tl.int32,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The bias already holds the input's zero point times the weights' sum, so padding reads as that zero point."""
    inputs, weights, biases, multipliers = tensors
    WINDOW: tl.constexpr = SPEC.window
    m, n = tile_of(tl.program_id(0), SPEC.channels, TILE)
    m_exists, n_exists = m < rows * SPEC.positions, n < SPEC.channels
    image, row, column = pixel_of(m, WINDOW)
    start, y, x = first_tap(image, row, column, WINDOW)
    inputs += start + term(n, SPEC.channels // WINDOW.channels, 0, 1)

    HOW: tl.constexpr = SPEC.requantization
    sums = tl.full((TILE.m, TILE.n), 0, tl.int32) + tl.load(biases + n, n_exists)
    for down in tl.range(0, WINDOW.taps_down, loop_unroll_factor=SPEC.unrolled[0]):
        for across in tl.range(0, WINDOW.taps_across, loop_unroll_factor=SPEC.unrolled[1]):
            offset, inside = tap_of(y, x, down, across, WINDOW)
            codes = load_or(inputs + offset, m_exists & inside & n_exists, SPEC.input_zero)
            sums += codes.to(tl.int32) * tl.load(
                weights + (down * WINDOW.taps_across + across) * SPEC.channels + n, n_exists, 0
            )
    result = requantize(sums, multipliers, n, n_exists, SPEC.channels, HOW)
    finish(result, output, operands, m, n, m_exists, n_exists, SPEC.channels, EPILOGUE)


@triton.jit(do_not_specialize=["rows"])
def float_depthwise(
    output: tl.tensor,
    tensors: tl.tuple,
    operands: tl.tuple,
    rows: tl.int32,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    inputs, weights, biases = tensors[0], tensors[1], tensors[2]
    WINDOW: tl.constexpr = SPEC.window
    m, n = tile_of(tl.program_id(0), SPEC.channels, TILE)
    m_exists, n_exists = m < rows * SPEC.positions, n < SPEC.channels
    image, row, column = pixel_of(m, WINDOW)
    start, y, x = first_tap(image, row, column, WINDOW)
    inputs += start + term(n, SPEC.channels // WINDOW.channels, 0, 1)

    sums = tl.full((TILE.m, TILE.n), 0, tl.float32)
    for down in tl.range(0, WINDOW.taps_down, loop_unroll_factor=SPEC.unrolled[0]):
        for across in tl.range(0, WINDOW.taps_across, loop_unroll_factor=SPEC.unrolled[1]):
            offset, inside = tap_of(y, x, down, across, WINDOW)
            values = tl.load(inputs + offset, m_exists & inside & n_exists, 0).to(tl.float32)
            stored = tl.load(weights + (down * WINDOW.taps_across + across) * SPEC.channels + n, n_exists, 0)
            filters = stored.to(tl.float32) if SPEC.packing is None else unpacked(stored, tensors, n, n_exists, SPEC)
            sums = tl.fma(values, tl.broadcast_to(filters, values.shape), sums)
    sums += tl.load(biases + n, n_exists, 0).to(tl.float32)
    finish(sums, output, operands, m, n, m_exists, n_exists, SPEC.channels, EPILOGUE)


@triton.jit(do_not_specialize=["rows"])
def pool(
    output: tl.tensor,
    tensors: tl.tuple,
    operands: tl.tuple,
    rows: tl.int32,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    WINDOW: tl.constexpr = SPEC.window
    NEUTRAL: tl.constexpr = 0 if SPEC.averages else SPEC.limits[0]
    m, n = tile_of(tl.program_id(0), SPEC.channels, TILE)
    m_exists, n_exists = m < rows * SPEC.positions, n < SPEC.channels
    image, row, column = pixel_of(m, WINDOW)
    start, y, x = first_tap(image, row, column, WINDOW)

    pooled, counts = tl.full((TILE.m, TILE.n), NEUTRAL, tl.int32), tl.full((TILE.m, 1), 0, tl.int32)
    for down in tl.range(0, WINDOW.taps_down, loop_unroll_factor=SPEC.unrolled[0]):
        for across in tl.range(0, WINDOW.taps_across, loop_unroll_factor=SPEC.unrolled[1]):
            offset, inside = tap_of(y, x, down, across, WINDOW)
            codes = load_or(tensors[0] + start + offset + n, m_exists & inside & n_exists, NEUTRAL).to(tl.int32)
            pooled = pooled + codes if SPEC.averages else tl.maximum(pooled, codes)
            counts += inside.to(tl.int32)
    if SPEC.averages:
        pooled = rounded_quotient(pooled, tl.maximum(counts, 1))
    finish(pooled, output, operands, m, n, m_exists, n_exists, SPEC.channels, EPILOGUE)


@triton.jit
def _offset(index: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    return tl.load(index).to(tl.int32) * STRIDE


@triton.jit(do_not_specialize=["rows"])
def resize(
    output: tl.tensor,
    tensors: tl.tuple,
    operands: tl.tuple,
    rows: tl.int32,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    WINDOW: tl.constexpr = SPEC.window
    m, n = tile_of(tl.program_id(0), SPEC.channels, TILE)
    m_exists, n_exists = m < rows * SPEC.positions, n < SPEC.channels
    image, row, column = pixel_of(m, WINDOW)
    inputs, exists = tensors[0] + image * (WINDOW.height * WINDOW.width * SPEC.channels) + n, m_exists & n_exists
    LINE: tl.constexpr = WINDOW.width * SPEC.channels

    if SPEC.method == "nearest":
        top, left = _offset(tensors[1] + row, LINE), _offset(tensors[2] + column, SPEC.channels)
        result = tl.load(inputs + top + left, exists, 0).to(tl.int32)
    else:
        top, bottom = _offset(tensors[1] + row, LINE), _offset(tensors[2] + row, LINE)
        left, right = _offset(tensors[4] + column, SPEC.channels), _offset(tensors[5] + column, SPEC.channels)
        down, across = tl.load(tensors[3] + row), tl.load(tensors[6] + column)
        WHOLE: tl.constexpr = 1 if SPEC.method == "in_floats" else 1024
        if SPEC.method == "in_1024ths":
            down, across = down.to(tl.int32), across.to(tl.int32)
        # In LiteRT's order, since floats round at each step.
        total = (
            tl.load(inputs + top + left, exists, 0).to(down.dtype) * (WHOLE - down) * (WHOLE - across)
            + tl.load(inputs + bottom + left, exists, 0).to(down.dtype) * down * (WHOLE - across)
            + tl.load(inputs + top + right, exists, 0).to(down.dtype) * (WHOLE - down) * across
            + tl.load(inputs + bottom + right, exists, 0).to(down.dtype) * down * across
        )
        result = (total + 0.5).to(tl.int32) if WHOLE == 1 else (total + (total >> 31) + (1 << 19)) >> 20
    finish(result, output, operands, m, n, m_exists, n_exists, SPEC.channels, EPILOGUE)
