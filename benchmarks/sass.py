"""How many SASS instructions a thread executes, found by following the binary's own branches.

Loop counters and the program's number are integers that are known without any data. This computes those, and takes
every other register as unknown.
"""

import operator
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import takewhile, zip_longest

import numpy as np

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@(\S+)\s+)?([A-Z0-9_.a-z]+)\s*([^;]*);")
_REGISTER = re.compile(r"U?[RP]\d+")
_PREDICATE = re.compile(r"U?P(\d+|T)")
_CONSTANTS = {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": 1, "UPT": 1}
_COMPARISONS = {name.upper(): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_WORD = 0xFFFFFFFF
_MAX_EXECUTED = 10_000_000
# None, or no entry, stands for a value that is not known.
Registers = dict[str, int | None]


class UnknownBranch(Exception):
    """A loop whose number of turns depends on the data."""


@dataclass(frozen=True, slots=True)
class Instruction:
    guard: str
    name: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]


@cache
def parse(sass: str) -> list[Instruction]:
    """The instructions in the output of `cuobjdump -sass`. Each takes 16 bytes."""
    code = []
    for _, guard, opcode, operands in _LINE.findall(sass):
        name, *modifiers = opcode.split(".")
        fields = tuple(field.strip().removesuffix(".reuse") for field in operands.split(","))
        if name == "HFMA2" and fields[1:3] == ("-RZ", "RZ") and not _REGISTER.search(fields[3]):
            # The assembler also sets a register to a constant in this way, given as two halves.
            halves = np.array([fields[4], fields[3]], np.float16)
            name, fields = "MOV", (fields[0], hex(halves.view(np.uint32).item()))
        code.append(Instruction(guard or "PT", name, tuple(modifiers), fields))
    return code


def executed(sass: str, program: int = 0) -> Counter[str]:
    """By opcode, the instructions that are issued for a thread of that program, also those with a false guard."""
    code, counts, position = parse(sass), Counter[str](), 0
    known = {"SR_CTAID.X": program, **_CONSTANTS}
    for _ in range(_MAX_EXECUTED):
        instruction = code[position]
        counts[instruction.name] += 1
        position += 1
        guard = _value(instruction.guard, known)
        if guard == 0:
            continue
        if instruction.name == "EXIT" and guard:
            return counts
        if instruction.name == "BRA":
            position = _after_branch(code, position, known)
        else:
            _execute(instruction, known, is_certain=guard is not None)
    raise UnknownBranch("The kernel does not end.")


def _after_branch(code: list[Instruction], following: int, known: Registers) -> int:
    branch = code[following - 1]
    *conditions, address = branch.operands
    target = int(address, 16) // 16
    values = [_value(condition, known) for condition in (branch.guard, *conditions)]
    if None not in values:
        return target if all(values) else following
    if target < following:
        raise UnknownBranch(f"The loop at {address} depends on unknown values.")
    # Only rare operands, such as a division's subnormal ones, call a routine. Any other block counts as executed.
    return target if any(skipped.name == "CALL" for skipped in code[following:target]) else following


def _value(operand: str, known: Registers) -> int | None:
    if operand.startswith(("-", "!", "~")):
        value = _value(operand[1:], known)
        return None if value is None else {"-": -value, "!": 1 - value, "~": ~value}[operand[0]] & _WORD
    return int(operand, 16) if operand.startswith("0x") else known.get(operand)


def _execute(instruction: Instruction, known: Registers, is_certain: bool) -> None:
    first, *rest = instruction.operands
    # A predicate is one of two results. A register may be followed by its carries.
    others = rest[:1] if _PREDICATE.fullmatch(first) else list(takewhile(_PREDICATE.fullmatch, rest[:2]))
    written = [*_filled(first, instruction), *others]
    sources = [_value(operand, known) for operand in rest[len(others) :]]
    is_known = is_certain and None not in sources
    results = _results(instruction.name.removeprefix("U"), instruction.modifiers, sources) if is_known else []
    if instruction.name in ("LOP3", "ULOP3") and others:
        # Its first result says whether its second is not 0.
        results = [int(result != 0) for result in results] + results
    for register, result in zip_longest(written, results[: len(written)]):
        if _REGISTER.fullmatch(register):
            known[register] = None if result is None else result & _WORD


def _filled(register: str, instruction: Instruction) -> list[str]:
    """The register, and those after it that a wide result also fills."""
    if not (match := re.fullmatch(r"(U?R)(\d+)", register)):
        return [register]
    words = {instruction.name, *instruction.modifiers}
    count = 4 if words & {"128", "4"} else 2 if words & {"64", "2", "WIDE", "CS2R"} else 1
    return [f"{match[1]}{int(match[2]) + i}" for i in range(count)]


def _results(name: str, modifiers: tuple[str, ...], sources: list[int]) -> list[int]:
    """The words that an integer instruction gives, or none for an instruction that no branch is expected to need."""
    typed = sources if "U32" in modifiers else [source - (source >> 31 << 32) for source in sources]
    match name, typed:
        case (("MOV" | "S2R" | "S2UR" | "R2UR"), [a]):
            return [a]
        case "CS2R", [0]:
            return [0, 0]
        case (("IADD3" | "VIADD"), _) if "64" not in modifiers:
            return [sum(sources), min(sum(sources) >> 32, 1)]
        case "IMAD", [a, b, 0] if {"HI", "WIDE"} & set(modifiers):
            return [a * b >> 32] if "HI" in modifiers else [a * b, a * b >> 32]
        case "IMAD", [a, b, *addends] if not {"HI", "WIDE"} & set(modifiers):
            return [a * b + sum(addends)]
        case "LOP3", [a, b, c, table, _]:
            return [sum(_bit_of(table, a >> bit, b >> bit, c >> bit) << bit for bit in range(32))]
        case "SEL", [a, b, condition]:
            return [a if condition else b]
        case "SHF", [_, count, high] if modifiers[0] == "R" and "HI" in modifiers:
            return [high >> count]
        case "SHF", [low, count, _] if modifiers[0] == "L" and "HI" not in modifiers:
            return [low << count]
        case "ISETP", [a, b, other, *low_words_hold] if "XOR" not in modifiers:
            holds = low_words_hold[0] if low_words_hold and a == b else _COMPARISONS[modifiers[0]](a, b)
            return [int(holds and other if "AND" in modifiers else holds or other)]
        case "PLOP3", [a, b, c, table, _]:
            return [_bit_of(table, a, b, c)]
    return []


def _bit_of(table: int, a: int, b: int, c: int) -> int:
    """A truth table's entry for the lowest bits of three values."""
    return table >> ((a & 1) << 2 | (b & 1) << 1 | c & 1) & 1
