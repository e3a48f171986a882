"""Float LSTM, RNN and SVDF. State comes in as an input, and its next value goes into `Op.updates`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from litesplit.engine.ops.common import Unary, activation
from litesplit.engine.ops.context import Op, Operand, Value, require
from litesplit.engine.ops.registry import Half, lowers
from litesplit.engine.ops.torch_dtypes import FLOAT
from litesplit.engine.tflite.schema import Activation, LstmKernel

Optional = Operand | None
_SQUASHING: dict[int, Unary] = {
    Activation.TANH: torch.tanh,
    Activation.SIGN_BIT: lambda x: x.signbit().to(x.dtype),
}


def squashing(op: Op) -> Unary:
    code = op.options["fused_activation_function"]
    return _SQUASHING.get(code) or (lambda x: activation(code)(x.clone()))


def over_time(
    step: Callable[..., Sequence[Tensor]], drive: Tensor, state: Sequence[Tensor], axis: int | None, backwards: bool
) -> list[Tensor]:
    """The first part of the state after each step along `axis`, then the last state. No axis means one step."""
    moments = [drive] if axis is None else drive.unbind(axis)
    outputs = []
    for moment in reversed(moments) if backwards else moments:
        state = step(moment, *state)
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


def keep(op: Op, position: int, state: Value) -> None:
    shape = op[position].shape
    if op[position].spec.is_variable:
        op.updates[position] = op.apply(lambda state: state.reshape(shape), state)


def stack_rows(op: Op, parts: Sequence[Optional]) -> Value | None:
    """Without an input gate, its parts are absent."""
    present = [part for part in parts if part]
    return op.prepare(lambda *rows: torch.cat(rows), *present) if present else None


@dataclass(frozen=True, slots=True)
class LstmWeights:
    """Each sequence holds the input, forget, cell and output gate's part, in that order."""

    from_input: Sequence[Optional]
    from_output: Sequence[Optional]
    from_cell: Sequence[Optional]
    biases: Sequence[Optional]
    norms: Sequence[Optional]
    projection: Optional
    projection_bias: Optional

    @classmethod
    def at(cls, op: Op, first: int, norms: int | None = None) -> "LstmWeights":
        def four(start: int) -> list[Optional]:
            return [op.optional(position) for position in range(start, start + 4)]

        to_input, to_forget, to_output = four(first + 8)[:3]
        require(all(four(first)[1:] + four(first + 4)[1:] + four(first + 11)[1:]), "a gate's weights are missing")
        return cls(
            four(first),
            four(first + 4),
            [to_input, to_forget, None, to_output],
            four(first + 11),
            four(norms) if norms else [None] * 4,
            op.optional(first + 15),
            op.optional(first + 16),
        )

    @property
    def is_coupled(self) -> bool:
        return self.from_input[0] is None

    def of_gates(self, parts: Sequence[Optional]) -> Sequence[Optional]:
        return parts[self.is_coupled :]

    def sizes(self) -> tuple[int, int]:
        """The lengths of the output and of the cell."""
        assert self.from_output[3]
        cells = self.from_output[3].shape[0]
        return self.projection.shape[0] if self.projection else cells, cells


def _lstm(op: Op, x: Value, weights: LstmWeights, state: int, backwards: bool, extra: Value | None = None) -> Value:
    squash, axis, coupled, normed = squashing(op), time_axis(op), weights.is_coupled, bool(weights.norms[1])
    cell_clip, output_clip, (outputs, cells) = op.options["cell_clip"], op.options["proj_clip"], weights.sizes()
    bias = stack_rows(op, weights.of_gates(weights.biases))
    drive = op.apply(
        functional.linear, x, stack_rows(op, weights.of_gates(weights.from_input)), None if normed else bias
    )
    drive = op.apply(torch.add, drive, extra) if extra else drive
    is_diagonal = op.options.get("diagonal_recurrent_tensors")

    def run(
        drive: Tensor,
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

        def step(moment: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
            totals = moment + (h.repeat(1, 4 - coupled) * recurrent if is_diagonal else functional.linear(h, recurrent))
            *admit, forget, candidate, emit = totals.split(cells, -1)
            keeps = gate(1, forget, c).sigmoid()
            c = keeps * c + (1 - keeps if coupled else gate(0, admit[0], c).sigmoid()) * squash(gate(2, candidate, c))
            c = c.clamp(-cell_clip, cell_clip) if cell_clip > 0 else c
            h = gate(3, emit, c).sigmoid() * squash(c)
            if projection is not None:
                h = functional.linear(h, projection, offset)
                h = h.clamp(-output_clip, output_clip) if output_clip > 0 else h
            return h, c

        return over_time(step, drive, (h, c), axis, backwards)

    batch = batch_of(x, axis)
    result, h, c = op.apply_many(
        run,
        drive,
        state_of(op, state, batch, outputs),
        state_of(op, state + 1, batch, cells),
        stack_rows(op, weights.of_gates(weights.from_output)),
        weights.projection,
        weights.projection_bias,
        *weights.from_cell,
        *weights.norms,
        *(weights.biases if normed else ()),
    )
    keep(op, state, h)
    keep(op, state + 1, c)
    return result


@lowers("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", on=FLOAT, half=Half.WIDENS)
def lstm(op: Op) -> Value | list[Value]:
    if op.options.get("kernel_type") == LstmKernel.BASIC:
        return _basic_lstm(op)
    weights = LstmWeights.at(op, 1, norms=20)
    return _lstm(op, op[0].value, weights, 18, backwards=False)


def _basic_lstm(op: Op) -> list[Value]:
    def step(x: Tensor, h: Tensor, weights: Tensor, bias: Tensor, c: Tensor) -> list[Tensor]:
        joined = torch.cat([x, h], -1)
        totals = functional.linear(joined, weights, bias)
        admit, candidate, forget, emit = totals.chunk(4, -1)
        c = admit.sigmoid() * candidate.tanh() + forget.sigmoid() * c
        return [emit.sigmoid() * c.tanh(), c, joined, totals]

    results = op.apply_many(step, *op.inputs)
    keep(op, 1, results[0])
    keep(op, 4, results[1])
    return results


def _both_ways(op: Op, forward: Value, backward: Value) -> list[Value]:
    return (
        [op.apply(lambda *halves: torch.cat(halves, -1), forward, backward)]
        if op.options["merge_outputs"]
        else [forward, backward]
    )


def _auxiliary(op: Op, position: int, weights: Sequence[Optional]) -> tuple[Value, Value | None]:
    """The backward input, and the auxiliary input's part of the gates. Without weights, it runs backward."""
    extra, stacked = op.optional(position), stack_rows(op, weights)
    if extra and stacked:
        return op[0].value, op.apply(functional.linear, extra, stacked)
    return (extra or op[0]).value, None


@lowers("BIDIRECTIONAL_SEQUENCE_LSTM", on=FLOAT, half=Half.WIDENS)
def bidirectional_lstm(op: Op) -> list[Value]:
    forward, backward = LstmWeights.at(op, 1), LstmWeights.at(op, 18)
    _, forward_extra = _auxiliary(op, 39, [op.optional(position) for position in range(40, 44)])
    x, backward_extra = _auxiliary(op, 39, [op.optional(position) for position in range(44, 48)])
    return _both_ways(
        op, _lstm(op, op[0].value, forward, 35, False, forward_extra), _lstm(op, x, backward, 37, True, backward_extra)
    )


def _rnn(op: Op, x: Value, first: int, backwards: bool, extra: Value | None = None) -> Value:
    squash, axis = squashing(op), time_axis(op)
    drive = op.apply(functional.linear, x, op[first], op[first + 2])
    drive = op.apply(torch.add, drive, extra) if extra else drive

    def run(drive: Tensor, h: Tensor, recurrent: Tensor) -> list[Tensor]:
        return over_time(
            lambda moment, h: [squash(moment + functional.linear(h, recurrent))], drive, [h], axis, backwards
        )

    result, h = op.apply_many(run, drive, state_of(op, first + 3, batch_of(x, axis), op[first].shape[0]), op[first + 1])
    keep(op, first + 3, h)
    return result


@lowers("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", on=FLOAT, half=Half.WIDENS)
def rnn(op: Op) -> Value:
    return _rnn(op, op[0].value, 1, backwards=False)


@lowers("BIDIRECTIONAL_SEQUENCE_RNN", on=FLOAT, half=Half.WIDENS)
def bidirectional_rnn(op: Op) -> list[Value]:
    (_, forward_extra), (x, backward_extra) = (_auxiliary(op, 9, [op.optional(position)]) for position in (10, 11))
    return _both_ways(op, _rnn(op, op[0].value, 1, False, forward_extra), _rnn(op, x, 5, True, backward_extra))


def svdf_sums(op: Op, features: Value) -> Value:
    """Push each filter's newest feature into its memory, and weigh the memories over time."""
    rank, (batch, filters), length = op.options["rank"], features.shape, op[2].shape[1]
    op.check(rank > 0 and filters % rank == 0, f"{filters} filters are no multiple of the rank {rank}")
    past = state_of(op, 4, batch, filters, length)
    memory = op.apply(lambda past, new: torch.cat([past[..., 1:], new[..., None].to(past.dtype)], -1), past, features)
    keep(op, 4, memory)

    def weigh(memory: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        products = (memory if memory.is_floating_point() else memory.long()) * weights
        sums = products.reshape(batch, filters // rank, rank * length).sum(-1)
        return sums if bias is None else sums + bias

    return op.apply(weigh, memory, op[2], op.optional(3))


@lowers("SVDF", on=FLOAT, half=Half.WIDENS)
def svdf(op: Op) -> Value:
    return op.apply(squashing(op), svdf_sums(op, op.apply(functional.linear, op[0], op[1])))
