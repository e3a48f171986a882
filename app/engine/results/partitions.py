"""How a target splits a model, and what to change."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from litesplit.engine.options import PartitionSettings
from litesplit.engine.results.encoding import described, optional
from litesplit.engine.results.runs import (
    Timing,
)


@dataclass(frozen=True, slots=True)
class PlanWarning:
    code: str
    message: str
    subgraph: int
    node: int | None = None
    tensor: int | None = None
    kind: str | None = field(
        default=None, metadata=described("Warnings with one code and one kind say the same of different nodes.")
    )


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
    largest_buffer_bytes: int | None = field(
        default=None, metadata=optional("For a mobile target: the largest tensor on the GPU, in fp16.")
    )
    peak_gpu_bytes: int | None = field(
        default=None, metadata=optional("For a mobile target: the weights and the most live tensors there, in fp16.")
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
    settings: PartitionSettings
    warnings: Sequence[PlanWarning]
    summary: Summary
    timings: Sequence[Timing] | None = field(
        default=None, kw_only=True, metadata=optional("Only for the target `auto`.")
    )
    notes: Sequence[str] = field(default=(), kw_only=True, metadata=described("What the warnings cannot show."))


@dataclass(frozen=True, slots=True)
class Report(Overview):
    """How a target splits a model."""

    subgraphs: Sequence[SubgraphReport]


@dataclass(frozen=True, slots=True)
class SplitShare:
    work_percent: float
    delegated_nodes: int
    delegated_partitions: int
    boundary_bytes: int
    cpu_nodes: int


@dataclass(frozen=True, slots=True)
class LimitShare(SplitShare):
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
    after: SplitShare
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
    limits: Sequence[LimitShare]
