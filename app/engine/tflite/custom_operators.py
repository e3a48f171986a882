"""Custom operators: which of LiteRT's kernel sets have each, their options, and those that only an NPU runs."""

import struct
from dataclasses import dataclass
from math import isfinite
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from litesplit.engine.tflite.graph import Node, TfliteModel

DETECTION = "TFLite_Detection_PostProcess"
HADAMARD = "aeq.hadamard_rotation"
ATTENTION = "odml.scaled_dot_product_attention"
# The first takes its cache as tensors, and the second keeps it to itself.
KV_CACHE, OWN_KV_CACHE = "odml.update_external_kv_cache", "odml.update_kv_cache"

IN_REFERENCE_KERNELS = frozenset({DETECTION, "Mfcc", "AudioSpectrogram", "NumericVerify"})
# An app has these without registering anything.
IN_BUILTIN_KERNELS = IN_REFERENCE_KERNELS | {HADAMARD}
MEDIAPIPE = frozenset({"Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D"})
GENERATIVE = frozenset({ATTENTION, KV_CACHE, OWN_KV_CACHE})
NEED_XNNPACK = MEDIAPIPE | {ATTENTION}
RUNNABLE = IN_BUILTIN_KERNELS | MEDIAPIPE | GENERATIVE
# A vendor's compiler leaves one of these in place of a model's nodes.
# By the start of the operator's name: the hardware, and the tool that compiles for it.
_NPU_COMPILERS = {
    "edgetpu": ("an Edge TPU", "edgetpu_compiler"),
    "ethos-u": ("an Arm Ethos-U NPU", "Vela"),
    "NeutronGraph": ("an NXP Neutron NPU", "neutron-converter"),
    "vsi-npu": ("a VeriSilicon NPU", "its compiler"),
    "DISPATCH_OP": ("one vendor's NPU", "LiteRT's ahead-of-time compiler"),
}
# Options are a few numbers. Decoding a long FlexBuffer can take far longer than its size suggests.
_MAX_ENTRIES = 256


def flexbuffer_options(node: Node) -> dict[str, Any] | None:
    """The numbers and flags among the node's options, or None if those are not a FlexBuffer map."""
    try:
        root = flexbuffers.GetRoot(node.custom_options)
        if not root.IsMap or len(entries := root.AsMap) > _MAX_ENTRIES:
            return None
        pairs = ((entries.Keys[position].AsKey, entries.Values[position]) for position in range(len(entries)))
        return {key: value.Value for key, value in pairs if value.IsNumeric or value.IsBool}
    except (ValueError, LookupError, TypeError, struct.error):
        return None


@dataclass(frozen=True, slots=True)
class DetectionOptions:
    """The options of the detection post-process."""

    max_detections: int
    classes_per_detection: int
    detections_per_class: int
    classes: int
    is_regular: bool
    score_threshold: float
    iou_threshold: float
    # What the encodings of y, x, height and width are divided by.
    scales: tuple[float, ...]


def detection_options(node: Node) -> DetectionOptions | None:
    """The options as LiteRT reads them, where most that are missing are 0. None if they are not a FlexBuffer map."""
    if (options := flexbuffer_options(node)) is None:
        return None

    def whole(name: str, default: int = 0) -> int:
        value = options.get(name, default)
        return int(value) if isfinite(value) else 0

    def single(name: str) -> float:
        with np.errstate(over="ignore"):
            return float(np.float32(options.get(name, 0)))

    return DetectionOptions(
        max_detections=whole("max_detections"),
        classes_per_detection=whole("max_classes_per_detection"),
        detections_per_class=whole("detections_per_class", 100),
        classes=whole("num_classes"),
        is_regular=bool(whole("use_regular_nms")),
        score_threshold=single("nms_score_threshold"),
        iou_threshold=single("nms_iou_threshold"),
        scales=tuple(single(f"{axis}_scale") for axis in "yxhw"),
    )


def npu_compiler(op: str) -> tuple[str, str] | None:
    """The hardware that alone runs this operator, and the tool that wrote it. None for any other operator."""
    return next((found for start, found in _NPU_COMPILERS.items() if op.startswith(start)), None)


def npu_node(model: TfliteModel) -> tuple[int, Node, str, str] | None:
    """The first node that is compiled for an accelerator: its subgraph, itself, the hardware and the compiler."""
    for index, graph in enumerate(model.graphs):
        for node in graph.nodes:
            if node.is_custom and (found := npu_compiler(node.op)):
                return index, node, *found
    return None


def npu_remedy(compiler: str) -> str:
    return f"Use the .tflite that went into {compiler}, since the compiled file no longer holds those operators."
