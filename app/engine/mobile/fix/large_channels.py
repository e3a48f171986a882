"""Logits whose top choice survives fp16.

A few channels of a language model's last hidden state are hundreds of times the others. They put one large offset on
every partial sum of the last layer, and fp16 then rounds away what tells the best token from the next.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from litesplit.engine.mobile.fix.editing.site import Declined, Site, require, resized
from litesplit.engine.mobile.fix.rewrites.registry import Cost, Rewrite
from litesplit.engine.tensors.quantization import dequantized
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import Array

ADD_LARGE_CHANNELS_LAST = "add_large_channels_last"
_WHY = "The largest channels of the last layer are summed apart and added last, so that fp16 keeps the top choice."
_MOST_CHANNELS = 8
# How many times the median channel one must be to be summed apart, and the largest for that to be worth it.
_LARGE, _LARGEST = 16, 64


def large_channel_rewrite(sizes: Array) -> Rewrite | None:
    """The rewrite for a FULLY_CONNECTED whose input's channels have these mean magnitudes, or None if none is large."""
    if not len(sizes) or not sizes.max() > _LARGEST * np.median(sizes) > 0:
        return None
    channels = [int(each) for each in np.argsort(sizes)[-_MOST_CHANNELS:] if sizes[each] > _LARGE * np.median(sizes)]
    return Rewrite(
        name=ADD_LARGE_CHANNELS_LAST,
        why=_WHY,
        ops=frozenset({"FULLY_CONNECTED"}),
        cost=Cost.NODES,
        function=partial(_with_channels_apart, channels=channels),
        only_if_wrong=False,
        for_fp16=True,
    )


def _with_channels_apart(site: Site, channels: Sequence[int]) -> int:
    x, stored = site[0], site.stored(site[1])
    if stored is None or (weights := site.tensor(stored)).blocks:
        raise Declined
    depth, shape = weights.shape[-1], site.shape(site.result)
    require(site.is_float(x, site.result) and site.shape(x)[-1] == depth)
    require(not site.options["fused_activation_function"] and not (weights.quantization and weights.quantization.axis))
    picking = np.zeros((len(channels), depth))
    picking[range(len(channels)), channels] = 1
    others = site.again(site.apply("MUL", x, site.constant(1 - picking.sum(0))), *site.node.inputs[1:])
    columns = site.constant(dequantized(decode(weights)[:, channels], weights))
    layer = partial(site.emit, "FULLY_CONNECTED", keep_num_dims=site.options["keep_num_dims"])
    large = layer(x, site.constant(picking), shape=resized(shape, len(shape) - 1, len(channels)))
    return site.apply("ADD", others, layer(large, columns, shape=shape))
