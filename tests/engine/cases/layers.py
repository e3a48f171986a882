import numpy as np

from tests.engine.harness import case, const, f32, fed, i4, i8, u8
from tests.graphs import flexbuffer
from tools.drift.draft import pack_custom_options

SAME, VALID = 0, 1
# Dynamic-range kernels round their input to 8 bits, and torch computes in float.
HYBRID = 0.1


def sliding(stride=1, dilation=None, padding=SAME, axes="hw", **options):
    strides = dict(zip((f"stride_{axis}" for axis in axes), np.broadcast_to(stride, len(axes)).tolist(), strict=True))
    if dilation:
        options |= zip((f"dilation_{axis}_factor" for axis in axes), dilation, strict=True)
    return {"padding": padding, **strides, **options}


def pool(op, x, window, stride, padding=SAME, **options):
    return case(op, x, **sliding(stride, padding=padding), filter_height=window[0], filter_width=window[1], **options)


def conv(x, weights, **options):
    return case("CONV_2D", x, weights, f32(weights.shape[0]).const, **sliding(**options))


def transposed(size, window, stride, padding, **options):
    sizes, weights = const([1, *size, 2]), f32(2, *window, 3).const
    return case(
        "TRANSPOSE_CONV",
        sizes,
        weights,
        f32(1, 5, 6, 3),
        f32(2).const,
        out=f32(),
        **sliding(stride, padding=padding),
        **options,
    )


def window_places(*shape):
    return fed((np.arange(np.prod(shape), dtype=np.int32) * 5 % 6).view(np.float32).reshape(shape), "float32")


CONVENTIONS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]

CASES = [
    conv(f32(1, 17, 18, 7), f32(4, 3, 3, 7).const, stride=10),
    *(conv(f32(2, h, w, 3), f32(2, 3, 3, 3).const, stride=(3, 4)) for h, w in ((11, 13), (12, 12))),
    *(conv(f32(1, 7, 8, 3), f32(2, 2, 3, 3).const, dilation=(3, 2), padding=padding) for padding in (SAME, VALID)),
    *(conv(f32(1, 4, 4, 3), f32(5, 1, 1, 3).const, fused_activation_function=fused) for fused in range(5)),
    conv(f32(1, 5, 5, 3), f32(5, 1, 1, 3).const, stride=2),
    conv(f32(1, 5, 5, 6), f32(4, 3, 3, 3).const),
    conv(f32(1, 5, 5, 2), f32(3, 2, 2, 2)),
    conv(f32(1, 2, 5, 2), f32(3, 3, 3, 2).const, padding=VALID),
    conv(f32(1, 5, 5, 4).between(-1, 1), i8(3, 3, 3, 4).q([0.001, 0.004, 0.002]).const, tolerance=HYBRID),
    case("CONV_2D", f32(1, 3, 3, 1), f32(1, 1, 1, 1).const, f32(1).const, refused="strides [0, 0]"),
    *(
        case(
            "DEPTHWISE_CONV_2D", f32(2, 7, 6, 3), f32(1, 3, 2, 3 * m).const, f32(3 * m).const, depth_multiplier=m, **how
        )
        for m in (1, 2)
        for how in (sliding(2, fused_activation_function=3), sliding(1, (2, 3), VALID))
    ),
    case("DEPTHWISE_CONV_2D", f32(1, 4, 4, 2), f32(1, 3, 3, 2), depth_multiplier=1, **sliding()),
    case(
        "DEPTHWISE_CONV_2D",
        *(f32(1, 4, 4, 2), i8(1, 3, 3, 2).q([0.001, 0.004], axis=3).const, f32(2).const),
        **sliding(depth_multiplier=1, tolerance=HYBRID),
    ),
    case("CONV_3D", f32(1, 4, 5, 6, 2), f32(2, 3, 2, 2, 3).const, f32(3).const, **sliding((1, 2, 3), axes="dhw")),
    case("CONV_3D", f32(1, 4, 5, 6, 2), f32(2, 2, 2, 2, 3).const, **sliding(1, (2, 1, 3), VALID, "dhw")),
    case(
        "CONV_3D_TRANSPOSE",
        *(const([1, 4, 5, 9, 3]), f32(2, 3, 2, 3, 2).const, f32(1, 2, 3, 3, 2), f32(3).const),
        out=f32(),
        **sliding((2, 2, 3), axes="dhw", fused_activation_function=1),
    ),
    case(
        "CONV_3D_TRANSPOSE",
        *(const([1, 4, 4, 4, 3]), f32(2, 2, 2, 3, 2).const, f32(1, 2, 3, 3, 2)),
        out=f32(),
        **sliding(1, (2, 1, 1), VALID, "dhw"),
    ),
    transposed((10, 12), (3, 2), 2, SAME),
    transposed((9, 11), (4, 4), 2, SAME, fused_activation_function=1),
    transposed((15, 18), (1, 2), 3, SAME),
    transposed((11, 13), (3, 2), 2, VALID),
    *(
        case("FULLY_CONNECTED", f32(2, 3, 4), f32(5, 4).const, f32(5).const, keep_num_dims=keep)
        for keep in (False, True)
    ),
    # Large enough for oneDNN.
    case("FULLY_CONNECTED", f32(2, 256, 16), f32(512, 16).const, f32(512).const, keep_num_dims=True),
    case("FULLY_CONNECTED", f32(512, 16), f32(512, 16), None),
    case("FULLY_CONNECTED", f32(2, 3, 4), f32(5, 6), None, fused_activation_function=1),
    case("FULLY_CONNECTED", f32(2, 8), i8(3, 8).q(0.004).const, f32(3).const, tolerance=HYBRID),
    case("FULLY_CONNECTED", f32(2, 8), u8(3, 8).q(0.004).const, f32(3).const, tolerance=HYBRID),
    case("FULLY_CONNECTED", f32(2, 8), i4(3, 8).q([0.1, 0.01, 0.05]).const, None, tolerance=HYBRID),
    case("FULLY_CONNECTED", f32(1, 16), f32(4, 16).const, None, weights_format=1, refused="shuffled"),
    case("BATCH_MATMUL", f32(2, 1, 3, 4), f32(5, 4, 2)),
    case("BATCH_MATMUL", f32(2, 4, 3), f32(5, 4).const, adj_x=True, adj_y=True),
    case("BATCH_MATMUL", f32(2, 3, 4), i8(4, 5).q(0.004).const, tolerance=HYBRID),
    *(
        pool(op, f32(2, 7, 8, 3), window, stride, padding, fused_activation_function=fused)
        for op in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
        for window, stride, padding, fused in (
            ((3, 3), 2, SAME, 0),
            ((3, 3), 1, SAME, 2),
            ((2, 4), (3, 1), VALID, 1),
            ((7, 8), 1, VALID, 0),
            ((9, 11), 4, SAME, 0),
        )
    ),
    pool("AVERAGE_POOL_2D", fed(np.ones((1, 8, 8, 3)), "float32"), (3, 3), 2),
    *(
        case(op, f32(2, 4, 5, 3), const(size), **convention)
        for op in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        for size in ([7, 9], [3, 1])
        for convention in CONVENTIONS
    ),
    case("RESIZE_NEAREST_NEIGHBOR", i8(1, 4, 5, 1), const([9, 7]), align_corners=True, half_pixel_centers=True),
    *(
        case(
            "Convolution2DTransposeBias",
            *(f32(1, 3, 4, 2), f32(3, *window, 2).const, f32(3).const),
            out=f32(1, *size, 3),
            custom_options=pack_custom_options(padding, 3, 2),
        )
        for padding, window, size in ((1, (2, 3), (6, 12)), (1, (4, 4), (6, 12)), (2, (3, 4), (7, 13)))
    ),
    # The indices are the bits of small integers, so only equality shows that they are right.
    *(
        case(
            "MaxPoolingWithArgmax2D",
            f32(1, *size, 3),
            out=[f32(1, *pooled, 3)] * 2,
            custom_options=pack_custom_options(padding, 3, 2, 3, 2, 0, 0, 0, 0, 0),
            tolerance=0,
        )
        for padding, size, pooled in ((1, (4, 6), (2, 2)), (1, (5, 7), (3, 3)), (2, (5, 7), (2, 2)))
    ),
    case(
        "MaxUnpooling2D",
        *(f32(1, 2, 2, 3), window_places(1, 2, 2, 3)),
        out=f32(1, 4, 6, 3),
        custom_options=pack_custom_options(2, 3, 2, 3, 2, 0, 0, 0, 0, 0),
    ),
    *(
        case(
            "odml.scaled_dot_product_attention",
            *(f32(1, 3, 4, 8), f32(1, 5, key_heads, 8), f32(1, 5, key_heads, 8), *mask),
            out=f32(1, 3, 4, 8),
            custom_options=flexbuffer(**options),
        )
        for key_heads, mask, options in (
            (4, [f32(1, 1, 3, 5)], {"scale": 0.25}),
            (2, [f32(1, 1, 3, 5)], {"scale": 0.5, "logit_cap": 2.0}),
            (1, [f32(1, 1, 1, 5)], {}),
            (4, [], {}),
        )
    ),
    *(
        case("aeq.hadamard_rotation", f32(*shape), out=f32(*shape), custom_options=flexbuffer(hadamard_size=size))
        for shape, size in (((3, 16), 4), ((2, 3, 512), 512))
    ),
    case("aeq.hadamard_rotation", f32(1, 6), custom_options=flexbuffer(hadamard_size=3), refused="hadamard_size is 3"),
    case("aeq.hadamard_rotation", f32(1, 6), custom_options=b"\xff\xff", refused="not a FlexBuffer"),
    case("Resampler", f32(1, 2, 2, 1), f32(1, 2, 2, 2), refused="no lowering"),
]
