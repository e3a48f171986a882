"""Triton's language through the emulated card, against torch."""

import pytest
import torch
import triton
import triton.language as tl

from benchmarks.cross_compiling import ARCHITECTURES
from tests.emulated_card.driver import select_card
from tests.emulated_card.errors import Fault
from tests.slices import in_turn


def codes(*shape):
    return torch.randint(-128, 128, shape, generator=torch.Generator().manual_seed(sum(shape)))


@triton.jit
def _copy(output, source, COUNT: tl.constexpr):
    index = tl.arange(0, 128)
    tl.store(output + index, tl.load(source + index, index < COUNT, 0))


def test_a_kernel_cannot_read_past_a_tensor_even_within_its_storage(card):
    source, output = codes(128)[:99], torch.empty(128, dtype=torch.int64)
    _copy[(1,)](output, source, 99)
    assert output.tolist() == source.tolist() + [0] * 29
    with pytest.raises(Fault, match="out of bounds"):
        _copy[(1,)](output, source, 100)


@triton.jit
def _matrix(start, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BY_COLUMN: tl.constexpr):
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return start + (row + column * ROWS if BY_COLUMN else row * COLUMNS + column)


@triton.jit
def _product(output, left, right, N: tl.constexpr, K: tl.constexpr, BY_COLUMN: tl.constexpr):
    a, b = tl.load(_matrix(left, 64, K, BY_COLUMN)), tl.load(_matrix(right, K, N, BY_COLUMN))
    tl.store(_matrix(output, 64, N, False), tl.dot(a, b))


# Between them, every width of swizzle, with either factor transposed.
PRODUCTS = [
    (dtype, n, k, by_column)
    for dtype in (torch.float16, torch.int8, torch.float32)
    for n, k, by_column in ((16, 32, False), (32, 64, True), (128, 128, False), (64, 32, True))
]


@pytest.mark.long
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("dtype", "n", "k", "by_column"), PRODUCTS, ids=str)
def test_tensor_cores_multiply(dtype, n, k, by_column, architecture, card):
    select_card(architecture)
    left, right = codes(64, k), codes(k, n)
    output = torch.empty(64, n, dtype=torch.float32 if dtype.is_floating_point else torch.int32)
    stored = ((x.T if by_column else x).to(dtype).contiguous() for x in (left, right))
    _product[(1,)](output, *stored, n, k, by_column)
    assert torch.equal(output.long(), left @ right)


@triton.jit
def _arg_max(x, y):
    return tl.argmax(x, 1)[:, None] + 0 * y


@triton.jit
def _gathered(x, y):
    return tl.gather(x, y & 63, 1)


@triton.jit
def _pairs_swapped(x, y):
    even, odd = tl.split(tl.reshape(x, (16, 4, 8, 2)))
    return tl.reshape(tl.join(odd, even), (16, 64))


@triton.jit
def _running_sum(x, y):
    return tl.cumsum(x, 1)


@triton.jit
def _inline_assembly(x, y):
    code: tl.constexpr = "{ .reg .b64 wide; .reg .b32 low; mad.wide.s32 wide, $1, $2, 77; mov.b64 {low, $0}, wide; }"
    return tl.inline_asm_elementwise(code, "=r,r,r", [x << 20, y << 20], tl.int32, is_pure=True, pack=1)


@triton.jit
def _applied(output, first, second, FUNCTION: tl.constexpr):
    start = tl.program_id(0) * 1024
    # Programs read different tensors with the same instruction, and take different branches.
    x = tl.load(_matrix(tl.where(start == 0, first, second), 16, 64, False))
    if start != 0:
        x = -x
    tl.store(_matrix(output + start, 16, 64, False), FUNCTION(x, tl.load(_matrix(second, 16, 64, False))))


FUNCTIONS = {
    "arg_max": (_arg_max, lambda x, y: x.argmax(1, keepdim=True).expand_as(y)),
    "gather": (_gathered, lambda x, y: x.gather(1, y & 63)),
    "split_and_join": (_pairs_swapped, lambda x, y: x.view(16, 32, 2).flip(2).view(16, 64)),
    "cumsum": (_running_sum, lambda x, y: x.cumsum(1)),
    "inline_assembly": (_inline_assembly, lambda x, y: x * y << 8),
}


@pytest.mark.parametrize(("name", "architecture"), in_turn(FUNCTIONS, ARCHITECTURES))
def test_threads_exchange_and_compute(name, architecture, card):
    function, in_torch = FUNCTIONS[name]
    select_card(architecture)
    (first, second), output = codes(2, 16, 64), torch.empty(2, 16, 64, dtype=torch.int32)
    _applied[(2,)](output, first.int(), second.int(), function)
    assert torch.equal(output.long(), torch.stack([in_torch(x, second) for x in (first, -second)]))
