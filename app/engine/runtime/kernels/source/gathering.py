"""Reading at coordinates that a tensor gives, and checking those."""

import triton
import triton.language as tl

from litesplit.engine.runtime.kernels.source.epilogue import finish
from litesplit.engine.runtime.kernels.source.indexing import divided, tile_of, within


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
