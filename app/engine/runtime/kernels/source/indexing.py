"""From a program's number to the elements that it reads and writes."""

import triton
import triton.language as tl

from litesplit.engine.runtime.kernels.source.intrinsics import opaque


@triton.jit
def divided(index: tl.tensor, DIVISOR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The quotient and the remainder of an index that is not negative, which takes fewer instructions to know."""
    unsigned = tl.cast(index, tl.uint32)
    return (unsigned // DIVISOR).to(tl.int32), (unsigned % DIVISOR).to(tl.int32)


@triton.jit
def below(index: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Whether an index of one of the blocks that cover `SIZE` lies within it."""
    return tl.full(index.shape, True, tl.int1) if SIZE % BLOCK == 0 else index < SIZE


@triton.jit
def tile_of(program: tl.tensor, CHANNELS: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A program's positions as a column and channels as a row. Neighbouring programs read the same inputs."""
    down, across = divided(program, (CHANNELS + TILE.n - 1) // TILE.n)
    m = down * TILE.m + tl.arange(0, TILE.m)
    n = across * TILE.n + tl.arange(0, TILE.n)
    return m[:, None], n[None, :]


@triton.jit
def term(index: tl.tensor, DIVISOR: tl.constexpr, SIZE: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    if DIVISOR != 1:
        index = divided(index, DIVISOR)[0]
    if SIZE != 0:
        index = divided(index, SIZE)[1]
    return index * STRIDE


@triton.jit
def offsets(index: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    total = tl.full(index.shape, 0, tl.int32)
    for i in tl.static_range(len(TERMS)):
        total += term(index, TERMS[i][0], TERMS[i][1], TERMS[i][2])
    return total


@triton.jit
def pixel_of(m: tl.tensor, WINDOW: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The image, row and column of each position of the output."""
    line, column = divided(m, WINDOW.out_width)
    image, row = divided(line, WINDOW.out_height)
    return image, row, column


@triton.jit
def first_tap(
    image: tl.tensor, row: tl.tensor, column: tl.tensor, WINDOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The offset, row and column in the input at which each pixel's window starts, perhaps in the padding."""
    y, x = row * WINDOW.stride_down - WINDOW.top, column * WINDOW.stride_across - WINDOW.left
    return ((image * WINDOW.height + y) * WINDOW.width + x) * WINDOW.channels, y, x


@triton.jit
def within(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Whether the index is from 0 to below `SIZE`. As an unsigned number, a negative one is past every size."""
    return index.to(tl.uint32) < SIZE


@triton.jit
def tap_of(
    y: tl.tensor, x: tl.tensor, down: tl.tensor, across: tl.tensor, WINDOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tap's offset from the first one, and whether it lies inside the image."""
    down, across = down * WINDOW.dilation_down, across * WINDOW.dilation_across
    inside = within(y + down, WINDOW.height) & within(x + across, WINDOW.width)
    return (down * WINDOW.width + across) * WINDOW.channels, inside


@triton.jit
def load_or(pointers: tl.tensor, exists: tl.tensor, FILLER: tl.constexpr) -> tl.tensor:
    """A masked load. Before 3.9, Triton packs a constant `other` wrongly if it is a byte with its top bit set."""
    DTYPE: tl.constexpr = pointers.dtype.element_ty
    if DTYPE.is_floating() or FILLER == 0:
        values = tl.load(pointers, exists, FILLER)
    else:
        values = tl.load(pointers, exists, opaque(FILLER, DTYPE))
    return values
