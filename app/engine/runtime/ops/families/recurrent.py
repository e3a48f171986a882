"""Float LSTM, RNN and SVDF. State comes in as an input, and its next value goes into `Op.updates`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from litesplit.engine.runtime.ops.context import Op, Operand, Value, require
from litesplit.engine.runtime.ops.registry import Half, lowers
from litesplit.engine.runtime.ops.routines.layers import Unary, activation
from litesplit.engine.runtime.ops.torch_dtypes import FLOAT
from litesplit.engine.tflite.schema import Activation, LstmKernel

OptionalOperand = Operand | None
_RECURRENT_ACTIVATIONS: dict[int, Unary] = {
    Activation.TANH: torch.tanh,
    Activation.SIGN_BIT: lambda x: x.signbit().to(x.dtype),
}


def recurrent_activation(op: Op) -> Unary:
    # Some of LiteRT's clips and activations here turn a NaN into a number.
    op.leave_nan_to_litert(op[0])
    activate = activation(op)
    return _RECURRENT_ACTIVATIONS.get(op.activation) or (lambda x: activate(x.clone()))


def scan(
    step: Callable[..., Sequence[Tensor]],
    input_sums: Tensor,
    state: Sequence[Tensor],
    axis: int | None,
    backwards: bool,
) -> list[Tensor]:
    """Run `step` along `axis`, or once if that is None.

    Returns the first part of the state after every step, stacked, and then each part of the last state.
    """
    steps = [input_sums] if axis is None else input_sums.unbind(axis)
    outputs = []
    for step_sums in reversed(steps) if backwards else steps:
        state = step(step_sums, *state)
        outputs.append(state[0])
    return [outputs[0] if axis is None else torch.stack(outputs[::-1] if backwards else outputs, axis), *state]


def time_axis(op: Op) -> int | None:
    return None if "time_major" not in op.options or len(op[0].shape) == 2 else int(not op.options["time_major"])


def batch_of(x: Operand | Value, axis: int | None) -> int:
    return x.shape[0 if axis is None else 1 - axis]


def state_of(op: Op, position: int, *shape: int) -> Value:
    state = op[position]
    op.check(
        state.value.tensor.numel() == torch.Size(shape).numel(), f"a state of {list(state.shape)} is not {list(shape)}"
    )
    return op.apply(lambda state: state.reshape(shape), state)


def update_state(op: Op, position: int, state: Value) -> None:
    """Record the next value of the input at `position`, if it is a variable."""
    shape = op[position].shape
    if op[position].spec.is_variable:
        op.updates[position] = op.apply(lambda state: state.reshape(shape), state)


def stack_rows(op: Op, parts: Sequence[OptionalOperand]) -> Value | None:
    """The parts that are present, concatenated, or None. An LSTM without an input gate lacks that gate's parts."""
    present = [part for part in parts if part]
    return op.prepare(lambda *rows: torch.cat(rows), *present) if present else None


@dataclass(frozen=True, slots=True)
class LstmWeights:
    """An LSTM's weights. Each sequence holds the input, forget, cell and output gate's part, in that order."""

    from_input: Sequence[OptionalOperand]
    from_output: Sequence[OptionalOperand]
    from_cell: Sequence[OptionalOperand]
    biases: Sequence[OptionalOperand]
    norms: Sequence[OptionalOperand]
    projection: OptionalOperand
    projection_bias: OptionalOperand

    @classmethod
    def at(cls, op: Op, first: int, norms: int | None = None) -> "LstmWeights":
        def four(start: int) -> list[OptionalOperand]:
            return [op.optional(position) for position in range(start, start + 4)]

        to_input, to_forget, to_output = four(first + 8)[:3]
        require(all(four(first)[1:] + four(first + 4)[1:] + four(first + 11)[1:]), "a gate's weights are missing")
        return cls(
            from_input=four(first),
            from_output=four(first + 4),
            from_cell=[to_input, to_forget, None, to_output],
            biases=four(first + 11),
            norms=four(norms) if norms else [None] * 4,
            projection=op.optional(first + 15),
            projection_bias=op.optional(first + 16),
        )

    @property
    def is_coupled(self) -> bool:
        return self.from_input[0] is None

    def of_gates(self, parts: Sequence[OptionalOperand]) -> Sequence[OptionalOperand]:
        return parts[self.is_coupled :]

    def sizes(self) -> tuple[int, int]:
        """The lengths of the output and of the cell."""
        assert self.from_output[3]
        cells = self.from_output[3].shape[0]
        return self.projection.shape[0] if self.projection else cells, cells


def _lstm(op: Op, x: Value, weights: LstmWeights, state: int, backwards: bool, auxiliary: Value | None = None) -> Value:
    activate, axis, coupled, normed = (
        recurrent_activation(op),
        time_axis(op),
        weights.is_coupled,
        bool(weights.norms[1]),
    )
    cell_clip, output_clip, (outputs, cells) = op.options["cell_clip"], op.options["proj_clip"], weights.sizes()
    bias = stack_rows(op, weights.of_gates(weights.biases))
    input_sums = op.apply(
        functional.linear, x, stack_rows(op, weights.of_gates(weights.from_input)), None if normed else bias
    )
    input_sums = op.apply(torch.add, input_sums, auxiliary) if auxiliary else input_sums
    is_diagonal = op.options.get("diagonal_recurrent_tensors")

    def run(
        input_sums: Tensor,
        h: Tensor,
        c: Tensor,
        recurrent: Tensor,
        projection: Tensor | None,
        offset: Tensor | None,
        *parts: Tensor | None,
    ) -> list[Tensor]:
        peepholes, gains, biases = parts[:4], parts[4:8], parts[8:]

        def gate(index: int, total: Tensor, cell: Tensor) -> Tensor:
            peephole = peepholes[index]
            total = total if peephole is None else total + peephole * cell
            return functional.layer_norm(total, (cells,), gains[index], biases[index], 1e-8) if normed else total

        def step(step_sums: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
            totals = step_sums + (
                h.repeat(1, 4 - coupled) * recurrent if is_diagonal else functional.linear(h, recurrent)
            )
            *input_gate, forget_gate, candidate, output_gate = totals.split(cells, -1)
            forget = gate(1, forget_gate, c).sigmoid()
            c = forget * c + (1 - forget if coupled else gate(0, input_gate[0], c).sigmoid()) * activate(
                gate(2, candidate, c)
            )
            c = c.clamp(-cell_clip, cell_clip) if cell_clip > 0 else c
            h = gate(3, output_gate, c).sigmoid() * activate(c)
            if projection is not None:
                h = functional.linear(h, projection, offset)
                h = h.clamp(-output_clip, output_clip) if output_clip > 0 else h
            return h, c

        return scan(step, input_sums, (h, c), axis, backwards)

    batch = batch_of(x, axis)
    result, h, c = op.apply_many(
        run,
        input_sums,
        state_of(op, state, batch, outputs),
        state_of(op, state + 1, batch, cells),
        stack_rows(op, weights.of_gates(weights.from_output)),
        weights.projection,
        weights.projection_bias,
        *weights.from_cell,
        *weights.norms,
        *(weights.biases if normed else ()),
    )
    update_state(op, state, h)
    update_state(op, state + 1, c)
    return result


@lowers("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", on=FLOAT, half=Half.WIDENS)
def lstm(op: Op) -> Value | list[Value]:
    if op.options.get("kernel_type") == LstmKernel.BASIC:
        return _basic_lstm(op)
    weights = LstmWeights.at(op, 1, norms=20)
    return _lstm(op, op[0].value, weights, 18, backwards=False)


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


def _bidirectional_outputs(op: Op, forward: Value, backward: Value) -> list[Value]:
    return (
        [op.apply(lambda *halves: torch.cat(halves, -1), forward, backward)]
        if op.options["merge_outputs"]
        else [forward, backward]
    )


def _auxiliary_input(op: Op, position: int, weights: Sequence[OptionalOperand]) -> tuple[Value, Value | None]:
    """The backward direction's input, and the auxiliary input's contribution to the gates.

    An auxiliary input without weights is itself the backward input.
    """
    auxiliary, stacked = op.optional(position), stack_rows(op, weights)
    if auxiliary and stacked:
        return op[0].value, op.apply(functional.linear, auxiliary, stacked)
    return (auxiliary or op[0]).value, None


@lowers("BIDIRECTIONAL_SEQUENCE_LSTM", on=FLOAT, half=Half.WIDENS)
def bidirectional_lstm(op: Op) -> list[Value]:
    forward, backward = LstmWeights.at(op, 1), LstmWeights.at(op, 18)
    _, forward_extra = _auxiliary_input(op, 39, [op.optional(position) for position in range(40, 44)])
    x, backward_extra = _auxiliary_input(op, 39, [op.optional(position) for position in range(44, 48)])
    return _bidirectional_outputs(
        op, _lstm(op, op[0].value, forward, 35, False, forward_extra), _lstm(op, x, backward, 37, True, backward_extra)
    )


def _rnn(op: Op, x: Value, first: int, backwards: bool, auxiliary: Value | None = None) -> Value:
    activate, axis = recurrent_activation(op), time_axis(op)
    input_sums = op.apply(functional.linear, x, op[first], op[first + 2])
    input_sums = op.apply(torch.add, input_sums, auxiliary) if auxiliary else input_sums

    def run(input_sums: Tensor, h: Tensor, recurrent: Tensor) -> list[Tensor]:
        return scan(
            lambda step_sums, h: [activate(step_sums + functional.linear(h, recurrent))],
            input_sums,
            [h],
            axis,
            backwards,
        )

    result, h = op.apply_many(
        run, input_sums, state_of(op, first + 3, batch_of(x, axis), op[first].shape[0]), op[first + 1]
    )
    update_state(op, first + 3, h)
    return result


@lowers("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", on=FLOAT, half=Half.WIDENS)
def rnn(op: Op) -> Value:
    return _rnn(op, op[0].value, 1, backwards=False)


@lowers("BIDIRECTIONAL_SEQUENCE_RNN", on=FLOAT, half=Half.WIDENS)
def bidirectional_rnn(op: Op) -> list[Value]:
    (_, forward_extra), (x, backward_extra) = (
        _auxiliary_input(op, 9, [op.optional(position)]) for position in (10, 11)
    )
    return _bidirectional_outputs(
        op, _rnn(op, op[0].value, 1, False, forward_extra), _rnn(op, x, 5, True, backward_extra)
    )


def svdf_sums(op: Op, features: Value) -> Value:
    """Push each filter's newest feature into its memory, and weigh the memories over time."""
    rank, (batch, filters), length = op.options["rank"], features.shape, op[2].shape[1]
    op.check(rank > 0 and filters % rank == 0, f"{filters} filters are no multiple of the rank {rank}")
    past = state_of(op, 4, batch, filters, length)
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
