"""A partition on torch that holds an NMS operator, which leaves some samples to LiteRT's priority queue."""

from collections.abc import Callable, Sequence
from functools import cache

from litesplit.engine.options import Precision
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.runtime.backends.batch_row import PAUSE, Row, Work
from litesplit.engine.runtime.backends.executable import Executable
from litesplit.engine.runtime.backends.torch.device import Device
from litesplit.engine.runtime.backends.torch.segment import TorchSegment
from litesplit.engine.runtime.backends.torch.tracing.weights import Weights
from litesplit.engine.runtime.ops.families.suppression import QueueDecides
from litesplit.engine.tflite.graph import Graph, TfliteModel


class SuppressionSegment(TorchSegment):
    """Runs such samples again with only that operator on LiteRT. Ties are too common to give it the whole network."""

    def __init__(
        self,
        model: TfliteModel,
        piece: Graph,
        precision: Precision,
        device: Device,
        weights: Weights,
        strict: bool,
        split: Callable[[], Executable],
    ) -> None:
        """`split` assembles the partition with its NMS operators on LiteRT."""
        super().__init__(model, piece, precision, device, weights, strict)
        self.split = cache(split)

    def run(self, rows: Sequence[Row]) -> Work:
        yield from super().run(rows)
        # Copies, since an executable drops the inputs that it has used, and a later partition may need them.
        copies = {
            row: Row(dict(row.values), deadline=row.deadline) for row in rows if isinstance(row.error, QueueDecides)
        }
        if not copies:
            return
        yield PAUSE
        yield from self.split().run(list(copies.values()))
        for row, copy in copies.items():
            note = f"A sample's boxes were picked on LiteRT, because {row.error}."
            row.error = copy.error
            if not copy.error:
                row.values.update((tensor, copy.values[tensor]) for tensor in self.piece.outputs)
                row.ran.append(PartitionRun("litert", "cpu", "eager", False, self.nodes, note))
