"""What a model takes and gives, what ran it, and how it compares with LiteRT."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from litesplit.engine.options import Precision
from litesplit.engine.results.encoding import described, optional
from litesplit.errors import NotRunnable


@dataclass(frozen=True, slots=True)
class QuantizationInfo:
    scale: Sequence[float | None] = field(metadata=described("Null where the file holds no finite number."))
    zero_point: Sequence[int]
    axis: int


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    dtype: str = field(metadata=described("NumPy's name, or `string`."))
    shape: Sequence[int] = field(metadata=described("-1 stands for any length."))
    quantization: QuantizationInfo | None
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
class TimedPlan:
    """One plan that the target `auto` tried."""

    name: str
    delegated_nodes: int
    ms: float | None = field(metadata=described("The shortest time of one sample, or null if it was not timed."))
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
    candidates: Sequence[TimedPlan]

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Self:
        candidates = tuple(TimedPlan(**candidate) for candidate in plain["candidates"])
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
class OutputDifference:
    dtype: str
    shape: Sequence[int]
    relative_error: float | None = field(
        metadata=described("Null where the shapes differ, or only one side is finite.")
    )
    max_abs_error: float | None
    diverges: bool


@dataclass(frozen=True, slots=True)
class TensorDifference(OutputDifference):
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
    outputs: Mapping[str, OutputDifference]
    tensors: Sequence[TensorDifference]
    partitions: Sequence[PartitionRun]
    note: str | None = field(
        default=None, kw_only=True, metadata=described("Why tensors that differ do not count as diverging.")
    )
