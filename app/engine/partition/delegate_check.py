"""What preparing a model's CPU kernels reveals about delegation. `check_delegate` computes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from litesplit.engine.tflite.dtypes import Shape
from litesplit.engine.tflite.graph import TfliteModel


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
