"""The custom operators that LiteRT's Python package can run, by the kernels that have them."""

import struct
from typing import Any

from flatbuffers import flexbuffers

from litesplit.engine.graph import Node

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
