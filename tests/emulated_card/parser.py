"""Reading the text of one PTX kernel into instructions whose names are resolved."""

import re
from collections import ChainMap
from dataclasses import dataclass, field

import numpy as np

from tests.emulated_card.errors import Unsupported
from tests.emulated_card.memory import PARAMETER_STRIDE, SHARED_START

SPECIAL_REGISTERS = (
    "%tid.x",
    "%ntid.x",
    "%laneid",
    *(f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz"),
)
_NO_CODE = re.compile(r"//.*|^\s*\.(loc|pragma)\b.*", re.MULTILINE)
_ENTRY = re.compile(r"\.entry\s+(?P<name>\w+)\s*\((?P<parameters>[^)]*)\)[^{]*")
_PARAMETER = re.compile(r"\s*\.param\s+\.[subf](?P<bits>\d+)\s[^\[]*?(?P<name>\w+)\s*")
_SHARED = re.compile(r"\.extern\s+\.shared\s[^;]*?(\w+)\[\]")
_STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[$\w]+):|(?P<text>[^;]*);)")
_DECLARATION = re.compile(r"\.reg\s*\.(?:pred|[subf](?P<bits>\d+)(?P<pair>x2)?)\s+(?P<names>.*)", re.DOTALL)
_INSTRUCTION = re.compile(r"(?:@(?P<negated>!?)(?P<guard>\S+)\s+)?(?P<opcode>[\w.:]+)(?P<operands>.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
_INTEGER = re.compile(r"(-?(?:0[xX][\da-fA-F]+|0[bB][01]+|0|[1-9]\d*))U?")


@dataclass(frozen=True, slots=True)
class Register:
    slot: int
    # 1 for a predicate.
    bits: int


@dataclass(frozen=True, slots=True)
class Address:
    base: Register | int
    offset: int


@dataclass(frozen=True, slots=True)
class Instruction:
    opcode: str
    # Each is a register, an address, a number, a list for a vector, None for the sink `_`, or a label's name.
    operands: list
    guard: Register | None
    is_negated: bool
    text: str

    def registers(self):
        for operand in self.guard, *self.operands:
            for part in operand if isinstance(operand, list) else [operand]:
                if isinstance(used := part.base if isinstance(part, Address) else part, Register):
                    yield used


@dataclass
class Kernel:
    name: str
    registers: list[Register] = field(default_factory=list)
    # Those that a launch fills, by name.
    special: dict[str, Register] = field(default_factory=dict)
    parameter_bytes: list[int] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    # The position of the instruction that follows each label.
    labels: dict[str, int] = field(default_factory=dict)


def parse(ptx):
    return _Parser(_NO_CODE.sub("", ptx)).kernel


def _matched(pattern, text):
    if not (match := pattern.fullmatch(text)):
        raise Unsupported(f"cannot read {text.strip()!r}")
    return match


class _Parser:
    def __init__(self, ptx):
        entry = _ENTRY.search(ptx)
        self.kernel = kernel = Kernel(entry["name"])
        # The name of a variable or of a parameter stands for its address.
        self.scope = ChainMap(dict.fromkeys(_SHARED.findall(ptx, 0, entry.start()), SHARED_START))
        kernel.special = {name: self._declare(name, 32) for name in SPECIAL_REGISTERS}
        for text in filter(str.strip, entry["parameters"].split(",")):
            parameter = _matched(_PARAMETER, text)
            self.scope[parameter["name"]] = PARAMETER_STRIDE * len(kernel.parameter_bytes)
            kernel.parameter_bytes.append(int(parameter["bits"]) // 8)
        for statement in _STATEMENT.finditer(ptx, entry.end()):
            self._read(**statement.groupdict())
            if len(self.scope.maps) == 1:
                break

    def _declare(self, name, bits):
        self.scope[name] = register = Register(len(self.kernel.registers), bits)
        self.kernel.registers.append(register)
        return register

    def _read(self, brace, label, text):
        if brace:
            self.scope = self.scope.new_child() if brace == "{" else self.scope.parents
        elif label in self.kernel.labels:
            raise Unsupported(f"the label {label} is defined twice")
        elif label:
            self.kernel.labels[label] = len(self.kernel.instructions)
        elif text.startswith("."):
            self._read_declaration(**_matched(_DECLARATION, text).groupdict())
        elif text:
            self._read_instruction(text, **_matched(_INSTRUCTION, text).groupdict())

    def _read_declaration(self, bits, pair, names):
        width = int(bits or 1) * (2 if pair else 1)
        for name, count in re.findall(r"([%$\w]+)(?:<(\d+)>)?", names):
            for suffix in range(int(count)) if count else [""]:
                self._declare(f"{name}{suffix}", width)

    def _read_instruction(self, text, negated, guard, opcode, operands):
        words = _OPERAND.findall(operands)
        instruction = Instruction(
            opcode=opcode,
            operands=words if opcode.startswith("bra") else [self._operand(word) for word in words],
            guard=guard and self._operand(guard),
            is_negated=bool(negated),
            text=text,
        )
        self.kernel.instructions.append(instruction)

    def _operand(self, word):
        for names in self.scope.maps:
            if word in names:
                return names[word]
        if word[0] == "{":
            return [self._operand(part.strip()) for part in word[1:-1].split(",")]
        if word[0] == "[":
            base, _, offset = "".join(word[1:-1].split()).partition("+")
            return Address(self._operand(base), self._operand(offset or "0"))
        if word[:2] in ("0f", "0d"):
            return np.frombuffer(bytes.fromhex(word[2:]), ">f4" if word[1] == "f" else ">f8")[0]
        return None if word == "_" else int(_matched(_INTEGER, word)[1], 0)
