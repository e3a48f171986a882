"""From a program's number to the elements that it reads and writes."""

import triton
import triton.language as tl


@triton.jit
def tile_of(program: tl.tensor, CHANNELS: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A program's positions as a column and channels as a row. Neighbouring programs read the same inputs."""
    ACROSS: tl.constexpr = (CHANNELS + TILE.n - 1) // TILE.n
    m = program // ACROSS * TILE.m + tl.arange(0, TILE.m)
    n = program % ACROSS * TILE.n + tl.arange(0, TILE.n)
    return m[:, None], n[None, :]


@triton.jit
def term(index: tl.tensor, DIVISOR: tl.constexpr, SIZE: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    if DIVISOR != 1:
        index = index // DIVISOR
    if SIZE != 0:
        index = index % SIZE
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
    line = m // WINDOW.out_width
    return line // WINDOW.out_height, line % WINDOW.out_height, m % WINDOW.out_width


@triton.jit
def first_tap(m: tl.tensor, WINDOW: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The offset, row and column in the input at which each position's window starts, perhaps in the padding."""
    image, row, column = pixel_of(m, WINDOW)
    y, x = row * WINDOW.stride_down - WINDOW.top, column * WINDOW.stride_across - WINDOW.left
    return ((image * WINDOW.height + y) * WINDOW.width + x) * WINDOW.channels, y, x


@triton.jit
def tap_of(y: tl.tensor, x: tl.tensor, tap: tl.tensor, WINDOW: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tap's offset from the first one, and whether it lies inside the image."""
    down = tap // WINDOW.taps_across * WINDOW.dilation_down
    across = tap % WINDOW.taps_across * WINDOW.dilation_across
    inside = (y + down >= 0) & (y + down < WINDOW.height) & (x + across >= 0) & (x + across < WINDOW.width)
    return (down * WINDOW.width + across) * WINDOW.channels, inside


@triton.jit
def load_or(pointers: tl.tensor, exists: tl.tensor, FILLER: tl.constexpr) -> tl.tensor:
    """A masked load. Before 3.9, Triton packs a constant `other` wrongly if it is a byte with its top bit set."""
    values = tl.load(pointers, exists, 0)
    return values if FILLER == 0 else tl.where(exists, values, tl.full((), FILLER, values.dtype))
