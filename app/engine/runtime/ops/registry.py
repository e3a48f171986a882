"""Which function lowers which operator. A new operator needs only its function, in a module under `families`."""

import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

from litesplit.engine.runtime.ops import families
from litesplit.engine.runtime.ops.context import Op, Value
from litesplit.engine.runtime.ops.torch_dtypes import ANY
from litesplit.engine.tflite.custom_operators import KV_CACHE, OWN_KV_CACHE
from litesplit.engine.tflite.dtypes import DType

Lowering = Callable[[Op], Value | Sequence[Value]]


class Half(Enum):
    """How an operator treats float32 under the precision `fp16`."""

    # Only moves or converts data, and so takes it as it comes.
    MOVES = auto()
    # Casts its own operands, or reads bits that only look like floats.
    NEVER = auto()
    # Half, unless an operand is too wide for that.
    FOLLOWS = auto()
    # Half, as the GPU accumulates its products in float32.
    ALWAYS = auto()
    # Float32, and its result stays so until a convolution or a matrix product takes it.
    WIDENS = auto()


@dataclass(frozen=True, slots=True)
class LoweringVariant:
    """One lowering of an operator, and the operands that it is for."""

    lowering: Lowering
    # The types of input `by` that this variant is for.
    types: Set[DType]
    by: int | None
    quantized: bool
    half: Half

    @property
    def computes(self) -> bool:
        return self.half not in (Half.MOVES, Half.NEVER)


_VARIANTS: defaultdict[str, list[LoweringVariant]] = defaultdict(list)
# Operators that stay on LiteRT by choice, with the reason.
LEFT_TO_LITERT = {
    **dict.fromkeys(
        ("HASHTABLE", "HASHTABLE_FIND", "HASHTABLE_IMPORT", "HASHTABLE_LOOKUP", "HASHTABLE_SIZE"),
        "hash tables live on the host",
    ),
    **dict.fromkeys(
        ("MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"),
        "only LiteRT's generator gives LiteRT's random numbers",
    ),
    **dict.fromkeys(
        ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE"),
        "this state cannot be lifted into plain tensors",
    ),
    "LSH_PROJECTION": "it hashes the bytes of its input, which is work for the host",
    "SKIP_GRAM": "torch holds no strings",
    KV_CACHE: "where it writes depends on the order of its positions",
    OWN_KV_CACHE: "its cache lives inside the interpreter",
}


def lowers(
    *names: str, on: Set[DType] = ANY, by: int | None = 0, quantized: bool = False, half: Half = Half.MOVES
) -> Callable[[Lowering], Lowering]:
    """Register the decorated function as a variant of these operators.

    A quantised operand takes a `quantized` variant if there is one, and counts as raw integers if not.
    """

    def register(lowering: Lowering) -> Lowering:
        for name in names:
            _VARIANTS[name].append(LoweringVariant(lowering=lowering, types=on, by=by, quantized=quantized, half=half))
            _VARIANTS[name].sort(key=lambda variant: not variant.quantized)
        return lowering

    return register


@cache
def variants() -> dict[str, list[LoweringVariant]]:
    for module in pkgutil.walk_packages(families.__path__, f"{families.__name__}."):
        importlib.import_module(module.name)
    return dict(_VARIANTS)
