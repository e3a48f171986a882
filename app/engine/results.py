"""What litesplit reports, as frozen data. Python callers get these objects, and the routes and commands their JSON."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from functools import cache
from typing import Any, Literal, Self

import orjson

from litesplit.engine.partition.verdicts import Settings
from litesplit.engine.precision import Precision
from litesplit.errors import NotRunnable


def described(description: str) -> dict[str, str]:
    """A field's metadata, which the OpenAPI document shows."""
    return {"description": description}


def optional(description: str) -> dict[str, Any]:
    """The metadata of a field that the JSON leaves out where it is None."""
    return {**described(description), "is_optional": True}


def json_fields(result: Any) -> dict[str, Any]:
    """The result's own fields by name. Results within it stay as they are."""
    values = {name: getattr(result, name) for name in _field_names(result.__class__)}
    for name in _optional_names(result.__class__):
        if values[name] is None:
            del values[name]
    return values


@cache
def _optional_names(kind: type) -> list[str]:
    return [each.name for each in fields(kind) if each.metadata.get("is_optional")]


@cache
def _field_names(kind: type) -> list[str]:
    return [each.name for each in fields(kind)]


def _encodable(value: Any) -> Any:
    return b64encode(value).decode() if isinstance(value, bytes) else json_fields(value)


def to_json(value: Any) -> bytes:
    """Of a result, or of lists and dictionaries that hold results. A number that is not finite becomes null."""
    return orjson.dumps(value, default=_encodable, option=orjson.OPT_PASSTHROUGH_DATACLASS)


def to_plain(value: Any) -> Any:
    """The same JSON, as dictionaries and lists."""
    return orjson.loads(to_json(value))


@dataclass(frozen=True, slots=True)
class Quantization:
    scale: Sequence[float | None] = field(metadata=described("Null where the file holds no finite number."))
    zero_point: Sequence[int]
    axis: int


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    dtype: str = field(metadata=described("NumPy's name, or `string`."))
    shape: Sequence[int] = field(metadata=described("-1 stands for any length."))
    quantization: Quantization | None
    any_rank: bool | None = field(
        default=None, metadata=optional("True for an input that takes any shape, whatever `shape` says.")
    )


@dataclass(frozen=True, slots=True)
class SignatureInfo:
    key: str
    subgraph: int
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    problem: str | None = field(default=None, metadata=optional("Why this signature cannot run."))


@dataclass(frozen=True, slots=True)
class Description:
    runnable: bool
    problem: str | None
    signatures: Sequence[SignatureInfo]
    # Whether a run can leave state behind for the next step of its sequence.
    stateful: bool = False

    def check_runnable(self, key: str | None) -> None:
        """Raises if no signature can run, or if the one of this key cannot."""
        if problem := self.problem or next((each.problem for each in self.signatures if each.key == key), None):
            raise NotRunnable(problem)


@dataclass(frozen=True, slots=True)
class PartitionRun:
    """What really ran one partition."""

    backend: Literal["torch", "litert"]
    device: str
    tier: str = field(metadata=described("`eager`, `graph` or `compiled`."))
    mapped: bool = field(metadata=described("Several rows ran as one call."))
    nodes: int
    note: str | None = field(default=None, metadata=optional("Why it did not run as planned."))
    fused_nodes: int = field(default=0, metadata=described("The file's nodes that litesplit's own kernels computed."))


@dataclass(frozen=True, slots=True)
class Candidate:
    """One plan that the target `auto` tried."""

    name: str
    delegated_nodes: int
    ms: float | None = field(metadata=described("The median time of one sample, or null if it was not timed."))
    chosen: bool
    problem: str | None
    batched_ms: float | None = field(default=None, metadata=described("On a GPU, that of each in a batch of 32."))
    torch_failed: bool = field(default=False, metadata=described("The problem is a bug in litesplit."))
    differs_grossly: bool = field(default=False, metadata=described("The problem is an answer that is far off."))


@dataclass(frozen=True, slots=True)
class Timing:
    """What the target `auto` measured for one signature."""

    signature: str
    subgraph: int
    precision: Precision
    device: str
    ops_to_replace: Sequence[int]
    candidates: Sequence[Candidate]

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Self:
        candidates = tuple(Candidate(**candidate) for candidate in plain["candidates"])
        typed = {"precision": Precision(plain["precision"]), "ops_to_replace": tuple(plain["ops_to_replace"])}
        return cls(**{**plain, **typed, "candidates": candidates})

    @property
    def torch_failure(self) -> str | None:
        return next((candidate.problem for candidate in self.candidates if candidate.torch_failed), None)

    @property
    def note(self) -> str | None:
        """What each reply says where a plan failed, or the backends were far apart."""
        worst = next((each for each in self.candidates if each.torch_failed or each.differs_grossly), None)
        return f"The target auto left out a plan, {worst.name}. {worst.problem}" if worst else None


@dataclass(frozen=True, slots=True)
class PlanWarning:
    code: str
    message: str
    subgraph: int
    node: int | None = None
    tensor: int | None = None


@dataclass(frozen=True, slots=True)
class Summary:
    delegate_applies: bool = field(
        metadata=described("False where a phone would refuse the delegate for the main subgraph.")
    )
    nodes: int
    delegated_nodes: int
    delegated_partitions: int
    macs: int
    delegated_macs: int
    boundary_bytes: int = field(metadata=described("What enters and leaves the delegated partitions on each run."))
    work_percent: float = field(
        metadata=described("The delegated share of the work, and 0 where the delegate is refused.")
    )
    whole: bool = field(metadata=described("The delegate applies, and no node is left to the CPU."))
    cpu_nodes: int = field(metadata=described("The nodes that run on the CPU: all, where the delegate is refused."))
    crossings: int = field(metadata=described("How often the computation moves between CPU and GPU in one run."))


@dataclass(frozen=True, slots=True)
class PartitionReport:
    delegated: bool
    nodes: Sequence[int]
    inputs: Sequence[int]
    outputs: Sequence[int]
    macs: int
    bytes: int
    boundary_bytes: int


@dataclass(frozen=True, slots=True)
class NodeReport:
    index: int
    op: str
    version: int
    inputs: Sequence[int]
    outputs: Sequence[int]
    supported: bool
    delegated: bool
    reason: str | None = field(metadata=described("Why it is not delegated."))
    macs: int
    bytes: int


@dataclass(frozen=True, slots=True)
class TensorReport:
    index: int
    name: str
    dtype: str
    shape: Sequence[int]
    constant: bool
    bhwc: Sequence[int] | None
    gpu_dtype: str


@dataclass(frozen=True, slots=True)
class SubgraphReport:
    index: int
    name: str
    delegate_applies: bool
    inputs: Sequence[int]
    outputs: Sequence[int]
    ops_to_replace: Sequence[int]
    supported_partitions: int = field(metadata=described("How many partitions would be delegated with no limit."))
    partitions: Sequence[PartitionReport]
    nodes: Sequence[NodeReport]
    tensors: Sequence[TensorReport]
    cpu_nodes: int = field(metadata=described("0 for a subgraph that only delegated nodes call, or that none does."))
    crossings: int


@dataclass(frozen=True, slots=True)
class Overview:
    """What a report and advice have in common."""

    target: str
    settings: Settings
    warnings: Sequence[PlanWarning]
    summary: Summary
    timings: Sequence[Timing] | None = field(
        default=None, kw_only=True, metadata=optional("Only for the target `auto`.")
    )


@dataclass(frozen=True, slots=True)
class Report(Overview):
    """How a target splits a model."""

    subgraphs: Sequence[SubgraphReport]


@dataclass(frozen=True, slots=True)
class Outcome:
    work_percent: float
    delegated_nodes: int
    delegated_partitions: int
    boundary_bytes: int
    cpu_nodes: int


@dataclass(frozen=True, slots=True)
class LimitOutcome(Outcome):
    max_delegated_partitions: int


@dataclass(frozen=True, slots=True)
class NodeReference:
    subgraph: int
    index: int
    op: str


@dataclass(frozen=True, slots=True)
class AdviceItem:
    cause: str
    message: str
    reason: str = field(metadata=described("Of the first of the nodes."))
    remedy: str | None
    nodes: Sequence[NodeReference]
    gain_percent: float
    after: Outcome
    work_percent_with_those_above: float = field(
        metadata=described("Some causes pay only when they are mended together.")
    )
    cpu_nodes_with_those_above: int = field(metadata=described("0 once the model is whole."))
    fixable: bool | None = field(
        default=None, metadata=described("Whether `fix` mends it with no flags. Null where that was not tried.")
    )


@dataclass(frozen=True, slots=True)
class Advice(Overview):
    """What to change on the way to a whole model, and what each partition limit would delegate."""

    advice: Sequence[AdviceItem]
    limits: Sequence[LimitOutcome]


@dataclass(frozen=True, slots=True)
class Difference:
    dtype: str
    shape: Sequence[int]
    relative_error: float | None = field(
        metadata=described("Null where the shapes differ, or only one side is finite.")
    )
    max_abs_error: float | None
    diverges: bool


@dataclass(frozen=True, slots=True)
class TensorDifference(Difference):
    index: int
    name: str
    node: int
    op: str


@dataclass(frozen=True, slots=True)
class Comparison:
    """One sample under a target and precision, against LiteRT's reference kernels."""

    target: str
    signature: str
    precision: Precision
    tolerance: float
    kernels: Literal["reference", "optimised"] = field(
        metadata=described("Optimised where a reference kernel is lacking.")
    )
    agrees: bool = field(metadata=described("No output diverges."))
    first_divergence: TensorDifference | None
    outputs: Mapping[str, Difference]
    tensors: Sequence[TensorDifference]
    partitions: Sequence[PartitionRun]
    note: str | None = field(
        default=None, kw_only=True, metadata=described("Why tensors that differ do not count as diverging.")
    )


@dataclass(frozen=True, slots=True)
class WrongNode:
    subgraph: int
    index: int
    op: str
    error: float | None = field(metadata=described("Of the wrong tensor at this node. Null if it is not finite."))
    reproduced_by: Sequence[int] | None = field(
        metadata=described("The nodes, ending in this one, that are wrong by themselves. Null if it takes many.")
    )


@dataclass(frozen=True, slots=True)
class OutputCheck:
    signature: str
    name: str
    error: float | None = field(metadata=described("On its worst sample. Null if it is not finite."))
    tolerance: float
    agrees: bool
    problem: str | None = field(default=None, metadata=described("Why it is neither right nor wrong, but unverified."))


class AcceleratorVerdict(StrEnum):
    AGREES = "agrees"
    WRONG = "wrong"
    # It does not compile, or crashes, or WebGPU rejects some of its work.
    FAILS = "fails"
    # Nothing shows it to be right or wrong.
    UNVERIFIED = "unverified"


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
        metadata=described("Every check ended, and no node is known to be wrong, or was seen to be in float32."),
    )
    problem: str | None = field(default=None, metadata=described("Why a check did not end, or showed nothing."))
    timed_out: bool = False
    before: Summary | None = field(default=None, metadata=described("Null if time ran out before it was known."))
    after: Summary | None = None
    error: float = field(default=0.0, metadata=described("The largest relative error against the original, in LiteRT."))
    verified_on_accelerator: bool | None = field(
        default=None,
        metadata=described("It agrees with the CPU there, in float32 and fp16. Null if no run there ended."),
    )
    rewrites: Sequence[AppliedRewrite] = ()
    left: Sequence[Leftover] = field(default=(), metadata=described("What keeps it from being whole and right."))
    left_out: Sequence[LeftOutRewrite] = ()
    verifications: Sequence[Verification] = field(
        default=(), metadata=described("In float32 and, if that agrees, in fp16.")
    )
    notes: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Fixed:
    """A fixed model's bytes, which are the original's if there are no rewrites."""

    content: bytes = field(repr=False)
    # The second file, where a tail was cut off.
    tail: bytes | None = field(repr=False)
    report: FixReport
