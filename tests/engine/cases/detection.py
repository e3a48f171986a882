from math import inf

from tests.engine.harness import case, const, f32, fed, i8, i32, u8
from tests.graphs import flexbuffer

OPTIONS = {
    "max_detections": 4,
    "max_classes_per_detection": 1,
    "num_classes": 3,
    "nms_score_threshold": 0.1,
    "nms_iou_threshold": 0.3,
    "y_scale": 10.0,
    "x_scale": 9.0,
    "h_scale": 5.0,
    "w_scale": 7.0,
}
FLOATS = f32(1, 30, 4), f32(1, 30, 4).between(0, 1), f32(30, 4).between(0.1, 0.6).const
CODES = u8(1, 30, 4).q(0.02, 130), u8(1, 30, 4).between(60, 63).q(1 / 256), u8(30, 4).between(20, 99).q(0.006).const


def post_process(*inputs, out=None, refused=None, fault=None, **changes):
    """An option that is None is left out."""
    options = flexbuffer(**{name: value for name, value in (OPTIONS | changes).items() if value is not None})
    return case(
        "TFLite_Detection_PostProcess",
        *inputs,
        out=out or [f32()] * 4,
        custom_options=options,
        refused=refused,
        fault=fault,
        cancels=True,
    )


def nms(boxes, scores, size, *settings, **marks):
    """A number among the thresholds and sigma is a constant. With a sigma, the operator is V5."""
    settings = [const(each, "float32") if isinstance(each, float) else each for each in settings]
    has_sigma = len(settings) == 3
    op, outputs = f"NON_MAX_SUPPRESSION_V{4 + has_sigma}", [i32(), *[f32()] * has_sigma, i32()]
    return case(op, boxes, scores, const(size) if isinstance(size, int) else size, *settings, out=outputs, **marks)


BOXES = f32(20, 4), f32(20).between(0, 1)

CASES = [
    post_process(*FLOATS),
    post_process(*CODES),
    post_process(*CODES, max_classes_per_detection=3),
    post_process(*CODES, use_regular_nms=True, detections_per_class=1),
    post_process(*FLOATS, use_regular_nms=True, max_classes_per_detection=2, nms_score_threshold=0.97),
    post_process(f32(1, 30, 6), CODES[1], f32(32, 4).between(0.1, 0.6), num_classes=4, nms_score_threshold=None),
    post_process(FLOATS[0], FLOATS[1].const, FLOATS[2], use_regular_nms=True),
    post_process(*CODES, out=[u8().q(0.5), i32(), u8(), i32(7)]),
    post_process(f32(1, 0, 4), f32(1, 0, 4), FLOATS[2], use_regular_nms=True),
    post_process(*FLOATS[:2], f32(30, 4), fault="negative height or width"),
    post_process(*FLOATS, num_classes=2, fault="30 boxes and 2 classes"),
    post_process(f32(1, 30, 3), *FLOATS[1:], fault="4 or more"),
    post_process(*FLOATS, max_detections=1001, refused="max_detections is 1,001"),
    post_process(*FLOATS, max_classes_per_detection=101, refused="at most 100"),
    post_process(*FLOATS, max_classes_per_detection=2, num_classes=5000, refused="num_classes is 5,000"),
    post_process(*FLOATS, max_classes_per_detection=None, refused="max_classes_per_detection is 0"),
    post_process(*FLOATS, nms_iou_threshold=1.5, refused="nms_iou_threshold is 1.5"),
    post_process(*FLOATS, nms_score_threshold=-inf, refused="nms_score_threshold is -inf"),
    post_process(*FLOATS[:2], CODES[2], refused="anchors are uint8"),
    post_process(FLOATS[0], i8(1, 30, 4).q(0.1), FLOATS[2], refused="scores are int8"),
    nms(*BOXES, 6, 0.2, 0.3),
    nms(*BOXES, 25, f32().between(0.1, 0.5), f32().between(0, 0.9), cancels=True),
    nms(*BOXES, fed(3), 0.2, -inf, host=True),
    nms(*BOXES, 0, 0.2, 0.3),
    nms(f32(0, 4), f32(0), 2, 0.2, 0.3, 0.0),
    nms(*BOXES, 6, 0.2, 0.3, 0.0),
    nms(*BOXES, 12, 0.6, 0.3, 0.25, cancels=True),
    nms(*BOXES, 6, 1.0, 0.1, f32().between(0.1, 1), cancels=True),
    nms(*BOXES, 6, 0.2, 0.3, fed(-1, "float32"), fault="sigma is negative"),
    nms(*BOXES, fed(-1), 0.2, 0.3, fault="max_output_size is -1"),
    nms(f32(20, 4), f32(19), 6, 0.2, 0.3, fault="its scores [19]"),
    nms(*BOXES, 2**31 - 1, 0.2, 0.3, refused="at most 1,000"),
]
