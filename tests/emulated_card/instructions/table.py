"""The table of instructions. A pattern must match a whole opcode, so that no modifier can go unnoticed."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from tests.emulated_card.errors import Fault, Unsupported
from tests.emulated_card.operands import reader, writer

INTEGER = "[su](?:16|32|64)"
BITS = "b(?:16|32|64)"
FLOAT = "f(?:16|32|64)"


class _Row(NamedTuple):
    pattern: re.Pattern
    decoder: Callable
    is_collective: bool


_TABLE = []


def decodes(pattern, collective=False):
    """Register a decoder, which takes the operands and the pattern's named groups, and returns a step.

    A step is a function of the threads and a mask. A `collective` one is taken by whole warps, once they have met.
    """

    def register(decoder):
        _TABLE.append(_Row(re.compile(pattern), decoder, collective))
        return decoder

    return register


def computes(pattern, signature):
    """Register a function from each thread's sources to its result.

    The signature gives their types, as in "pred <- t t". A word is a type, a named group of the pattern, or `wide` for
    twice the group `t`. The function's keyword-only parameters get the groups that they name.
    """

    def register(function):
        decodes(pattern)(partial(_elementwise, function, signature.replace("<-", "").split()))
        return function

    return register


def _elementwise(function, signature, *operands, **groups):
    if len(operands) != len(signature):
        raise Unsupported(f"{len(signature)} operands were expected")
    types = [_doubled(groups["t"]) if word == "wide" else groups.get(word, word) for word in signature]
    if names := _keywords(function):
        function = partial(function, **{name: groups[name] for name in names})
    write, reads = writer(operands[0], types[0]), list(map(reader, operands[1:], types[1:]))
    return lambda threads, mask: write(threads, function(*[read(threads) for read in reads]), mask)


def _doubled(type_):
    return f"{type_[0]}{2 * int(type_[1:])}"


@cache
def _keywords(function):
    code = getattr(function, "__code__", None)
    return code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount] if code else ()


@cache
def _look_up(opcode):
    for row in _TABLE:
        if match := row.pattern.fullmatch(opcode):
            return row, match.groupdict()
    return None, None


def is_collective(opcode):
    row, _ = _look_up(opcode)
    return bool(row and row.is_collective)


def decode(instruction):
    row, groups = _look_up(instruction.opcode)
    try:
        if row is None:
            raise Unsupported("unknown instruction or modifier")
        step = row.decoder(*instruction.operands, **groups)
    except Unsupported as error:
        raise Unsupported(f"{error}, at `{instruction.text[:120]}`") from error
    return partial(_in_whole_warps, step) if row.is_collective else step


def _in_whole_warps(step, threads, mask):
    if mask is not None:
        lanes = threads.by_warp(mask)
        if (lanes.any(1) != lanes.all(1)).any():
            raise Fault("only a part of a warp takes part")
    step(threads, mask)
