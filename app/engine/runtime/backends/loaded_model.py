"""A model on a device: its initial state and weights, which all of its executables share."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from litesplit.engine.litert.kernel_sets import needs_reference, operators_of
from litesplit.engine.litert.normalize import normalize
from litesplit.engine.litert.workarounds import with_cleared_slots
from litesplit.engine.options import Precision
from litesplit.engine.partition.constants import RANDOM_OPS
from litesplit.engine.runtime.backends.batch import Batch, State
from litesplit.engine.runtime.backends.cutting import SegmentPlan, cut
from litesplit.engine.runtime.backends.executable import Executable, Segment, read_only
from litesplit.engine.runtime.backends.litert import (
    ExactFloatSegment,
    LiteRtSegment,
    RandomSegment,
    RewrittenSegment,
    StatefulSegment,
)
from litesplit.engine.runtime.backends.torch.device import Device
from litesplit.engine.runtime.backends.torch.program import Program
from litesplit.engine.runtime.backends.torch.segment import SuppressionSegment, TorchSegment
from litesplit.engine.runtime.backends.torch.support import Support
from litesplit.engine.runtime.backends.torch.tracing.recording import Weights
from litesplit.engine.runtime.ops.families.suppression import SUPPRESSIONS
from litesplit.engine.runtime.passes.state import Lifted, Unliftable, lift_state
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.graph import Graph, Signature, Tensor, TfliteModel
from litesplit.engine.tflite.origins import numbered


class LoadedModel:
    def __init__(self, model: TfliteModel, device: Device, threads: int = 1, floats_on_reference: bool = False) -> None:
        """With `floats_on_reference`, LiteRT computes floats on its reference kernels too, and not only integers."""
        model = numbered(model)
        self.file = model
        self.device = device
        self.threads = threads
        self.floats_on_reference = floats_on_reference
        self.signatures = {signature.key: signature for signature in model.entry_points}
        self.weights = Weights(device.torch_device)
        self.unliftable_because: str | None = None
        model = normalize(model)
        try:
            self.lifted = lift_state(model)
        except Unliftable as why:
            self.lifted, self.unliftable_because = Lifted(model, range(len(model.graphs))), str(why)
        self.support = Support(self.lifted.model)

    def assemble(
        self,
        signature: Signature,
        claimed: Sequence[int],
        precision: Precision,
        strict: bool = True,
        rewrites: bool = False,
    ) -> Executable:
        """The segments that run the nodes `claimed`, by their positions in the file, on torch and the rest on LiteRT.

        Unless `strict`, LiteRT answers where torch fails. `rewrites` lets it run a faster form, except under `exact`.
        """
        model, index = self.lifted.model, signature.subgraph
        if self.unliftable_because:
            segment = StatefulSegment(
                model=with_cleared_slots(model),
                signature=signature,
                exact=precision is Precision.EXACT,
                threads=self.threads,
                why=self.unliftable_because,
            )
            graph = replace(model.graphs[index], outputs=tuple(signature.outputs.values()))
            return Executable(graph, [segment])
        graph = self._entry_graph(index, tuple(signature.inputs.values()), tuple(signature.outputs.values()))
        wanted = set(claimed)
        verdicts = self.support.of_graph(index) if wanted else []
        lowerable = {position for position, verdict in enumerate(verdicts) if verdict is None}
        on_torch = {position for position in lowerable if graph.nodes[position].origin in wanted}
        declined = {
            n: verdict.reason
            for n, verdict in zip(graph.nodes, verdicts, strict=False)
            if verdict and n.origin in wanted
        }
        segments = []
        for piece in cut(graph, on_torch, lowerable, precision is Precision.EXACT):
            notes = (
                f"The target claims {node}, but {declined[node]}." for node in piece.graph.nodes if node in declined
            )
            noted = replace(piece, note=piece.note or next(notes, None))
            segments.append(self._segment(index, noted, precision, strict, rewrites))
        return Executable(
            graph=graph, segments=segments, slots=self.lifted.slots[index], initial_state=lambda: self.initial_state
        )

    def _entry_graph(self, index: int, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Graph:
        slots = self.lifted.slots[index]
        return replace(
            self.lifted.model.graphs[index],
            inputs=tuple(dict.fromkeys((*inputs, *(slot.before for slot in slots)))),
            outputs=tuple(dict.fromkeys((*outputs, *(slot.after for slot in slots)))),
        )

    def _segment(
        self, subgraph: int, piece: SegmentPlan, precision: Precision, strict: bool = True, rewrites: bool = False
    ) -> Segment:
        model, graph = self.lifted.model, piece.graph
        if piece.on_torch:
            program = Program(model=model, graph=graph, precision=precision, device=self.device, weights=self.weights)
            if SUPPRESSIONS.isdisjoint(operators_of(model, graph)):
                return TorchSegment(program, strict)
            return SuppressionSegment(
                program, strict, partial(self._split_at_suppressions, subgraph, graph, precision, strict)
            )
        # Outputs that no node writes are filled in by the executable, since LiteRT may not allocate them.
        written = {tensor for node in graph.nodes for tensor in node.outputs}
        outputs = tuple(tensor for tensor in graph.outputs if tensor in written or graph.tensors[tensor].is_variable)
        graph = replace(graph, outputs=outputs)
        is_exact = precision is Precision.EXACT
        reference = is_exact and needs_reference(model, graph, self.floats_on_reference)
        if not RANDOM_OPS.isdisjoint(operators_of(model, graph)):
            key = "random", subgraph, graph.nodes[-1].origin
            return RandomSegment(
                model=model, piece=graph, reference=reference, threads=self.threads, note=piece.note, key=key
            )
        if is_exact and not reference and needs_reference(model, graph, floats_too=True):
            return ExactFloatSegment(model=model, piece=graph, threads=self.threads, note=piece.note)
        if rewrites and not is_exact:
            return RewrittenSegment(model=model, piece=graph, threads=self.threads, note=piece.note)
        return LiteRtSegment(model=model, piece=graph, reference=reference, threads=self.threads, note=piece.note)

    def _split_at_suppressions(self, subgraph: int, graph: Graph, precision: Precision, strict: bool) -> Executable:
        """A torch partition with its NMS operators, and the nodes that call one, cut out for LiteRT."""
        on_torch = {
            position
            for position, node in enumerate(graph.nodes)
            if SUPPRESSIONS.isdisjoint(operators_of(self.lifted.model, replace(graph, nodes=(node,))))
        }
        pieces = cut(graph, on_torch, on_torch, precision is Precision.EXACT)
        return Executable(graph, [self._segment(subgraph, piece, precision, strict) for piece in pieces])

    @cached_property
    def initial_state(self) -> State:
        graphs = self.lifted.model.graphs
        state: State = {
            slot.key: _zeroed(graphs[index].tensors[slot.before])
            for index, slots in self.lifted.slots.items()
            for slot in slots
        }
        for index in self.lifted.initializers:
            graph = self._entry_graph(index, (), ())
            segments = [self._segment(index, SegmentPlan(False, graph), Precision.EXACT)] if graph.nodes else []
            state = Executable(graph, segments, self.lifted.slots[index]).run_one(Batch({}, state=state)).state or state
        return {key: read_only(value) for key, value in state.items()}


def _zeroed(tensor: Tensor) -> Array:
    zero = tensor.quantization.zero_point[0] if tensor.quantization and tensor.dtype is DType.INT8 else 0
    return np.full(tensor.shape, b"" if tensor.dtype is DType.STRING else zero, tensor.dtype.numpy)
