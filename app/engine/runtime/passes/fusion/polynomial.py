"""Polynomials in a tensor `x`, the means of `x` and of its square along the last axis, and one gate.

Converters spell a normalisation in many ways, and all of them multiply out to the same polynomial.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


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
            (Powers(*(m + n for m, n in zip(ours, theirs, strict=True))), a * b)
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
