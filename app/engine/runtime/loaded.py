"""A model that is ready to run: its plans, their segments, and the weights that all of them share."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from app.engine.dtypes import Array, DType
from app.engine.graph import Graph, Model, Signature, Tensor
from app.engine.passes.normalize import normalize
from app.engine.passes.state import Lifted, Unliftable, lift_state
from app.engine.precision import Precision
from app.engine.requests import Choice
from app.engine.runtime.cutting import Piece, cut
from app.engine.runtime.device import Device
from app.engine.runtime.executable import Executable
from app.engine.runtime.litert_segment import LiteRtSegment, ResidentSegment
from app.engine.runtime.lru import Lru
from app.engine.runtime.rows import Row, Segment, State, complete
from app.engine.runtime.support import Support
from app.engine.runtime.targets import plan_for
from app.engine.runtime.torch_segment import TorchSegment
from app.engine.runtime.tracer import Weights

_CACHED_PLANS = 8


class LoadedModel:
    def __init__(self, model: Model, device: Device, threads: int = 1) -> None:
        self.file, self.device, self.threads = model, device, threads
        self.signatures = {signature.key: signature for signature in model.entry_points}
        self.input_shapes = {
            key: {name: model.graphs[s.subgraph].tensors[index].declared_shape for name, index in s.inputs.items()}
            for key, s in self.signatures.items()
        }
        self.weights = Weights(device.torch_device)
        self.executables: Lru[tuple[str, Choice, Precision], Executable] = Lru(_CACHED_PLANS * len(self.signatures))
        self.resident_because: str | None = None
        try:
            self.lifted = lift_state(normalize(model))
        except Unliftable as why:
            self.lifted, self.resident_because = Lifted(normalize(model), range(len(model.graphs))), str(why)
        self.support = Support(self.lifted.model)

    def executable(self, key: str, choice: Choice, precision: Precision) -> Executable:
        signature = self.signatures[key]

        def build() -> Executable:
            return self.assemble(signature, plan_for(self.file, choice).splits[signature.subgraph].claimed, precision)

        return self.executables.get((key, choice, precision), build)

    def assemble(self, signature: Signature, claimed: Sequence[int], precision: Precision) -> Executable:
        """`claimed` holds the file's indices of the nodes to run on torch."""
        model, index = self.lifted.model, signature.subgraph
        if self.resident_because:
            segment = ResidentSegment(
                model, signature, precision is Precision.EXACT, self.threads, self.resident_because
            )
            return Executable(model.graphs[index], [segment], (), dict)
        graph = self._entry_graph(index, tuple(signature.inputs.values()), tuple(signature.outputs.values()))
        wanted = set(claimed)
        verdicts = self.support.of_graph(index) if wanted else []
        lowerable = {position for position, verdict in enumerate(verdicts) if verdict is None}
        on_torch = {position for position in lowerable if graph.nodes[position].index in wanted}
        declined = {
            n: verdict.reason
            for n, verdict in zip(graph.nodes, verdicts, strict=False)
            if verdict and n.index in wanted
        }
        segments = []
        for piece in cut(graph, on_torch, lowerable, precision is Precision.EXACT):
            notes = (
                f"The target claims {node}, but {declined[node]}." for node in piece.graph.nodes if node in declined
            )
            segments.append(self._segment(replace(piece, note=piece.note or next(notes, None)), precision))
        return Executable(graph, segments, self.lifted.slots[index], lambda: self.initial_state)

    def _entry_graph(self, index: int, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Graph:
        slots = self.lifted.slots[index]
        return replace(
            self.lifted.model.graphs[index],
            inputs=tuple(dict.fromkeys((*inputs, *(slot.before for slot in slots)))),
            outputs=tuple(dict.fromkeys((*outputs, *(slot.after for slot in slots)))),
        )

    def _segment(self, piece: Piece, precision: Precision) -> Segment:
        model, graph = self.lifted.model, piece.graph
        if piece.on_torch:
            return TorchSegment(model, graph, precision, self.device, self.weights)
        # What no node writes reaches the outputs without LiteRT, which may not even allocate it.
        written = {tensor for node in graph.nodes for tensor in node.outputs}
        outputs = tuple(tensor for tensor in graph.outputs if tensor in written or graph.tensors[tensor].is_variable)
        return LiteRtSegment(
            model, replace(graph, outputs=outputs), precision is Precision.EXACT, self.threads, piece.note
        )

    @cached_property
    def initial_state(self) -> State:
        graphs = self.lifted.model.graphs
        state: State = {
            slot.key: _blank(graphs[index].tensors[slot.before])
            for index, slots in self.lifted.slots.items()
            for slot in slots
        }
        for index in self.lifted.initializers:
            graph, row = self._entry_graph(index, (), ()), Row({}, state)
            segments = [self._segment(Piece(False, graph), Precision.EXACT)] if graph.nodes else []
            complete(Executable(graph, segments, self.lifted.slots[index], dict).run([row]))
            if row.error:
                raise row.error
            state = row.state or state
        return state


def _blank(tensor: Tensor) -> Array:
    zero = tensor.quantization.zero_point[0] if tensor.quantization and tensor.dtype is DType.INT8 else 0
    return np.full(tensor.shape, b"" if tensor.dtype is DType.STRING else zero, tensor.dtype.numpy)
