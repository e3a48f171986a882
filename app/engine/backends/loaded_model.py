"""A model that is ready to run: its plans, their segments, and the weights that all of them share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from litesplit.config import Limits
from litesplit.engine.backends.batch_row import Row, Segment, State
from litesplit.engine.backends.executable import Executable
from litesplit.engine.backends.litert.segment import LiteRtSegment, ResidentSegment, RewrittenSegment, needs_reference
from litesplit.engine.backends.segments import Piece, cut
from litesplit.engine.backends.targets import plan_for
from litesplit.engine.backends.torch.device import Device
from litesplit.engine.backends.torch.segment import TorchSegment
from litesplit.engine.backends.torch.support import Support
from litesplit.engine.backends.torch.tracing.weights import Weights
from litesplit.engine.dtypes import Array, DType
from litesplit.engine.graph import Graph, Model, Signature, Tensor
from litesplit.engine.lru import Lru
from litesplit.engine.passes.normalize import normalize
from litesplit.engine.passes.state import Lifted, Unliftable, lift_state
from litesplit.engine.precision import Precision
from litesplit.engine.requests import Choice, Files, TargetName
from litesplit.engine.samples import Samples, read_samples
from litesplit.engine.tasks.files import decode_files
from litesplit.engine.tasks.ranking import top_scores
from litesplit.engine.tflite.metadata import Metadata, read_metadata

_CACHED_PLANS = 8


class LoadedModel:
    def __init__(self, model: Model, device: Device, threads: int = 1, is_oracle: bool = False) -> None:
        """An oracle runs floats on the reference kernels too."""
        self.file, self.device, self.threads, self.is_oracle = model, device, threads, is_oracle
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

    def executable(
        self, key: str, choice: Choice, precision: Precision, fastest: Callable[[], Sequence[int]] = tuple
    ) -> Executable:
        """`fastest` gives the nodes that the target `auto` delegates."""
        signature = self.signatures[key]

        def build() -> Executable:
            with self.device.preparing():
                rewrites = choice.target == TargetName.AUTO and precision is not Precision.EXACT
                return self.assemble(signature, self.claimed(key, choice, fastest), precision, rewrites)

        return self.executables.get((key, choice, precision), build)

    def claimed(self, key: str, choice: Choice, fastest: Callable[[], Sequence[int]]) -> Sequence[int]:
        if choice.target == TargetName.AUTO:
            return fastest()
        return plan_for(self.file, choice).splits[self.signatures[key].subgraph].claimed

    def assemble(
        self, signature: Signature, claimed: Sequence[int], precision: Precision, rewrites: bool = False
    ) -> Executable:
        """`claimed` holds the file's indices of the nodes to run on torch."""
        model, index = self.lifted.model, signature.subgraph
        if self.resident_because:
            segment = ResidentSegment(
                model, signature, precision is Precision.EXACT, self.threads, self.resident_because
            )
            graph = replace(model.graphs[index], outputs=tuple(signature.outputs.values()))
            return Executable(graph, [segment], (), dict)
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
            segments.append(self._segment(replace(piece, note=piece.note or next(notes, None)), precision, rewrites))
        return Executable(graph, segments, self.lifted.slots[index], lambda: self.initial_state)

    @cached_property
    def metadata(self) -> Metadata:
        return read_metadata(self.file)

    def samples(self, key: str, inputs: Mapping[str, Array | Files], limits: Limits) -> Samples:
        signature = self.signatures[key]

        def decoded(name: str, files: Files) -> Array:
            index = signature.inputs[name]
            tensor = self.file.graphs[signature.subgraph].tensors[index]
            return decode_files(name, files, tensor, self.metadata.of(signature.subgraph, index), limits)

        arrays = {name: decoded(name, given) if isinstance(given, Files) else given for name, given in inputs.items()}
        return read_samples(arrays, self.input_shapes[key], limits)

    def outputs(self, key: str, samples: Samples, rows: Sequence[Row]) -> dict[str, Array]:
        """Raises the error of the first row that has one."""
        for position, row in enumerate(rows):
            if row.error:
                raise type(row.error)(f"Sample {position}: {row.error}") if samples.is_batch else row.error
        named = self.signatures[key].outputs.items()
        return {name: samples.join(name, [row.values[tensor] for row in rows]) for name, tensor in named}

    def top(self, key: str, samples: Samples, rows: Sequence[Row], count: int) -> dict[str, Any]:
        """For each output its ranking, or one ranking for each of several samples."""
        signature = self.signatures[key]
        outputs = ({name: row.values[tensor] for name, tensor in signature.outputs.items()} for row in rows)
        ranked = [top_scores(self.file, self.metadata, signature, sample, count) for sample in outputs]
        return {name: [sample[name] for sample in ranked] for name in ranked[0]} if samples.is_batch else ranked[0]

    def row(self, key: str, sample: Mapping[str, Array]) -> Row:
        return Row({self.signatures[key].inputs[name]: array for name, array in sample.items()})

    def _entry_graph(self, index: int, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Graph:
        slots = self.lifted.slots[index]
        return replace(
            self.lifted.model.graphs[index],
            inputs=tuple(dict.fromkeys((*inputs, *(slot.before for slot in slots)))),
            outputs=tuple(dict.fromkeys((*outputs, *(slot.after for slot in slots)))),
        )

    def _segment(self, piece: Piece, precision: Precision, rewrites: bool = False) -> Segment:
        model, graph = self.lifted.model, piece.graph
        if piece.on_torch:
            return TorchSegment(model, graph, precision, self.device, self.weights)
        # What no node writes reaches the outputs without LiteRT, which may not even allocate it.
        written = {tensor for node in graph.nodes for tensor in node.outputs}
        outputs = tuple(tensor for tensor in graph.outputs if tensor in written or graph.tensors[tensor].is_variable)
        reference = precision is Precision.EXACT and needs_reference(model, graph, self.is_oracle)
        kind = RewrittenSegment if rewrites else LiteRtSegment
        return kind(model, replace(graph, outputs=outputs), reference, self.threads, piece.note)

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
            state = Executable(graph, segments, self.lifted.slots[index], dict).run_one(row).state or state
        return state


def _blank(tensor: Tensor) -> Array:
    zero = tensor.quantization.zero_point[0] if tensor.quantization and tensor.dtype is DType.INT8 else 0
    return np.full(tensor.shape, b"" if tensor.dtype is DType.STRING else zero, tensor.dtype.numpy)
