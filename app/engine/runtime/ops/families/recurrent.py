"""Float LSTM, RNN and SVDF. State comes in as an input, and its next value goes into `Op.updates`."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from litesplit.engine.runtime.ops.context import Arg, Kernel, Op, Operand, Value, require
from litesplit.engine.runtime.ops.registry import Half, lowers
from litesplit.engine.runtime.ops.routines.layers import Unary, activation
from litesplit.engine.runtime.ops.torch_dtypes import FLOAT
from litesplit.engine.tflite.schema import Activation, LstmKernel

_RECURRENT_ACTIVATIONS: dict[int, Unary] = {
    Activation.TANH: torch.tanh,
    Activation.SIGN_BIT: lambda x: x.signbit().to(x.dtype),
}


def recurrent_activation(op: Op) -> Unary:
    # Some of LiteRT's clips and activations here turn a NaN into a number.
    op.leave_nan_to_litert(op[0])
    activate = activation(op)
    return _RECURRENT_ACTIVATIONS.get(op.activation) or (lambda x: activate(x.clone()))


def recur(
    op: Op, step: Kernel, input_sums: Value, widths: dict[int, int], *weights: Arg, backwards: bool = False
) -> Value:
    """Run `step` along the time axis, or once if there is none, and return the state's first part after every step.

    `widths` has the position and the width of each part of the state. `step` takes one step's `input_sums`, those parts
    and the `weights`, and gives the next parts.
    """
    is_sequence = "time_major" in op.options and len(op[0].shape) != 2
    axis = int(not op.options["time_major"]) if is_sequence else None
    batch = input_sums.shape[1 if axis == 0 else 0]

    def scan(input_sums: Tensor, *tensors: Tensor) -> list[Tensor]:
        state, weights = tensors[: len(widths)], tensors[len(widths) :]
        steps = [input_sums] if axis is None else input_sums.unbind(axis)
        outputs = []
        for step_sums in reversed(steps) if backwards else steps:
            state = step(step_sums, *state, *weights)
            outputs.append(state[0])
        return [outputs[0] if axis is None else torch.stack(outputs[::-1] if backwards else outputs, axis), *state]

    first = [_state_of(op, position, batch, width) for position, width in widths.items()]
    result, *last = op.apply_many(scan, input_sums, *first, *weights)
    for position, part in zip(widths, last, strict=True):
        update_state(op, position, part)
    return result


def _state_of(op: Op, position: int, *shape: int) -> Value:
    state = op[position]
    op.check(prod(state.shape) == prod(shape), f"a state of {list(state.shape)} is not {list(shape)}")
    return op.apply(lambda state: state.reshape(shape), state)


def update_state(op: Op, position: int, state: Value) -> None:
    """Record the next value of the input at `position`, if it is a variable."""
    shape = op[position].shape
    if op[position].spec.is_variable:
        op.updates[position] = op.apply(lambda state: state.reshape(shape), state)


def _stacked(op: Op, parts: Sequence[Operand | None]) -> Value | None:
    """The parts that are present, concatenated, or None. An LSTM without an input gate lacks that gate's parts."""
    present = [part for part in parts if part]
    return op.prepare(lambda *rows: torch.cat(rows), *present) if present else None


def _four(op: Op, start: int) -> list[Operand | None]:
    return [op.optional(position) for position in range(start, start + 4)]


@dataclass(frozen=True, slots=True)
class LstmWeights:
    """An LSTM's weights. Each sequence holds the input, forget, cell and output gate's part, in that order."""

    from_input: Sequence[Operand | None]
    from_output: Sequence[Operand | None]
    from_cell: Sequence[Operand | None]
    biases: Sequence[Operand | None]
    norms: Sequence[Operand | None]
    projection: Operand | None
    projection_bias: Operand | None

    @classmethod
    def at(cls, op: Op, first: int, norms: int | None = None) -> "LstmWeights":
        to_input, to_forget, to_output = _four(op, first + 8)[:3]
        from_input, from_output, biases = (_four(op, first + offset) for offset in (0, 4, 11))
        require(all(from_input[1:] + from_output[1:] + biases[1:]), "a gate's weights are missing")
        return cls(
            from_input=from_input,
            from_output=from_output,
            from_cell=[to_input, to_forget, None, to_output],
            biases=biases,
            norms=_four(op, norms) if norms else [None] * 4,
            projection=op.optional(first + 15),
            projection_bias=op.optional(first + 16),
        )

    @property
    def is_coupled(self) -> bool:
        return self.from_input[0] is None

    def of_gates(self, parts: Sequence[Operand | None]) -> Sequence[Operand | None]:
        return parts[self.is_coupled :]

    def sizes(self) -> tuple[int, int]:
        """The lengths of the output and of the cell."""
        assert self.from_output[3]
        cells = self.from_output[3].shape[0]
        return self.projection.shape[0] if self.projection else cells, cells


def _input_sums(op: Op, weights: Arg, bias: Arg, backwards: bool, auxiliary: Operand | None, extra: Arg) -> Value:
    """What the inputs add to one direction's gates. Without `extra` weights, `auxiliary` is the backward input."""
    if auxiliary and extra:
        added = op.apply(functional.linear, auxiliary, extra)
        return op.apply(torch.add, op.apply(functional.linear, op[0], weights, bias), added)
    return op.apply(functional.linear, auxiliary if auxiliary and backwards else op[0], weights, bias)


def _lstm(op: Op, weights: LstmWeights, state: int, backwards: bool = False) -> Value:
    activate = recurrent_activation(op)
    coupled, normed = weights.is_coupled, bool(weights.norms[1])
    cell_clip, output_clip = op.options["cell_clip"], op.options["proj_clip"]
    outputs, cells = weights.sizes()
    is_diagonal = op.options.get("diagonal_recurrent_tensors")

    def step(
        sums: Tensor, h: Tensor, c: Tensor, recurrent: Tensor, projection: Tensor | None, *parts: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        offset, peepholes, gains, biases = parts[0], parts[1:5], parts[5:9], parts[9:]

        def gate(index: int, total: Tensor, cell: Tensor) -> Tensor:
            peephole = peepholes[index]
            total = total if peephole is None else total + peephole * cell
            return functional.layer_norm(total, (cells,), gains[index], biases[index], 1e-8) if normed else total

        totals = sums + (h.repeat(1, 4 - coupled) * recurrent if is_diagonal else functional.linear(h, recurrent))
        *input_gate, forget_gate, candidate, output_gate = totals.split(cells, -1)
        forget = gate(1, forget_gate, c).sigmoid()
        admit = 1 - forget if coupled else gate(0, input_gate[0], c).sigmoid()
        c = forget * c + admit * activate(gate(2, candidate, c))
        c = c.clamp(-cell_clip, cell_clip) if cell_clip > 0 else c
        h = gate(3, output_gate, c).sigmoid() * activate(c)
        if projection is not None:
            h = functional.linear(h, projection, offset)
            h = h.clamp(-output_clip, output_clip) if output_clip > 0 else h
        return h, c

    from_input, from_output, bias = (
        _stacked(op, weights.of_gates(parts)) for parts in (weights.from_input, weights.from_output, weights.biases)
    )
    from_auxiliary = _stacked(op, _four(op, 44 if backwards else 40))
    sums = _input_sums(op, from_input, None if normed else bias, backwards, op.optional(39), from_auxiliary)
    parts = weights.projection_bias, *weights.from_cell, *weights.norms, *(weights.biases if normed else ())
    widths = {state: outputs, state + 1: cells}
    return recur(op, step, sums, widths, from_output, weights.projection, *parts, backwards=backwards)


@lowers("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", on=FLOAT, half=Half.WIDENS)
def lstm(op: Op) -> Value | list[Value]:
    if op.options.get("kernel_type") == LstmKernel.BASIC:
        return _basic_lstm(op)
    return _lstm(op, LstmWeights.at(op, 1, norms=20), state=18)


def _basic_lstm(op: Op) -> list[Value]:
    def step(x: Tensor, h: Tensor, weights: Tensor, bias: Tensor, c: Tensor) -> list[Tensor]:
        concatenated = torch.cat([x, h], -1)
        totals = functional.linear(concatenated, weights, bias)
        input_gate, candidate, forget_gate, output_gate = totals.chunk(4, -1)
        c = input_gate.sigmoid() * candidate.tanh() + forget_gate.sigmoid() * c
        return [output_gate.sigmoid() * c.tanh(), c, concatenated, totals]

    results = op.apply_many(step, *op.inputs)
    update_state(op, 1, results[0])
    update_state(op, 4, results[1])
    return results


def _bidirectional_outputs(op: Op, *directions: Value) -> list[Value]:
    if op.options["merge_outputs"]:
        return op.apply_many(lambda *halves: torch.cat(halves, -1), *directions)
    return list(directions)


@lowers("BIDIRECTIONAL_SEQUENCE_LSTM", on=FLOAT, half=Half.WIDENS)
def bidirectional_lstm(op: Op) -> list[Value]:
    forward, backward = LstmWeights.at(op, 1), LstmWeights.at(op, 18)
    return _bidirectional_outputs(op, _lstm(op, forward, state=35), _lstm(op, backward, state=37, backwards=True))


def _rnn(op: Op, backwards: bool = False) -> Value:
    activate = recurrent_activation(op)
    first = 5 if backwards else 1

    def step(sums: Tensor, h: Tensor, recurrent: Tensor) -> list[Tensor]:
        return [activate(sums + functional.linear(h, recurrent))]

    sums = _input_sums(op, op[first], op[first + 2], backwards, op.optional(9), op.optional(11 if backwards else 10))
    return recur(op, step, sums, {first + 3: op[first].shape[0]}, op[first + 1], backwards=backwards)


@lowers("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", on=FLOAT, half=Half.WIDENS)
def rnn(op: Op) -> Value:
    return _rnn(op)


@lowers("BIDIRECTIONAL_SEQUENCE_RNN", on=FLOAT, half=Half.WIDENS)
def bidirectional_rnn(op: Op) -> list[Value]:
    return _bidirectional_outputs(op, _rnn(op), _rnn(op, backwards=True))


def svdf_sums(op: Op, features: Value) -> Value:
    """Push each filter's newest feature into its memory, and weigh the memories over time."""
    rank = op.options["rank"]
    batch, filters = features.shape
    length = op[2].shape[1]
    op.check(rank > 0 and filters % rank == 0, f"{filters} filters are no multiple of the rank {rank}")
    past = _state_of(op, 4, batch, filters, length)
    memory = op.apply(lambda past, new: torch.cat([past[..., 1:], new[..., None].to(past.dtype)], -1), past, features)
    update_state(op, 4, memory)

    def weigh(memory: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        products = (memory if memory.is_floating_point() else memory.long()) * weights
        sums = products.reshape(batch, filters // rank, rank * length).sum(-1)
        return sums if bias is None else sums + bias

    return op.apply(weigh, memory, op[2], op.optional(3))


@lowers("SVDF", on=FLOAT, half=Half.WIDENS)
def svdf(op: Op) -> Value:
    return op.apply(recurrent_activation(op), svdf_sums(op, op.apply(functional.linear, op[0], op[1])))
