"""Padded windows with the zero points of real models, and with channels that are loaded several bytes at a time."""

from dataclasses import replace

from tests.engine.cases.layers import pool, sliding
from tests.engine.cases.quantized import layer
from tests.engine.harness import i8, u8
from tests.engine.kernels.cases import of_one_node

IMAGE = 1, 6, 7, 32


def padded_layers(make, zero):
    kind, x = (make, zero, 1), make(*IMAGE).q(0.04, zero)
    return (
        pool("MAX_POOL_2D", x, (3, 3), 1),
        pool("AVERAGE_POOL_2D", x, (3, 3), 2),
        layer("DEPTHWISE_CONV_2D", kind, IMAGE, (1, 3, 3, 32), 3, 0.1, depth_multiplier=1, **sliding()),
        layer("DEPTHWISE_CONV_2D", kind, IMAGE, (1, 5, 5, 32), 3, 0.2, depth_multiplier=1, **sliding(2)),
        layer("CONV_2D", kind, IMAGE, (16, 3, 3, 32), result=0.9, **sliding()),
        layer("CONV_2D", kind, (1, 6, 7, 48), (16, 1, 1, 48), result=0.4, **sliding()),
        layer("TRANSPOSE_CONV", kind, IMAGE, (16, 3, 3, 32), size=[1, 12, 14, 16], **sliding(2)),
    )


PADDED = [
    replace(of_one_node(row), name=f"{row}-zero={zero}")
    for make, zero in ((i8, -128), (u8, 128), (u8, 255), (u8, 0))
    for row in padded_layers(make, zero)
]
