"""Integer LSTM and SVDF: 8-bit inputs and weights around 16-bit gates and state."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from litesplit.engine.runtime.ops.context import Op, Operand, Value, require
from litesplit.engine.runtime.ops.families.recurrent import LstmWeights, recur, svdf_sums, update_state
from litesplit.engine.runtime.ops.registry import lowers
from litesplit.engine.runtime.ops.routines import fixed_point
from litesplit.engine.runtime.ops.routines.guards import take
from litesplit.engine.runtime.ops.routines.layers import Unary
from litesplit.engine.runtime.ops.routines.quantization import scale_of, zero_point_of
from litesplit.engine.runtime.ops.routines.requantization import minus_zero_point, rescaler, to_codes
from litesplit.engine.tflite import graph
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.schema import LstmKernel

# Without layer normalisation, gates have three integer bits.
_GATE_SCALE = np.float32(2**-12)


def _float32_scale(tensor: graph.Tensor) -> np.float32:
    """The tensor's scale as a float32.

    The LSTM combines its scales in float32, where other operators widen them first. That changes the last bit.
    """
    return np.float32(scale_of(tensor))


def _saturated(x: Tensor) -> Tensor:
    return x.clamp(-32768, 32767)


def _dot(values: Tensor, weights: Tensor) -> Tensor:
    return functional.linear(values.to(weights.dtype), weights).long()


def _weights_as_floats(op: Op, parts: Sequence[Operand | None], zero: int = 0) -> Value:
    """The weights, concatenated, as floats wide enough for any sum of their products with 8-bit values."""
    present = [part for part in parts if part]
    dtype = torch.float32 if present[0].shape[-1] * 255 * 255 <= 1 << 24 else torch.float64
    return op.prepare(lambda *rows: torch.cat(rows).to(dtype) - zero, *present)


def _activation_tables(op: Op, cell_bits: int) -> list[Value]:
    codes = partial(torch.arange, -32768, 32768)
    return [
        op.prepare(lambda: fixed_point.logistic16(codes(), 3)),
        op.prepare(lambda: fixed_point.tanh16(codes(), 3)),
        op.prepare(lambda: fixed_point.tanh16(codes(), cell_bits)),
    ]


def _look_up(table: Tensor, x: Tensor) -> Tensor:
    return take(table, 0, x + 32768)


@lowers("SVDF", on={DType.INT8}, quantized=True)
def svdf(op: Op) -> Value:
    source, features, times, state = (scale_of(op[position].spec) for position in (0, 1, 2, 4))
    require(op[4].dtype is DType.INT16, f"its state is {op[4].dtype}")
    to_state, to_output = rescaler(source * features / state), rescaler(state * times / scale_of(op.output))
    centre, finish = minus_zero_point(op[0]), to_codes(op, fused=False)
    newest = op.apply(
        lambda x, weights: _saturated(to_state(_dot(centre(x), weights))), op[0], _weights_as_floats(op, [op[1]])
    )
    return op.apply(lambda sums: finish(to_output(fixed_point.wrap(sums))), svdf_sums(op, newest))


def _layer_norm(gain: Operand) -> tuple[int, Unary]:
    """The variance to use in place of 0, and the function that scales the normalised result."""
    multiplier, shift = fixed_point.scalar_multiplier(scale_of(gain.spec))
    least = max(1, int(10000 * _float32_scale(gain.spec)))
    return least, lambda x: _saturated(fixed_point.multiply(x, multiplier, shift + 12))


def _normalized(x: Tensor, gain: Tensor, bias: Tensor, least_variance: int, rescale: Unary) -> Tensor:
    def truncated(value: Tensor, divisor: int) -> Tensor:
        return value.div(divisor, rounding_mode="trunc")

    count = x.shape[-1]
    mean = truncated(x.sum(-1, keepdim=True) * 1024, count)
    variance = truncated(x.square().sum(-1, keepdim=True) * ((1 << 20) // count) - mean.square(), 1 << 20)
    inverse = fixed_point.inverse_sqrt(torch.where(variance < 1, least_variance, variance))
    scaled = fixed_point.wrap(fixed_point.multiply(1024 * x - mean, *inverse) * gain + bias)
    return rescale(fixed_point.shift_right(scaled, 10))


def _quantized_clip(limit: float, scale: np.float32, highest: int) -> int:
    return int(min(float(np.float32(limit) / scale), highest)) if limit > 0 else 0


@lowers("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", on={DType.INT8}, quantized=True)
def lstm(op: Op) -> Value:
    require(len(op.node.intermediates) == 5, f"it has {len(op.node.intermediates)} intermediates, and 5 are lowered")
    weights = LstmWeights.at(op, 1, norms=20)
    inner = [op.graph.tensors[index] for index in op.node.intermediates]
    normed, coupled = bool(weights.norms[1]), weights.is_coupled
    gates = range(coupled, 4)
    gate_scales = {g: _float32_scale(inner[g]) if normed else _GATE_SCALE for g in gates}
    source, output, cell, hidden = (
        _float32_scale(tensor) for tensor in (op[0].spec, op[18].spec, op[19].spec, inner[4])
    )
    cell_bits = 15 + round(np.log2(cell)) if cell > 0 else -1
    require(0 <= cell_bits <= 6, f"the cell's scale is {cell}")

    def rescalers(parts: Sequence[Operand | None], scale: np.float32) -> dict[int, Unary]:
        return {g: rescaler(_float32_scale(part.spec) * scale / gate_scales[g]) for g in gates if (part := parts[g])}

    from_input, from_output = rescalers(weights.from_input, source), rescalers(weights.from_output, output)
    from_cell = rescalers(weights.from_cell, np.float32(2.0 ** (cell_bits - 15)))
    norms = {g: _layer_norm(gain) for g in gates if (gain := weights.norms[g])}
    to_hidden, hidden_zero = rescaler(np.float32(2.0**-30 / np.float64(hidden))), zero_point_of(inner[4])
    projected = weights.projection and rescaler(_float32_scale(weights.projection.spec) * hidden / output)
    cell_clip = _quantized_clip(op.options["cell_clip"], cell, 32767)
    output_clip = _quantized_clip(op.options["proj_clip"], _float32_scale(op.output), 127)
    centre_input, centre_output = minus_zero_point(op[0]), minus_zero_point(op[18])
    output_zero = zero_point_of(op[18].spec)
    outputs, cells = weights.sizes()

    def project_input(x: Tensor, rows: Tensor, *biases: Tensor | None) -> Tensor:
        sums = dict(zip(gates, _dot(centre_input(x), rows).split(cells, -1), strict=True))
        return torch.cat([_saturated(from_input[g](sums[g] if normed else sums[g] + biases[g])) for g in gates], -1)

    def step(
        sums: Tensor, h: Tensor, c: Tensor, recurrent: Tensor, projection: Tensor, offset: Tensor | None, *parts: Tensor
    ) -> tuple[Tensor, Tensor]:
        (sigmoid, tanh, cell_tanh), peepholes, gains, biases = parts[:3], parts[3:7], parts[7:11], parts[11:]
        from_x, from_h = sums.split(cells, -1), _dot(centre_output(h), recurrent).split(cells, -1)

        def gate(g: int, c: Tensor) -> Tensor:
            total = _saturated(from_x[g - coupled] + from_output[g](from_h[g - coupled]))
            total = _saturated(total + from_cell[g](c * peepholes[g])) if g in from_cell else total
            total = _normalized(total, gains[g], biases[g], *norms[g]) if normed else total
            return _look_up(tanh if g == 2 else sigmoid, total)

        c = c.long()
        forget = gate(1, c)
        added = fixed_point.shift_right((32767 - forget if coupled else gate(0, c)) * gate(2, c), 15 + cell_bits)
        c = _saturated(fixed_point.shift_right(forget * c, 15) + added)
        c = c.clamp(-cell_clip, cell_clip) if cell_clip else c
        values = to_hidden(gate(3, c) * _look_up(cell_tanh, c))
        if not projected:
            return (values + hidden_zero).clamp(-128, 127).char(), c.short()
        # LiteRT subtracts the hidden zero point here and adds it back in the projection's bias.
        sums = _dot((values - hidden_zero).clamp(-128, 127) + hidden_zero, projection)
        h = (projected(sums if offset is None else sums + offset) + output_zero).clamp(-128, 127)
        return (h.clamp(-output_clip, output_clip) if output_clip else h).char(), c.short()

    sums = op.apply(project_input, op[0], _weights_as_floats(op, weights.of_gates(weights.from_input)), *weights.biases)
    recurrent = _weights_as_floats(op, weights.of_gates(weights.from_output))
    projection = weights.projection and _weights_as_floats(op, [weights.projection])
    parts = *_activation_tables(op, cell_bits), *weights.from_cell, *weights.norms, *weights.biases
    return recur(op, step, sums, {18: outputs, 19: cells}, recurrent, projection, weights.projection_bias, *parts)


@lowers("LSTM", on={DType.UINT8}, quantized=True)
def basic_lstm(op: Op) -> list[Value]:
    """The oldest quantised LSTM, in which every scale but the weights' is fixed."""
    require(op.options["kernel_type"] == LstmKernel.BASIC, "only the basic kernel takes uint8")
    require(scale_of(op[4].spec) == 2**-11, f"the cell's scale is {scale_of(op[4].spec)}")
    multiplier, shift = fixed_point.scalar_multiplier(4096 * scale_of(op[3].spec))

    # This operator has no reference kernel, and the matrix library rounds the ties of its shift upwards.
    def rescale(sums: Tensor) -> Tensor:
        return (fixed_point.high_mul(sums << max(shift, 0), multiplier) + (1 << max(-shift, 0) >> 1)) >> max(-shift, 0)

    def product(a: Tensor, b: Tensor) -> Tensor:
        return fixed_point.high_mul(a, b, 16)

    def step(
        x: Tensor, h: Tensor, rows: Tensor, bias: Tensor, c: Tensor, sigmoid: Tensor, tanh: Tensor
    ) -> list[Tensor]:
        concatenated = torch.cat([x, h], -1)
        totals = _saturated(rescale(_dot(concatenated.long() - 128, rows) + bias))
        input_gate, candidate, forget_gate, output_gate = totals.chunk(4, -1)
        added = fixed_point.shift_right(product(_look_up(sigmoid, input_gate), _look_up(tanh, candidate)), 4)
        c = _saturated(added + product(_look_up(sigmoid, forget_gate), c.long()))
        values = fixed_point.shift_right(product(_look_up(sigmoid, output_gate), _look_up(tanh, _saturated(2 * c))), 8)
        return [(values.clamp(-128, 127) + 128).byte(), c.short(), concatenated, totals.short()]

    rows = _weights_as_floats(op, [op[2]], zero_point_of(op[2].spec))
    results = op.apply_many(step, op[0], op[1], rows, op[3], op[4], *_activation_tables(op, 3)[:2])
    update_state(op, 1, results[0])
    update_state(op, 4, results[1])
    return results
