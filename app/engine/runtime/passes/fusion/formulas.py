"""Recognising layer norm, RMS norm, GELU and SiLU, by following arithmetic as polynomials in earlier tensors.

Converters spell a normalisation in many ways, and all of them multiply out to the same polynomial.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from math import pi, prod, sqrt
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from litesplit.engine.options import Precision
from litesplit.engine.runtime.kernels.epilogue import Real
from litesplit.engine.runtime.ops.context import Op, Value
from litesplit.engine.runtime.ops.offers.floats import offer_real
from litesplit.engine.runtime.passes.fusion.lowered_node import LoweredNode, Rule, is_per_channel, is_scalar
from litesplit.engine.tflite.dtypes import Shape
from litesplit.engine.tflite.schema import RESHAPING, Activation


class Powers(NamedTuple):
    x: int = 0
    mean: int = 0
    mean_square: int = 0
    gate: int = 0


class Gate(NamedTuple):
    """The one non-polynomial factor of a formula, such as the tanh in GELU, named after the whole function."""

    function: str
    epsilon: float = 0


ONE, X = Powers(), Powers(x=1)
_MAX_TERMS = 8


class Inexpressible(Exception):
    """The result cannot be written as a `Polynomial`."""


@dataclass(frozen=True, slots=True)
class Polynomial:
    """A polynomial in a tensor `x`, the means of `x` and of its square along the last axis, and one gate."""

    # Each coefficient is a number, or a vector along the last axis.
    terms: Mapping[Powers, Any]
    gate: Gate | None = None

    @classmethod
    def of(cls, terms: Iterable[tuple[Powers, Any]], *gates: Gate | None) -> "Polynomial":
        sums: defaultdict[Powers, Any] = defaultdict(float)
        for powers, coefficient in terms:
            sums[powers] = sums[powers] + coefficient
        distinct = set(filter(None, gates))
        if len(distinct) > 1 or len(sums) > _MAX_TERMS:
            raise Inexpressible
        return cls({powers: total for powers, total in sums.items() if np.any(total)}, next(iter(distinct), None))

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.of([*self.terms.items(), *other.terms.items()], self.gate, other.gate)

    def __neg__(self) -> "Polynomial":
        return Polynomial({powers: -coefficient for powers, coefficient in self.terms.items()}, self.gate)

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + -other

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        products = (
            (Powers._make(map(operator.add, ours, theirs)), a * b)
            for ours, a in self.terms.items()
            for theirs, b in other.terms.items()
        )
        return Polynomial.of(products, self.gate, other.gate)

    def __truediv__(self, other: "Polynomial") -> "Polynomial":
        if len(other.terms) != 1:
            raise Inexpressible
        ((powers, coefficient),) = other.terms.items()
        if any(powers._replace(gate=0)) or not np.all(coefficient):
            raise Inexpressible
        return self * Polynomial({Powers(gate=-powers.gate): 1 / coefficient}, other.gate)

    def averaged(self) -> "Polynomial":
        """The mean along the last axis."""
        if self.gate or any(powers.x > 2 or np.ndim(coefficient) for powers, coefficient in self.terms.items()):
            raise Inexpressible
        return Polynomial.of(
            (Powers(0, powers.mean + (powers.x == 1), powers.mean_square + (powers.x == 2)), coefficient)
            for powers, coefficient in self.terms.items()
        )

    def matches(self, terms: Mapping[Powers, Any], ignoring: Powers | None = None) -> bool:
        """Whether the polynomial has just these terms, apart from `ignoring`, within a file's float32 rounding."""
        return self.terms.keys() - {ignoring} == terms.keys() and all(
            np.allclose(self.terms[powers], coefficient, rtol=5e-7, atol=0) for powers, coefficient in terms.items()
        )


def constant(coefficient: Any) -> Polynomial:
    return Polynomial({ONE: coefficient})


_MAX_BASES = 6
_GATE, _GATED_X, _GATED_MEAN = Powers(gate=1), Powers(x=1, gate=1), Powers(mean=1, gate=1)
_VARIANCES = {"layer_norm": {Powers(mean_square=1): 1, Powers(mean=2): -1}, "rms_norm": {Powers(mean_square=1): 1}}
_GELU_TANH_ARGUMENT = {X: sqrt(2 / pi), Powers(x=3): 0.044715 * sqrt(2 / pi)}
# Past this, a normalised value times its weight could leave half precision.
_LARGEST_HALF_WEIGHT = 256


@dataclass(frozen=True, slots=True)
class Formulas:
    """A fact: the value as a polynomial in each of some earlier values, its bases, keyed by their slots.

    The value has one element for each of the base's, or one for each of its rows, in the same order.
    """

    by_base: dict[int | None, tuple[Value, Polynomial]]


def _formulas(value: Value) -> dict[int | None, tuple[Value, Polynomial]]:
    if value.known:
        return {}
    earlier = value.fact(Formulas)
    return {**(earlier.by_base if earlier else {}), value.slot: (value, Polynomial({X: 1.0}))}


def _operand(value: Value, base: Value, result: Shape) -> Polynomial:
    """The operand as a polynomial in `base`. Raises `Inexpressible` unless broadcasting aligns it as assumed."""
    has_base_shape = prod(result) == prod(base.shape) and result[-1:] == base.shape[-1:]
    if is_scalar(value):
        return constant(value.tensor.item())
    if has_base_shape and is_per_channel(value, result):
        return constant(value.tensor.double().numpy().reshape(-1))
    by_row = has_base_shape and (1,) * (len(result) - len(value.shape)) + value.shape == (*result[:-1], 1)
    found = _formulas(value).get(base.slot)
    if found is None or not (prod(value.shape) == prod(result) or by_row):
        raise Inexpressible
    return found[1]


def _root(p: Polynomial, power: int) -> Polynomial:
    epsilon = p.terms.get(ONE, 0.0)
    for function, variance in _VARIANCES.items():
        if p.matches(variance, ignoring=ONE) and not np.ndim(epsilon) and epsilon > 0:
            return Polynomial({Powers(gate=power): 1.0}, Gate(function, float(epsilon)))
    raise Inexpressible


def _power(p: Polynomial, exponent: Polynomial) -> Polynomial:
    for count in 2, 3:
        if exponent.matches({ONE: count}):
            return reduce(operator.mul, [p] * count)
    for power in 1, -1:
        if exponent.matches({ONE: -power / 2}):
            return _root(p, power)
    raise Inexpressible


def _gate_of(function: str, argument: dict[Powers, float]) -> Callable[[Polynomial], Polynomial]:
    def gate(p: Polynomial) -> Polynomial:
        if not p.matches(argument):
            raise Inexpressible
        return Polynomial({_GATE: 1.0}, Gate(function))

    return gate


_UNARY: dict[str, Callable[[Polynomial], Polynomial]] = {
    **dict.fromkeys(RESHAPING, lambda p: p),
    "NEG": operator.neg,
    "SQUARE": lambda p: p * p,
    "RSQRT": lambda p: _root(p, 1),
    "SQRT": lambda p: _root(p, -1),
    "TANH": _gate_of("gelu", _GELU_TANH_ARGUMENT),
    "LOGISTIC": _gate_of("silu", {X: 1}),
}
_BINARY: dict[str, Callable[[Polynomial, Polynomial], Polynomial]] = {
    "ADD": operator.add,
    "SUB": operator.sub,
    "MUL": operator.mul,
    "DIV": operator.truediv,
    "POW": _power,
    "SQUARED_DIFFERENCE": lambda p, q: (p - q) * (p - q),
}


def _reduced(lowered: LoweredNode, base: Value) -> Polynomial:
    shape = lowered[0].shape
    axes = {axis % len(shape) for axis in lowered.op[1].ints() if shape and shape[axis] > 1}
    if axes != {len(shape) - 1} or prod(shape) != prod(base.shape) or shape[-1] != base.shape[-1]:
        raise Inexpressible
    mean = _formulas(lowered[0])[base.slot][1].averaged()
    return mean if lowered.op.node.op == "MEAN" else mean * constant(shape[-1])


def _evaluated(lowered: LoweredNode, values: Sequence[Value], base: Value) -> Polynomial:
    name = lowered.op.node.op
    if name in ("MEAN", "SUM"):
        return _reduced(lowered, base)
    operands = [_operand(value, base, lowered.result.shape) for value in values]
    p = _UNARY[name](*operands) if name in _UNARY else _BINARY[name](*operands)
    # Keras clips a variance at 0.
    if lowered.op.activation and not (lowered.op.activation == Activation.RELU and p.matches(_VARIANCES["layer_norm"])):
        raise Inexpressible
    return p


def _track_formulas(lowered: LoweredNode) -> Value | None:
    """Record the result's formulas, and return a fused value if one of them is a known function."""
    values = [lowered[0], lowered[1]] if lowered.op.node.op in _BINARY else [lowered[0]]
    bases = {slot or 0: base for value in values for slot, (base, _) in _formulas(value).items()}
    formulas: dict[int | None, tuple[Value, Polynomial]] = {}
    for slot in sorted(bases)[-_MAX_BASES:]:
        with suppress(Inexpressible):
            formulas[slot] = bases[slot].without_facts(), _evaluated(lowered, values, bases[slot])
    finished = () if lowered.op.node.op in RESHAPING else formulas.values()
    fused = next(filter(None, (_fused(lowered.op, base, p, lowered.result.shape) for base, p in finished)), None)
    (fused or lowered.result).add_fact(Formulas(formulas))
    return fused


def _fused(op: Op, x: Value, p: Polynomial, shape: Shape) -> Value | None:
    if not p.gate or _GATED_X not in p.terms or prod(shape) != prod(x.shape) or not prod(shape):
        return None
    weight = p.terms[_GATED_X]
    match p.gate.function:
        case "gelu" if p.matches({X: 0.5, _GATED_X: 0.5}):
            activated = op.apply(lambda x: functional.gelu(x, approximate="tanh").reshape(shape), x)
        case "silu" if p.matches({_GATED_X: 1}):
            activated = op.apply(lambda x: functional.silu(x).reshape(shape), x)
            if shape == x.shape:
                offer_real(op, activated, Real("SILU"), x)
        case "layer_norm" if p.matches({_GATED_X: weight, _GATED_MEAN: -weight}, ignoring=ONE):
            return _normalized(op, x, p, shape)
        case "rms_norm" if p.matches({_GATED_X: weight}):
            return _normalized(op, x, p, shape)
        case _:
            return None
    activated.needs_float32 = x.needs_float32
    return activated


def _normalized(op: Op, x: Value, p: Polynomial, shape: Shape) -> Value | None:
    """One layer norm or RMS norm step for `p`, or None if its weights are too large for half precision.

    Half-precision inputs are safe, as torch takes their statistics in float32.
    """
    assert p.gate
    function, epsilon = p.gate
    channels, dtype = x.shape[-1:], x.tensor.dtype
    coefficients = [np.broadcast_to(p.terms.get(powers, 0), channels) for powers in (_GATED_X, ONE)]
    is_half = op.precision is Precision.FP16
    if is_half and np.abs(coefficients).max() > _LARGEST_HALF_WEIGHT:
        return None
    weight, bias = (Value(torch.tensor(coefficient, dtype=dtype)) for coefficient in coefficients)
    result = torch.float16 if is_half else dtype

    def layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, channels, weight, bias, epsilon).reshape(shape).to(result)

    def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, channels, weight, epsilon).reshape(shape).to(result)

    return op.apply(layer_norm, x, weight, bias) if function == "layer_norm" else op.apply(rms_norm, x, weight)


RULES: dict[str, Rule] = dict.fromkeys((*_UNARY, *_BINARY, "MEAN", "SUM"), _track_formulas)
