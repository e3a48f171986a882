"""Floats that agree may round to different integers, which is no divergence. A real fault beside them still is."""

import numpy as np
import pytest

import litesplit
from litesplit.engine.runtime.backends.executable import Executable
from litesplit.engine.tflite.builder import affine
from tests.graphs import GraphBuilder, packed

X = np.arange(-20, 20, dtype=np.int8)[None]
FLOAT, SUM = 3, 5


def island():
    """Every odd input lands exactly between two codes, so the float's last bit decides its rounding."""
    net = GraphBuilder()
    x = net.input(X.shape, "int8", name="x", quantization=affine(1))
    halves = net.op("MUL", net.op("DEQUANTIZE", x, dtype="float32"), net.constant(0.5))
    codes = net.op("QUANTIZE", halves, dtype="int8", quantization=affine(1))
    doubled = net.op("ADD", codes, codes)
    assert (halves, doubled) == (FLOAT, SUM)
    return packed(net.graph(doubled, net.op("DEQUANTIZE", doubled, dtype="float32")))


def compared(monkeypatch, factor, offset=0):
    """The comparison where torch's float is off by a factor, and its sum by an offset."""
    running_one = Executable.running_one

    def skewed(self, row):
        result = yield from running_one(self, row)
        if {ran.backend for ran in result.ran} == {"torch"}:
            halves = X * np.float32(0.5) * np.float32(factor)
            codes = np.trunc(halves + np.copysign(0.5, halves).astype(float)).astype(np.int8)
            mine = {FLOAT: halves, FLOAT + 1: codes, SUM: 2 * codes + offset, SUM + 1: np.float32(2 * codes + offset)}
            result.values.update({index: mine[index][None] for index in mine.keys() & result.values.keys()})
        return result

    monkeypatch.setattr(Executable, "running_one", skewed)
    return litesplit.load(island(), "torch").compare(X)


def test_floats_that_agree_may_round_apart(monkeypatch):
    result = compared(monkeypatch, 1 - 1e-6)
    assert (result.agrees, result.first_divergence) == (True, None)
    assert [output.max_abs_error for output in result.outputs.values()] == [2, 2]
    assert "node 2 (QUANTIZE)" in result.note


@pytest.mark.parametrize(("factor", "offset", "op"), [(0.9, 0, "MUL"), (1 - 1e-6, 1, "ADD")])
def test_a_wrong_float_or_an_integer_that_is_off_by_one_diverges(monkeypatch, factor, offset, op):
    result = compared(monkeypatch, factor, offset)
    assert (result.agrees, result.first_divergence.op) == (False, op)


def test_a_real_island_agrees():
    net = GraphBuilder()
    x = net.input((256, 64), "int8", name="x", quantization=affine(0.1))
    weights = net.constant(np.random.default_rng(0).normal(size=(64, 64)))
    dense = net.op("FULLY_CONNECTED", net.op("DEQUANTIZE", x, dtype="float32"), weights)
    model = packed(net.graph(net.op("QUANTIZE", dense, dtype="int16", quantization=affine(0.005), name="y")))
    result = litesplit.load(model, "torch").compare()
    assert result.agrees and result.outputs["y"].max_abs_error > 0 and result.note
