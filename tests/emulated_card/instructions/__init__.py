"""The instructions that the card knows, by family, as NVIDIA's PTX ISA defines them."""

from tests.emulated_card.instructions import bits, conversions, floats, integers, moves, tensor_cores, warps
from tests.emulated_card.instructions.table import decode, is_collective

__all__ = ["bits", "conversions", "decode", "floats", "integers", "is_collective", "moves", "tensor_cores", "warps"]
