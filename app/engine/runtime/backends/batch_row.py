"""`Row`, one sample of a batch; `Segment`, which runs rows; and `Work`, the generator through which a run pauses."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, Final, Literal, Protocol

from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import Graph
from litesplit.errors import LitesplitError

# A generator that yields None wherever it would wait for the device, so that the caller can start the next batch, and
# `PAUSE` between two pieces of computing, where the caller may turn to other work or give this up.
PAUSE: Final = "pause"
# A pause in which nothing can be done but wait for another process, so any other work should go first.
WAIT: Final = "wait"
Pause = Literal["pause", "wait"] | None
Work = Iterator[Pause]
State = dict[Hashable, Any]


@dataclass(slots=True, eq=False)
class Row:
    values: dict[int, Array]
    # None for the model's initial state. Replaced, never changed, by a run that succeeds.
    state: State | None = None
    deadline: float = inf
    error: LitesplitError | None = None
    ran: list[PartitionRun] = field(default_factory=list)
    # Run to warm or to compare a model, so it waits for our own kernels, and does not vouch for them as a request does.
    is_trial: bool = False


class Segment(Protocol):
    piece: Graph

    def run(self, rows: Sequence[Row]) -> Work:
        """Add the piece's outputs to each row, or set its error."""


def complete(work: Work) -> None:
    for _ in work:
        pass


def node_count(piece: Graph) -> int:
    return len({node.origin for node in piece.nodes})
