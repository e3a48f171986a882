"""What a target has against a node or a whole model: refusals, known faults and blockers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

from litesplit.engine.tflite.dtypes import Shape
from litesplit.engine.tflite.graph import TfliteModel


class Cause(StrEnum):
    OPERATOR = "operator"
    VERSION = "version"
    RANK = "rank"
    TYPE = "type"
    OPERANDS = "operands"
    QUANT_SETTING = "allow_quant_ops"
    NO_OPENCL = "opencl"
    FP16_WEIGHT = "fp16_weight"
    TARGET = "target"
    # Only in advice: the node computes from constants alone.
    CONSTANT = "constant"


@dataclass(frozen=True, slots=True)
class Refusal:
    cause: Cause
    # One sentence that quotes the offending value.
    reason: str
    # The operator, type or condition at fault. Advice groups refusals by it, as one change ends them all.
    subject: str = ""


# None where the target supports the node.
Verdict = Refusal | None


@dataclass(frozen=True, slots=True)
class NodeFault:
    """A claimed node, by its position, that a delegate is known not to build or to compute wrongly."""

    node: int
    # A clause about the node, which quotes the offending value.
    condition: str
    remedy: str
    # The stable name of a wrong answer.
    slug: str = ""


@dataclass(frozen=True, slots=True)
class WrongOutput:
    """An output of a graph that the runtime is known to leave unwritten."""

    tensor: int
    condition: str


@dataclass(frozen=True, slots=True)
class Blocker:
    """Something that makes a phone refuse the delegate for a subgraph, and for all after it."""

    code: str
    message: str
    remedy: str
    subgraph: int = 0
    node: int | None = None
    tensor: int | None = None


@dataclass(frozen=True, slots=True)
class DelegateCheck:
    # The shapes that LiteRT computes, by subgraph and tensor, where they differ from the stored ones.
    shapes: Mapping[tuple[int, int], Shape] = field(default_factory=dict)
    blockers: tuple[Blocker, ...] = ()
    # The check in `CompiledModel`, if that has placeholder kernels for custom nodes that the interpreter lacks.
    with_placeholders: "DelegateCheck | None" = None

    def as_prepared(self, model: TfliteModel) -> TfliteModel:
        """The model with the shapes that LiteRT computes, which are those that a delegate sees."""
        if not self.shapes:
            return model
        tensors = [list(graph.tensors) for graph in model.graphs]
        for (subgraph, index), shape in self.shapes.items():
            tensors[subgraph][index] = replace(tensors[subgraph][index], shape=shape)
        graphs = (replace(graph, tensors=tuple(own)) for graph, own in zip(model.graphs, tensors, strict=True))
        return replace(model, graphs=tuple(graphs))

    def admits_delegate(self, subgraph: int) -> bool:
        return all(subgraph < blocker.subgraph for blocker in self.blockers)
