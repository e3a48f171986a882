import numpy as np

from tests.engine.harness import T, c64, case, const, f16, f32, f64, fed, flags, i8, i16, i32, i64, u8, u16, u32

ANY_SIGN = (
    "ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LOGISTIC NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 "
    "ROUND SIGN SIN SQUARE TANH"
)
COMPARISONS = ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]
CAST_TYPES = ["float32", "float16", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "bool"]
LOWEST = -(2**31)

CASES = [
    *(case(op, f32(2, 9).between(-7, 7)) for op in ANY_SIGN.split()),
    *(case(op, f32(2, 9).between(0.01, 9)) for op in ("LOG", "RSQRT", "SQRT")),
    case("ROUND", fed([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5], "float32")),
    case("GELU", f32(9), approximate=True),
    case("LEAKY_RELU", f32(9), alpha=0.3),
    case("LEAKY_RELU", f32(9), alpha=1.5),
    *(case(op, i32(5)) for op in ("ABS", "NEG", "SIGN")),
    case("NEG", i64(5)),
    case("SIGN", f64(5)),
    case("LOGICAL_NOT", flags(5)),
    *(case(op, flags(2, 5), flags(5)) for op in ("LOGICAL_AND", "LOGICAL_OR")),
    *(case(op, c64(2, 3), out=f32()) for op in ("REAL", "IMAG", "COMPLEX_ABS")),
    *(
        case(op, make(2, 3, 4), make(3, 1).between(1, 3), fused_activation_function=fused)
        for op in ("ADD", "SUB", "MUL", "DIV")
        for make in (f32, i32)
        for fused in range(5)
    ),
    *(case(op, i64(4), i64()) for op in ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM")),
    *(case(op, f16(4), f16(4)) for op in ("ADD", "MUL")),
    case("ADD", i16(4).between(-99, 99), i16(4).between(-99, 99)),
    case("MUL", c64(3), c64(3)),
    case("MUL", u32(3).between(0, 2**32 - 1), u32(3).between(0, 2**32 - 1)),
    case("MUL", f32(1, 10, 1), f32(1, 10, 3)),
    case("MUL", f32(1, 10, 1), f32(3).const),
    case("ADD", f32(), f32(2, 1, 2, 1, 3)),
    case("ADD", f32(0, 3), f32(3)),
    case("ADD", T("uint64", (2,)), T("uint64", (2,)), refused="uint64"),
    case("DIV", fed([7, -7, 7, -7]), fed([2, 2, -2, -1])),
    case("DIV", i32(3), fed([1, 0, 1]), fault="divisor is zero"),
    case("FLOOR_DIV", i32(3), fed([1, 0, 1]), fault="divisor is zero"),
    case("FLOOR_DIV", f32(2), fed([1, 0], "float32"), fault="divisor is zero"),
    case("FLOOR_MOD", i64(3), fed([1, 0, 1], "int64"), fault="divisor is zero"),
    *(
        case(op, make(4, 4), fed([3, -3, 1, -1], make().dtype))
        for op in ("FLOOR_DIV", "FLOOR_MOD")
        for make in (f32, i32, i16)
    ),
    *(case(op, f32(2, 3), f32(3)) for op in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE")),
    case("SQUARED_DIFFERENCE", i32(3), i32(3)),
    case("ATAN2", f32(6), f32(6)),
    case("POW", f32(2, 3).between(0.1, 3), f32(3)),
    case("POW", f32(4), const(3, "float32")),
    case("POW", i32(4).between(-5, 5), i32(4).between(0, 5)),
    case("POW", i32(2), fed([1, -1]), fault="exponent is negative"),
    *(case("BITWISE_XOR", make(5), make(5)) for make in (i8, u16, i32, u32)),
    *(case("RIGHT_SHIFT", make(9), make(9).between(0, 40)) for make in (i8, u8, u16, i32, u32)),
    case("RIGHT_SHIFT", i32(4), i32(4).between(-3, 0)),
    *(case("ADD_N", make(2, 3), make(2, 3), make(2, 3)) for make in (f32, i32)),
    *(
        case(op, make(3, 4).between(0, 2), make(4).between(0, 2), out=flags())
        for op in COMPARISONS
        for make in (f32, i64)
    ),
    case("EQUAL", flags(6), flags(6), out=flags()),
    case("PRELU", f32(1, 3, 3, 4), f32(1, 1, 4).const),
    case("PRELU", f32(1, 3, 3, 4), f32(3, 1, 4)),
    case("PRELU", f32(2, 3, 3), f32(3, 1)),
    case("PRELU", f32(4), f32(4)),
    case("SELECT", flags(2, 3), f32(2, 3), f32(2, 3), out=f32()),
    case("SELECT", flags(3), i32(3, 3), i32(3, 3), out=i32()),
    case("SELECT", flags(), f32(2, 3), f32(2, 3), out=f32()),
    case("SELECT_V2", flags(3), f32(2, 1), f32(), out=f32()),
    case("DEQUANTIZE", f16(5), out=f32()),
    case("DEQUANTIZE", f16(5).const, out=f32()),
    case("DEQUANTIZE", f32(5), refused="has no scale"),
    *(
        case("CAST", T(a, (9,), span=(0, 100)), out=T(b))
        for a in ("float32", "int64", "uint16", "bool")
        for b in CAST_TYPES
    ),
    *(
        case("CAST", fed([np.nan, 1e30, -1e30, -1.9, 300.5], "float32"), out=make())
        for make in (u8, i16, i32, u32, i64)
    ),
    *(case("CAST", fed([-1, 70000, LOWEST]), out=make()) for make in (i8, u16, u32)),
    case("CAST", c64(3), out=f32()),
    case("CAST", f32(3), out=c64()),
    case("BITCAST", f32(3), out=i32()),
    case("BITCAST", u32(3).between(0, 2**32 - 1), out=i16()),
    case("BITCAST", u8(3, 4), out=u32()),
    *(case("BUCKETIZE", make(2, 6).between(-3, 3), out=i32(), boundaries=(-1.0, 0.0, 2.0)) for make in (f32, i32)),
    case("FAKE_QUANT", f32(40), min=-1.1, max=1.7, num_bits=8),
    case("FAKE_QUANT", f32(40), min=0.2, max=1.7, num_bits=4),
]
