"""Random graphs of 8-bit layers, elementwise nodes and views, which the planner may join in any way that is right."""

from math import prod

import numpy as np
import pytest

from litesplit.engine.tflite.builder import affine
from tests.emulated_card.device import emulated_device
from tests.engine.cases.layers import sliding
from tests.engine.harness import assert_matches_litert
from tests.engine.kernels.cases import QuantizedNet
from tests.engine.kernels.harness import architecture_and_tile
from tests.graphs import packed
from tests.slices import sliced


class RandomNet(QuantizedNet):
    """Each method takes a tensor and its shape, which is of rank 4, and gives the new tensors with theirs."""

    def __init__(self, seed):
        super().__init__()
        self.rng = np.random.default_rng(seed)
        shape = 1, self.pick(1, 2, 3), self.pick(2, 6, 16), self.pick(2, 3, 4, 8)
        self.made = [(self.codes(*shape), shape)]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def arithmetic(self, x, shape):
        broadcast = tuple(self.pick(size, 1) for size in shape)
        alike = [tensor for tensor, own in self.made if own == shape]
        makers = lambda: self.pick(*alike), lambda: self.fixed(*broadcast), lambda: self.codes(*broadcast)
        operands = [x, self.pick(*makers)()]
        op, zero = self.pick("ADD", "SUB", "MUL"), self.pick(-128, 0, 5)
        return [(self.to(op, *operands[:: self.pick(1, -1)], scale=0.15, zero=zero), shape)]

    def unary(self, x, shape):
        return [(self.to(self.pick("RELU", "HARD_SWISH", "QUANTIZE"), x, scale=0.07), shape)]

    def convolution(self, x, shape):
        size, channels = self.pick(1, 3), self.pick(shape[3], 1, 6)
        weights = self.fixed(channels, size, size, shape[3])
        return [
            (self.to("CONV_2D", x, weights, self.ints(range(channels)), scale=0.3, **sliding()), (*shape[:3], channels))
        ]

    def reshape(self, x, shape):
        new = self.pick(tuple(self.rng.permutation(shape).tolist()), (1, 1, prod(shape[:3]), shape[3]))
        return [(self.op("RESHAPE", x, self.ints(new)), new)]

    def transpose(self, x, shape):
        order = self.rng.permutation(4).tolist()
        return [(self.op("TRANSPOSE", x, self.ints(order)), tuple(shape[axis] for axis in order))]

    def slice(self, x, shape):
        starts = [int(self.rng.integers((size + 1) // 2)) for size in shape]
        sizes = tuple(size - start for size, start in zip(shape, starts, strict=True))
        return [(self.op("SLICE", x, self.ints(starts), self.ints(sizes), shape=sizes), sizes)]

    def halves(self, x, shape):
        axis = int(self.rng.integers(4))
        same = self.to("QUANTIZE", x)
        doubled = self.op("CONCATENATION", same, self.to("RELU", x), axis=axis)
        parts = [self.tensor(shape, "int8", quantization=affine(0.09, 5)) for _ in range(2)]
        self.node("SPLIT", [self.ints(axis), doubled], parts, num_splits=2)
        return [(part, shape) for part in parts]

    def content(self):
        kinds = *[self.arithmetic] * 4, self.unary, self.convolution, self.reshape, self.transpose, self.slice
        for _ in range(7):
            self.made += self.pick(*kinds, self.halves)(*self.pick(*self.made[-2:], self.made[-1]))
        last, _ = self.arithmetic(*self.made[-1])[0]
        return packed(self.graph(last, self.pick(*self.made[1:])[0]))


@pytest.mark.parametrize("seed", sliced(range(60), one_in=30))
def test_a_random_graph_equals_litert(seed, card):
    net = RandomNet(seed)
    (row, *_) = assert_matches_litert(net.content(), net.samples(), emulated_device(*architecture_and_tile(seed)))
    assert row.ran[0].fused_nodes > 0
