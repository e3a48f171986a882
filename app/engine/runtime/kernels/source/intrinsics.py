"""PTX instructions that Triton has no function for, each with what Triton's interpreter computes in its place."""

import triton
import triton.language as tl


@triton.jit
def opaque(VALUE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """A constant that Triton cannot see, and that costs nothing once it is assembled."""
    value = tl.full((), VALUE, tl.int32)
    if _IS_COMPILED:
        value = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], tl.int32, True, 1)
    return value.to(DTYPE)


_IS_COMPILED = tl.constexpr(isinstance(opaque, triton.JITFunction))


@triton.jit
def multiply_wide(a: tl.tensor, b: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """The int64 product of two int32, plus an int64."""
    if _IS_COMPILED:
        # The assembler makes one instruction of these two, and three of a `mad.wide`.
        ASM: tl.constexpr = "mul.wide.s32 $0, $1, $2; add.s64 $0, $0, $3;"
        total = tl.inline_asm_elementwise(ASM, "=&l,r,r,l", [a, b, addend], tl.int64, True, 1)
    else:
        total = a.to(tl.int64) * b.to(tl.int64) + addend
    return total


@triton.jit
def saturate(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Int32 values as int8 or uint8, with those outside its range at the nearer end."""
    IS_SIGNED: tl.constexpr = tl.int8 == DTYPE
    if _IS_COMPILED and x.numel >= 4:
        PACK: tl.constexpr = "cvt.pack.sat.s8.s32.b32" if IS_SIGNED else "cvt.pack.sat.u8.s32.b32"
        ASM: tl.constexpr = PACK + " $0, $4, $3, 0; " + PACK + " $0, $2, $1, $0;"
        codes = tl.inline_asm_elementwise(ASM, "=&r,r,r,r,r", [x], DTYPE.value, True, 4)
    else:
        codes = tl.minimum(tl.maximum(x, -128 if IS_SIGNED else 0), 127 if IS_SIGNED else 255).to(DTYPE)
    return codes


@triton.jit
def signed_bytes(x: tl.tensor) -> tl.tensor:
    """Tensor cores take int8, so uint8 codes have 128 taken off."""
    if x.dtype == tl.int8:
        codes = x
    elif _IS_COMPILED:
        codes = tl.inline_asm_elementwise("xor.b32 $0, $1, 0x80808080;", "=r,r", [x], tl.int8, True, 4)
    else:
        codes = (x ^ 0x80).to(tl.int8, bitcast=True)
    return codes


@triton.jit
def interleave_bytes(a: tl.tensor, b: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """The two bytes of the low (0) or high (1) half of `a`, each followed by the same byte of `b`."""
    if _IS_COMPILED:
        ASM: tl.constexpr = "prmt.b32 $0, $1, $2, 0x7362;" if HALF else "prmt.b32 $0, $1, $2, 0x5140;"
        word = tl.inline_asm_elementwise(ASM, "=r,r,r", [a, b], tl.int32, True, 1)
    else:
        a, b = a >> 16 * HALF, b >> 16 * HALF
        word = a & 0xFF | (b & 0xFF | a & 0xFF00) << 8 | (b & 0xFF00) << 16
    return word


@triton.jit
def dot_of_pair(
    weights: tl.tensor, codes: tl.tensor, addend: tl.tensor, HALF: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The two int16 in `weights` times the two `DTYPE` in the low (0) or high (1) half of `codes`, plus `addend`."""
    if _IS_COMPILED:
        NAME: tl.constexpr = "dp2a.hi.s32" if HALF else "dp2a.lo.s32"
        ASM: tl.constexpr = NAME + (".s32" if tl.int8 == DTYPE else ".u32") + " $0, $1, $2, $3;"
        total = tl.inline_asm_elementwise(ASM, "=r,r,r,r", [weights, codes, addend], tl.int32, True, 1)
    else:
        first = (codes >> 16 * HALF).to(DTYPE).to(tl.int32)
        second = (codes >> 16 * HALF + 8).to(DTYPE).to(tl.int32)
        total = addend + first * (weights << 16 >> 16) + second * (weights >> 16)
    return total


@triton.jit
def look_up(table: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """Entries of an 8-bit or float32 table, widened. For a `tl.load`, Triton would pass all indices between threads."""
    DTYPE: tl.constexpr = table.dtype.element_ty
    WIDE: tl.constexpr = tl.float32 if DTYPE.is_floating() else tl.int32
    if _IS_COMPILED:
        TYPE: tl.constexpr = "b32" if DTYPE.is_floating() else "s8" if DTYPE.is_int_signed() else "u8"
        ASM: tl.constexpr = "ld.global.nc." + TYPE + " $0, [$1];"
        addresses = table.to(tl.int64) + entries.to(tl.uint32).to(tl.int64) * (DTYPE.primitive_bitwidth // 8)
        values = tl.inline_asm_elementwise(ASM, "=r,l", [addresses], WIDE.value, True, 1)
    else:
        values = tl.load(table + entries).to(WIDE)
    return values


@triton.jit
def load_each(pointers: tl.tensor, exists: tl.tensor, filler: tl.tensor) -> tl.tensor:
    """A masked load of bytes or int32 that no thread writes, as int32, with one instruction for each.

    Triton chooses a layout for every `tl.load`, which takes it long and may make it pass the values between threads.
    """
    DTYPE: tl.constexpr = pointers.dtype.element_ty
    if _IS_COMPILED:
        TYPE: tl.constexpr = "b32" if DTYPE.primitive_bitwidth == 32 else "s8" if DTYPE.is_int_signed() else "u8"
        ASM: tl.constexpr = "mov.b32 $0, $3; @$2 ld.global.nc." + TYPE + " $0, [$1];"
        values = tl.inline_asm_elementwise(ASM, "=&r,l,b,r", [pointers.to(tl.int64), exists, filler], tl.int32, True, 1)
    else:
        values = tl.load(pointers, exists, filler).to(tl.int32)
    return values


@triton.jit
def load_four(pointers: tl.tensor) -> tuple[tl.tensor, ...]:
    """The four int32 that start at each pointer, which is a multiple of 16, in one load."""
    if _IS_COMPILED:
        ASM: tl.constexpr = "ld.global.nc.v4.b32 {$0, $1, $2, $3}, [$4];"
        a, b, c, d = tl.inline_asm_elementwise(
            ASM, "=r,=r,=r,=r,l", [pointers.to(tl.int64)], (tl.int32, tl.int32, tl.int32, tl.int32), True, 1
        )
    else:
        a, b, c, d = tl.load(pointers), tl.load(pointers + 1), tl.load(pointers + 2), tl.load(pointers + 3)
    return a, b, c, d
