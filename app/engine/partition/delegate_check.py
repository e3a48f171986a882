"""What preparing a model's CPU kernels reveals about delegation. `analysis.delegate_check` computes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from litesplit.engine.dtypes import Shape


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

    def admits_delegate(self, subgraph: int) -> bool:
        return all(subgraph < blocker.subgraph for blocker in self.blockers)
