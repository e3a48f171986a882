"""What `verify` and `fix` found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from litesplit.engine.options import Precision
from litesplit.engine.results.encoding import described
from litesplit.engine.results.partitions import PlanWarning, Summary


class Fp16Cause(StrEnum):
    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"
    ROUNDING = "rounding"


@dataclass(frozen=True, slots=True)
class WrongNode:
    subgraph: int
    index: int
    op: str
    error: float | None = field(metadata=described("Of the wrong tensor at this node. Null if it is not finite."))
    reproduced_by: Sequence[int] | None = field(
        metadata=described("The nodes, ending in this one, that are wrong by themselves. Null if it takes many.")
    )
    cause: Fp16Cause | None = field(default=None, metadata=described("Null where it is as wrong in float32."))


@dataclass(frozen=True, slots=True)
class OutputCheck:
    signature: str
    name: str
    error: float | None = field(metadata=described("On its worst sample. Null if it is not finite."))
    tolerance: float
    agrees: bool
    problem: str | None = field(default=None, metadata=described("Why it is neither right nor wrong, but unverified."))
    top_choice: float | None = field(
        default=None, metadata=described("For logits and scores: the share of rows whose best entry is the CPU's.")
    )


class AcceleratorVerdict(StrEnum):
    AGREES = "agrees"
    WRONG = "wrong"
    # It does not compile, or crashes, or WebGPU rejects some of its work.
    FAILS = "fails"
    # Nothing shows it to be right or wrong.
    UNVERIFIED = "unverified"


FAULTY = (AcceleratorVerdict.WRONG, AcceleratorVerdict.FAILS)


@dataclass(frozen=True, slots=True)
class PrecisionVerdict:
    precision: Precision
    verdict: AcceleratorVerdict
    error: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Verification:
    """What LiteRT's real GPU accelerator does with a model."""

    verdict: AcceleratorVerdict = AcceleratorVerdict.UNVERIFIED
    compiles: bool = False
    whole: bool = field(default=False, metadata=described("It compiles with the CPU ruled out."))
    agrees: bool = field(default=False, metadata=described("Every output was compared with the CPU's, and agrees."))
    error: float | None = field(
        default=None, metadata=described("Of the worst output. Null if none was compared, or it is not finite.")
    )
    problem: str | None = field(default=None, metadata=described("Why it fails, or is unverified."))
    driver: str | None = field(default=None, metadata=described("The Vulkan device."))
    first_wrong_node: WrongNode | None = None
    precision: Precision
    tolerance: float = field(metadata=described("What `error` was held to."))
    samples: int = 0
    outputs: Sequence[OutputCheck] = ()
    warnings: Sequence[PlanWarning] = field(
        default=(), metadata=described("Where it is wrong in fp16: each node whose values leave that range.")
    )
    tried: Sequence[PrecisionVerdict] = field(default=(), metadata=described("Each precision that ran, in order."))
    timed_out: bool = False
    note: str = "This is the accelerator's WebGPU build, and not your phone."


@dataclass(frozen=True, slots=True)
class AppliedRewrite:
    name: str
    subgraph: int
    nodes: Sequence[int] = field(metadata=described("Of the original file. None for a change to the whole model."))
    why: str


@dataclass(frozen=True, slots=True)
class LeftOutRewrite:
    name: str
    reason: str = field(metadata=described("The check that failed with it."))


@dataclass(frozen=True, slots=True)
class Leftover:
    subgraph: int
    index: int | None = field(metadata=described("Of a node in the fixed file."))
    op: str | None
    reason: str
    remedy: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class FixReport:
    target: str
    whole: bool = False
    right: bool = field(
        default=False,
        metadata=described("Every check ended, and no node is known to be wrong, or was seen to be, in fp16 either."),
    )
    problem: str | None = field(default=None, metadata=described("Why a check did not end, or showed nothing."))
    timed_out: bool = False
    before: Summary | None = field(default=None, metadata=described("Null if time ran out before it was known."))
    after: Summary | None = None
    error: float = field(default=0.0, metadata=described("The largest relative error against the original, in LiteRT."))
    verified_on_accelerator: bool | None = field(
        default=None,
        metadata=described("It agrees with the CPU there, in each precision asked for. Null if no run there ended."),
    )
    rewrites: Sequence[AppliedRewrite] = ()
    left: Sequence[Leftover] = field(default=(), metadata=described("What keeps it from being whole and right."))
    left_out: Sequence[LeftOutRewrite] = ()
    verifications: Sequence[Verification] = field(
        default=(), metadata=described("In float32 and, unless that is wrong or was alone asked for, in fp16.")
    )
    notes: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Fixed:
    """A fixed model's bytes, which are the original's if there are no rewrites."""

    content: bytes = field(repr=False)
    # The second file, where a tail was cut off.
    tail: bytes | None = field(repr=False)
    report: FixReport


def verification_totals(members: Sequence[Mapping[str, Any]]) -> dict[str, bool]:
    """What holds of a bundle as a whole, from the fields of each member's `Verification`."""
    return {name: all(fields[name] for fields in members) for name in ("compiles", "whole", "agrees")}
