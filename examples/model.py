"""A small classifier with random weights, and one node that a phone's GPU does not take.

python -m examples.model demo.tflite
"""

import argparse
from pathlib import Path

import numpy as np

from litesplit.engine.tflite.builder import GraphBuilder
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.schema import Activation
from litesplit.engine.tflite.writer import write_model


def demo_model() -> bytes:
    rng, net = np.random.default_rng(0), GraphBuilder()

    def convolve(x: int, channels: int) -> int:
        batch, height, width, depth = net.tensors[x].shape
        weights = net.constant(rng.normal(0, (2 / 9 / depth) ** 0.5, (channels, 3, 3, depth)))
        shape = (batch, height // 2, width // 2, channels)
        options = {"stride_h": 2, "stride_w": 2, "fused_activation_function": Activation.RELU}
        return net.op("CONV_2D", x, weights, net.constant(np.zeros(channels)), shape=shape, **options)

    x = convolve(net.input((1, 32, 32, 3), name="image"), 16)
    x = convolve(net.op("L2_NORMALIZATION", x), 32)
    x = net.op("MEAN", x, net.constant([1, 2], "int32"), shape=(1, 32))
    x = net.op("FULLY_CONNECTED", x, net.constant(rng.normal(0, 1, (4, 32))), shape=(1, 4))
    return write_model(TfliteModel((net.graph(net.op("SOFTMAX", x, beta=1.0, name="scores")),)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="where to write it, such as demo.tflite")
    parser.parse_args().file.write_bytes(demo_model())
