"""What litesplit reports, as frozen data. Python callers get these objects, and the routes and commands their JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Literal, Self

import orjson

from litesplit.engine.partition.verdicts import Settings
from litesplit.engine.precision import Precision


def _described(description: str) -> dict[str, str]:
    """A field's metadata, which the OpenAPI document shows."""
    return {"description": description}


# The JSON leaves these out where they are None.
_OPTIONAL_FIELDS = frozenset({"note", "timings"})


def json_fields(result: Any) -> dict[str, Any]:
    """The result's own fields by name. Results within it stay as they are."""
    values = {name: getattr(result, name) for name in _field_names(result.__class__)}
    for name in _OPTIONAL_FIELDS:
        if values.get(name, ...) is None:
            del values[name]
    return values


@cache
def _field_names(kind: type) -> list[str]:
    return [each.name for each in fields(kind)]


def to_json(value: Any) -> bytes:
    """Of a result, or of lists and dictionaries that hold results. A number that is not finite becomes null."""
    return orjson.dumps(value, default=json_fields, option=orjson.OPT_PASSTHROUGH_DATACLASS)


def to_plain(value: Any) -> Any:
    """The same JSON, as dictionaries and lists."""
    return orjson.loads(to_json(value))


@dataclass(frozen=True, slots=True)
class Quantization:
    scale: Sequence[float | None] = field(metadata=_described("Null where the file holds no finite number."))
    zero_point: Sequence[int]
    axis: int


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    dtype: str = field(metadata=_described("NumPy's name, or `string`."))
    shape: Sequence[int] = field(metadata=_described("-1 stands for any length."))
    quantization: Quantization | None


@dataclass(frozen=True, slots=True)
class SignatureInfo:
    key: str
    subgraph: int
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]


@dataclass(frozen=True, slots=True)
class Description:
    runnable: bool
    problem: str | None
    signatures: Sequence[SignatureInfo]


@dataclass(frozen=True, slots=True)
class PartitionRun:
    """What really ran one partition."""

    backend: Literal["torch", "litert"]
    device: str
    tier: str = field(metadata=_described("`eager`, `graph` or `compiled`."))
    mapped: bool = field(metadata=_described("Several rows ran as one call."))
    nodes: int
    note: str | None = field(default=None, metadata=_described("Why it did not run as planned."))
    fused_nodes: int = field(default=0, metadata=_described("The file's nodes that litesplit's own kernels computed."))


@dataclass(frozen=True, slots=True)
class Candidate:
    """One plan that the target `auto` tried."""

    name: str
    delegated_nodes: int
    ms: float | None = field(metadata=_described("The median time of one sample, or null if it was not timed."))
    chosen: bool
    problem: str | None
    batched_ms: float | None = field(default=None, metadata=_described("On a GPU, that of each in a batch of 32."))
    torch_failed: bool = field(default=False, metadata=_described("The problem is a bug in litesplit."))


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
        metadata=_described("False where a phone would refuse the delegate for the main subgraph.")
    )
    nodes: int
    delegated_nodes: int
    delegated_partitions: int
    macs: int
    delegated_macs: int
    boundary_bytes: int = field(metadata=_described("What enters and leaves the delegated partitions on each run."))
    work_percent: float = field(
        metadata=_described("The delegated share of the work, and 0 where the delegate is refused.")
    )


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
    reason: str | None = field(metadata=_described("Why it is not delegated."))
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
    supported_partitions: int = field(metadata=_described("How many partitions would be delegated with no limit."))
    partitions: Sequence[PartitionReport]
    nodes: Sequence[NodeReport]
    tensors: Sequence[TensorReport]


@dataclass(frozen=True, slots=True)
class Overview:
    """What a report and advice have in common."""

    target: str
    settings: Settings
    warnings: Sequence[PlanWarning]
    summary: Summary
    timings: Sequence[Timing] | None = field(
        default=None, kw_only=True, metadata=_described("Only for the target `auto`.")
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
    reason: str = field(metadata=_described("Of the first of the nodes."))
    remedy: str | None
    nodes: Sequence[NodeReference]
    gain_percent: float
    after: Outcome
    work_percent_with_those_above: float = field(
        metadata=_described("Some causes pay only when they are mended together.")
    )


@dataclass(frozen=True, slots=True)
class Advice(Overview):
    """What to change in a model, with the largest gain first, and what each partition limit would delegate."""

    advice: Sequence[AdviceItem]
    limits: Sequence[LimitOutcome]


@dataclass(frozen=True, slots=True)
class Difference:
    dtype: str
    shape: Sequence[int]
    relative_error: float | None = field(
        metadata=_described("Null where the shapes differ, or only one side is finite.")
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
        metadata=_described("Optimised where a reference kernel is lacking.")
    )
    agrees: bool = field(metadata=_described("No output diverges."))
    first_divergence: TensorDifference | None
    outputs: Mapping[str, Difference]
    tensors: Sequence[TensorDifference]
    partitions: Sequence[PartitionRun]
