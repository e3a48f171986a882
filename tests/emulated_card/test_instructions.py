"""Single instructions of the emulated card, against values worked out from NVIDIA's PTX ISA."""

import numpy as np
import pytest

from tests.emulated_card.errors import Unsupported
from tests.emulated_card.snippets import run


def bits_of(number):
    return int(np.float32(number).view(np.uint32))


# Each computes `d` from `a`, `b` and `c`.
ROWS = [
    ("dp4a.u32.u32 d, a, b, c", (0xFF020304, 0x80010101, 5), 255 * 128 + 14),
    ("dp4a.s32.u32 d, a, b, c", (0xFF020304, 0x80010101, 5), -128 + 14),
    ("dp4a.u32.s32 d, a, b, c", (0xFF020304, 0x80010101, 5), -255 * 128 + 14),
    ("dp4a.s32.s32 d, a, b, c", (0xFF020304, 0x80010101, 5), 128 + 14),
    ("dp2a.lo.s32.u32 d, a, b, c", (0xFFFE0003, 0x0102FF04, 1), -2 * 255 + 13),
    ("dp2a.lo.u32.s32 d, a, b, c", (0xFFFE0003, 0x0102FF04, 1), -65534 + 13),
    ("dp2a.hi.s32.s32 d, a, b, c", (0xFFFE0003, 0xFD02FF04, 1), 6 + 7),
    ("prmt.b32 d, a, b, 0x7410U", (0x33221100, 0x77665544), 0x77441100),
    ("prmt.b32 d, a, b, 0x8990", (0x33228100, 0), 0x00FFFF00),
    ("prmt.b32 d, a, b, c", (0x33221100, 0x87665544, 0xAAAAF753), 0xFF875533),
    ("cvt.pack.sat.s8.s32.b32 d, a, b, c", (300, -300, 0xAAAA1234), 0x12347F80),
    ("cvt.pack.sat.u8.s32.b32 d, a, b, c", (-1, 300, 0x1234), 0x123400FF),
    ("cvt.pack.sat.s16.s32 d, a, b", (-40000, -2), 0x8000FFFE),
    ("cvt.sat.u8.s32 d, a", (-5,), 0),
    ("cvt.s32.s8 d, a", (0x1280,), -128),
    ("cvt.rzi.s32.f32 d, a", (bits_of(-2.9),), -2),
    ("cvt.rni.s32.f32 d, a", (bits_of(2.5),), 2),
    ("cvt.rzi.s32.f32 d, a", (bits_of(1e20),), 2**31 - 1),
    ("cvt.rzi.s32.f32 d, a", (bits_of(np.nan),), 0),
    ("cvt.rn.f16x2.f32 d, a, b", (bits_of(1), bits_of(-2)), 0x3C00C000),
    ("mul.hi.s32 d, a, b", (-2, 2**30), -1),
    ("mul.hi.u32 d, a, b", (-2, 2**30), 2**30 - 1),
    ("mad.hi.s32 d, a, b, c", (-8, 2**30, 7), 5),
    ("mad.wide.s32 w, a, b, 4294967296; mov.b64 {_, d}, w", (-(2**20), 2**20), -255),
    ("mad.wide.u32 w, a, b, 1; mov.b64 {c, d}, w; add.s32 d, d, c", (-1, 2), 0),
    ("mov.b64 w, {a, b}; mul.hi.s64 w, w, 4294967296; cvt.u32.u64 d, w", (9, -7), -7),
    ("div.s32 d, a, b", (-7, 2), -3),
    ("rem.s32 d, a, b", (-7, 2), -1),
    ("add.s16x2 d, a, b", (0x0001FFFF, 0x00010002), 0x00020001),
    ("shl.b32 d, a, b", (1, 32), 0),
    ("shr.u32 d, a, b", (-1, 256), 0),
    ("shr.s32 d, a, b", (-2, 40), -1),
    ("shf.r.wrap.b32 d, a, b, c", (0x11223344, 0x55667788, 40), 0x88112233),
    ("shf.r.clamp.b32 d, a, b, c", (0x11223344, 0x55667788, 40), 0x55667788),
    ("shf.l.wrap.b32 d, a, b, c", (0x11223344, 0x55667788, 8), 0x66778811),
    ("bfe.u32 d, a, b, c", (0x00F80000, 16, 8), 0xF8),
    ("bfe.s32 d, a, b, c", (0x00F80000, 16, 8), -8),
    ("bfe.s32 d, a, b, c", (0x80000000, 28, 8), -8),
    ("bfe.s32 d, a, b, c", (-1, 4, 0), 0),
    ("bfi.b32 d, a, b, c, 8", (0xABCD, 0x11111111, 28), 0xD1111111),
    ("lop3.b32 d, a, b, c, 0xCA", (0xF0, 0xCC, 0xAA), 0xCA),
    ("clz.b32 d, a", (0x00010000,), 15),
    ("max.f32 d, a, b", (bits_of(np.nan), bits_of(2)), bits_of(2)),
    ("setp.neu.f32 p, a, a; selp.b32 d, 1, 2, p", (bits_of(np.nan),), 1),
    ("setp.ne.f32 p, a, a; selp.b32 d, 1, 2, p", (bits_of(np.nan),), 2),
    ("mul.rn.f32 d, a, 0fC0000000", (bits_of(3),), bits_of(-6)),
    # The exact sum is a hair over a tie, on which it would land in float64.
    ("fma.rn.f32 d, a, b, c", (bits_of(1 + 2**-12), bits_of(1 + 2**-12), bits_of(2**-80)), bits_of(1 + 2**-11) + 1),
    ("mov.b32 d, 1; { .reg .b32 d; mov.b32 d, 2; }", (), 1),
]


@pytest.mark.parametrize(("code", "sources", "wanted"), ROWS, ids=[row[0] for row in ROWS])
def test_an_instruction_gives_what_the_isa_says(code, sources, wanted):
    """Once with values that all threads share, and once with values of each thread's own."""
    moves = "".join(f"add.s32 {name}, d, {value};" for name, value in zip("abc", sources, strict=False))
    for zero in "mov.b32 d, 0", "shr.u32 d, thread, 20":
        assert set(run(f"{zero}; {moves} {code};")) == {wanted % 2**32}


LANES = np.arange(32)


@pytest.mark.parametrize(
    ("code", "wanted"),
    [
        ("shfl.sync.bfly.b32 d, thread, 5, 31, -1", LANES ^ 5),
        ("shfl.sync.idx.b32 d, thread, 2, 0x181F, -1", LANES // 8 * 8 + 2),
        ("shfl.sync.up.b32 d, thread, 3, 0, -1", np.where(LANES < 3, LANES, LANES - 3)),
        ("shfl.sync.down.b32 d, thread, 3, 31, -1", np.where(LANES > 28, LANES, LANES + 3)),
        ("redux.sync.max.s32 d, thread, -1", np.full(32, 31)),
    ],
)
def test_lanes_exchange_values_within_their_warp(code, wanted):
    np.testing.assert_array_equal(run(f"{code};"), [*wanted, *(wanted + 32)])


@pytest.mark.parametrize(
    "code",
    [
        "sad.s32 d, a, b, c",
        "add.sat.s32 d, a, b",
        "mul.rz.f32 d, a, b",
        "prmt.b32.f4e d, a, b, c",
        "ld.global.acquire.gpu.b32 d, [own]",
        "add.s32 d, a, b, c",
        "mov.u32 d, %clock",
        ".local .b8 stack[4]",
    ],
)
def test_what_the_card_does_not_know_is_refused_even_if_no_thread_reaches_it(code):
    with pytest.raises(Unsupported):
        run(f"ret; {code};")
