import numpy as np

from tests.engine.harness import case, const, f32, fed, flags, i4, i8, i16, i32, i64, u8

SEGMENT_OPS = [f"UNSORTED_SEGMENT_{name}" for name in ("SUM", "PROD", "MAX", "MIN")]
ROW_SCALES = np.geomspace(0.01, 1, 5)

CASES = [
    *(case("GATHER", f32(3, 4, 5), i32(2, 2).between(0, 2), axis=axis) for axis in (0, 1, -1)),
    case("GATHER", i64(4, 2), i64().between(0, 3)),
    case("GATHER", f32(3, 2), i32(0).const),
    case("GATHER", f32(4, 2).const, i16(3).between(0, 3)),
    case("GATHER", f32(4, 2), const([3, 0])),
    case("GATHER", f32(4, 2), i32(0)),
    case("GATHER", f32(2, 3, 4, 2), i32(2, 5).between(0, 3), axis=2, batch_dims=1),
    case("GATHER", flags(2, 4), i32(2, 3).between(0, 3), axis=1, batch_dims=-1),
    *(case("GATHER", f32(4), fed([0, bad], "int64"), fault="outside 0 to 3") for bad in (4, -1, 2**40)),
    case("GATHER_ND", f32(3, 4, 2), i32(5, 2).between(0, 2)),
    case("GATHER_ND", flags(3, 4), i64(2).between(0, 2)),
    case("GATHER_ND", f32(3, 4), fed([[3, 0]]), fault="outside the shape"),
    case("EMBEDDING_LOOKUP", i32(4).between(0, 4), f32(5, 2, 3).const, out=f32()),
    case("EMBEDDING_LOOKUP", i32(4).between(0, 4), i8(5, 6).q(0.1).const, out=f32()),
    case("EMBEDDING_LOOKUP", i32(4).between(0, 4), u8(5, 6).q(0.1).const, out=f32()),
    case("EMBEDDING_LOOKUP", i32(4).between(0, 4), i4(5, 6).q(ROW_SCALES).const, out=f32()),
    case("EMBEDDING_LOOKUP", i32(4).between(0, 4), i8(5, 6).q(0.1).const, out=i8().q(0.1)),
    case("EMBEDDING_LOOKUP", fed([5]), f32(5, 2).const, out=f32(), fault="outside 0 to 4"),
    *(
        case(
            "EMBEDDING_LOOKUP_SPARSE",
            *(i32(3).between(0, 3), fed([[0, 0], [2, 0], [2, 1]]), const([3, 2]), f32(3).between(0.5, 2), f32(4, 3, 2)),
            out=f32(),
            combiner=combiner,
        )
        for combiner in range(3)
    ),
    *(
        case("ONE_HOT", i32(2, 3).between(-1, 4), const(4), f32(), const(0, "float32"), out=f32(), axis=a)
        for a in (-1, 0, 1)
    ),
    case("REVERSE_SEQUENCE", f32(3, 4, 2), i32(3).between(0, 4), seq_dim=1, batch_dim=0),
    case("REVERSE_SEQUENCE", f32(4, 2, 3), i64(3).between(0, 4), seq_dim=0, batch_dim=2),
    case("REVERSE_SEQUENCE", f32(1, 4), fed([5]), seq_dim=1, batch_dim=0, fault="sequence length"),
    case("DYNAMIC_UPDATE_SLICE", f32(4, 5, 2), f32(2, 3, 2), i32(3).between(-2, 6)),
    case("DYNAMIC_UPDATE_SLICE", i8(1, 6, 2).const, i8(1, 1, 2), i32(3).between(0, 5)),
    case("DYNAMIC_UPDATE_SLICE", f32(2, 2), f32(2, 2), i32(2)),
    *(case("SCATTER_ND", i32(6, 2).between(0, 1), make(6, 3), const([2, 2, 3]), out=make()) for make in (f32, i32)),
    case("SCATTER_ND", i32(6, 1).between(0, 3), const([1] * 6, "float32"), const([4]), out=f32()),
    case("SCATTER_ND", fed([[4]]), f32(1), const([4]), out=f32(), fault="outside the shape"),
    case("SPARSE_TO_DENSE", i32(6, 2).between(0, 1), const([2, 3]), f32(6), f32(), out=f32()),
    case("SPARSE_TO_DENSE", i64(2).between(0, 4), const([5], "int64"), i32(), const(9), out=i32()),
    *(
        case(op, make(5, 2).between(-3, 3), i32(5).between(-1, 2), const(4))
        for op in SEGMENT_OPS
        for make in (f32, i32)
    ),
    case("UNSORTED_SEGMENT_SUM", f32(2, 2, 3), i32(2, 2).between(0, 1), const(2)),
    case("UNSORTED_SEGMENT_SUM", f32(2), fed([0, 2]), const(2), fault="segment is outside"),
    case("SEGMENT_SUM", f32(4, 2), const([0, 0, 1, 2])),
    case("SEGMENT_SUM", i32(3), fed([0, 1, 1]), host=True),
    *(case("WHERE", make(3, 4).between(0, 1), out=i64(), host=True) for make in (flags, i32)),
    case("UNIQUE", i32(12).between(0, 4), out=[i32(), i32()], host=True),
    case("UNIQUE", fed([2, -1, 2, 0.5], "float32"), out=[f32(), i64()], idx_out_type=4, host=True),
    case("RANDOM_UNIFORM", const([2]), out=f32(), refused="generator"),
]
