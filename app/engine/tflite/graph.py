"""A model as frozen data. Constants are views of the file."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from litesplit.engine.tflite.dtypes import Array, DType, Shape

ABSENT = -1
# The origin of a node that an edit added.
NO_ORIGIN = -1
# A subgraph, and a position in it.
NodeIndex = tuple[int, int]


@dataclass(frozen=True, slots=True, eq=False)
class Quantization:
    """Affine quantisation: one scale and zero point, or one pair for each index along `axis`."""

    scale: Array
    zero_point: Array
    axis: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class ValueRange:
    """The least and greatest real values that calibration saw, for the whole tensor or for each channel."""

    min: Array
    max: Array


@dataclass(frozen=True, slots=True, eq=False)
class Blocks:
    """Quantisation whose scales and zero points are other tensors of the same graph."""

    scales: int
    zero_points: int
    size: int
    axis: int = 0
    # Set only in the schema's multi-axis form.
    axes: Shape | None = None
    shape: Shape | None = None


@dataclass(frozen=True, slots=True, eq=False)
class SparseLevel:
    """One level of a sparse tensor: `size` dense entries, or compressed rows."""

    size: int
    segments: Array | None = None
    indices: Array | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Sparsity:
    traversal_order: Shape
    block_map: Shape
    levels: tuple[SparseLevel, ...]


@dataclass(frozen=True, slots=True)
class VariantType:
    """The type of the tensors inside a variant tensor, such as a tensor list."""

    dtype: DType
    shape: Shape
    has_rank: bool


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    name: str
    dtype: DType
    shape: Shape
    shape_signature: Shape | None = None
    data: memoryview | None = None
    quantization: Quantization | None = None
    blocks: Blocks | None = None
    sparsity: Sparsity | None = None
    is_variable: bool = False
    # The `id` of one of the model's external buffers, or 0.
    external_buffer: int = 0
    has_rank: bool = True
    # The remaining fields are only kept to be written again.
    value_range: ValueRange | None = None
    # A zero point or an axis that is stored without a scale, and so quantises nothing.
    unscaled_quantization: Quantization | None = None
    custom_quantization: memoryview | None = None
    variant_types: tuple[VariantType, ...] = ()

    @property
    def is_external(self) -> bool:
        return self.external_buffer != 0

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    @property
    def has_channel_scales(self) -> bool:
        return self.quantization is not None and len(self.quantization.scale) > 1

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return (self.size * self.dtype.bits + 7) // 8

    @property
    def declared_shape(self) -> Shape:
        """The shape with -1 for each dynamic dimension."""
        signature = self.shape_signature
        if signature is None or len(signature) != len(self.shape):
            return self.shape
        return tuple(-1 if mark == -1 else size for mark, size in zip(signature, self.shape, strict=True))


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    # The position that the node had before edits and passes. Its present position is its place in `Graph.nodes`.
    origin: int
    op: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # The schema's fields in snake case. All are zero where the file has no table of the right kind, as in LiteRT.
    options: Mapping[str, Any] = field(default_factory=dict)
    has_options: bool = True
    version: int = 1
    is_custom: bool = False
    custom_options: bytes = b""
    intermediates: tuple[int, ...] = ()
    # The remaining fields are only kept to be written again.
    custom_options_format: int = 0
    mutating_variable_inputs: tuple[bool, ...] = ()
    debug_metadata_index: int = ABSENT
    # Each options table that is not the operator's own, after its name in the schema. LiteRT ignores these.
    unused_options: tuple[tuple[str, Mapping[str, Any]], ...] = ()

    @property
    def present_inputs(self) -> list[int]:
        return [tensor for tensor in self.inputs if tensor != ABSENT]

    @property
    def subgraphs(self) -> list[int]:
        """The indices of the subgraphs that the node calls."""
        called: list[int] = []
        for name, value in self.options.items():
            if names_subgraphs(name) and value is not None:
                called += value if isinstance(value, tuple) else [value]
        return called

    def __str__(self) -> str:
        return f"a new node ({self.op})" if self.origin == NO_ORIGIN else f"node {self.origin} ({self.op})"


def names_subgraphs(option: str) -> bool:
    """Whether the option of this name holds subgraph indices."""
    return "subgraph" in option or option == "called_computations"


@dataclass(frozen=True, slots=True, eq=False)
class Graph:
    tensors: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    name: str = ""
    debug_metadata_index: int = ABSENT
    # How many nodes there were when the origins were set. Nothing else shows that an edit removed the last ones.
    origin_count: int = 0

    @property
    def is_numbered(self) -> bool:
        """Whether every node's origin is its position, and no node has been removed."""
        return len(self.nodes) >= self.origin_count and all(node.origin == i for i, node in enumerate(self.nodes))

    @property
    def is_for_validation(self) -> bool:
        """Whether the graph's name tells every delegate to skip it."""
        return self.name.startswith("VALIDATION:")

    def numbered(self) -> "Graph":
        """The graph with each node's origin set to its position. What is already so stays the same object."""
        if self.is_numbered:
            return self
        nodes = (node if node.origin == i else replace(node, origin=i) for i, node in enumerate(self.nodes))
        return replace(self, nodes=tuple(nodes), origin_count=len(self.nodes))

    def operands(self, node: Node) -> list[Tensor]:
        """Every tensor that the node reads or writes."""
        return [self.tensors[index] for index in (*node.inputs, *node.outputs) if index != ABSENT]

    def readers(self) -> defaultdict[int, list[int]]:
        """For each tensor, the positions of the nodes that read it, once for each operand that names it."""
        readers = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for tensor in node.inputs:
                readers[tensor].append(position)
        return readers


@dataclass(frozen=True, slots=True, eq=False)
class Signature:
    key: str
    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True, slots=True)
class ExternalBuffer:
    """A constant's place in another file. `group` indexes the model's `external_buffer_groups`."""

    id: int
    group: int
    offset: int
    length: int
    packing: str = ""


@dataclass(frozen=True, slots=True, eq=False)
class TfliteModel:
    graphs: tuple[Graph, ...]
    signatures: tuple[Signature, ...] = ()
    metadata: Mapping[str, memoryview] = field(default_factory=dict)
    description: str = "litesplit"
    schema_version: int = 3
    # Bytes that `zipfile` opens to find the labels. The reader gives the whole file, where the zip's offsets start.
    appended_zip: bytes | None = field(default=None, repr=False)
    # The schema's deprecated `metadata_buffer`.
    unnamed_metadata: tuple[memoryview, ...] = ()
    external_buffers: tuple[ExternalBuffer, ...] = ()
    external_buffer_groups: tuple[str, ...] = ()
    # The file that the model was read from. Only the reader sets it, and `dataclasses.replace` drops it.
    source: bytes | None = field(default=None, init=False, repr=False)

    @property
    def entry_points(self) -> tuple[Signature, ...]:
        """The file's signatures or, where it has none, its main graph under the key `default`."""
        if self.signatures:
            return self.signatures
        main = self.graphs[0]
        inputs, outputs = _by_unique_name(main, main.inputs, "input"), _by_unique_name(main, main.outputs, "output")
        return (Signature(key="default", subgraph=0, inputs=inputs, outputs=outputs),)

    @property
    def entry_subgraphs(self) -> list[int]:
        return sorted({signature.subgraph for signature in self.entry_points})

    @property
    def running_subgraphs(self) -> set[int]:
        """The entry points' subgraphs, and those that they call at any depth."""
        entries = self.entry_subgraphs
        return {*entries, *self.reachable(node for index in entries for node in self.graphs[index].nodes)}

    def with_graphs(self, graphs: Iterable[Graph]) -> "TfliteModel":
        """The model with these graphs. If they are its own, it is the same object, and so keeps its `source`."""
        graphs = tuple(graphs)
        return self if graphs == self.graphs else replace(self, graphs=graphs)

    def is_only_entry(self, index: int) -> bool:
        """Whether every other subgraph is one that this one calls."""
        return len({index, *self.reachable(self.graphs[index].nodes)}) == len(self.graphs)

    def unranked_inputs(self, signature: Signature) -> set[str]:
        """The signature's inputs that take any rank.

        They are stored as scalars without `has_rank`. So is a true scalar in a file from before that field, in which
        no tensor has it.
        """
        tensors = self.graphs[signature.subgraph].tensors
        found = {name for name, i in signature.inputs.items() if not tensors[i].shape and not tensors[i].has_rank}
        return found if found and any(t.has_rank for graph in self.graphs for t in graph.tensors) else set()

    def reachable(self, nodes: Iterable[Node]) -> list[int]:
        """The subgraphs that these nodes call, at any depth."""
        found = list(dict.fromkeys(index for node in nodes for index in node.subgraphs))
        seen = set(found)
        for caller in found:
            for index in (index for node in self.graphs[caller].nodes for index in node.subgraphs):
                if index not in seen:
                    seen.add(index)
                    found.append(index)
        return found


def _by_unique_name(graph: Graph, tensors: tuple[int, ...], stem: str) -> dict[str, int]:
    """The tensors by name. An empty or repeated name is replaced by `stem` and the tensor's position."""
    names = [graph.tensors[index].name for index in tensors]
    uses = Counter(names)
    named: dict[str, int] = {}
    for position, (name, index) in enumerate(zip(names, tensors, strict=True)):
        if not name or uses[name] > 1:
            name = f"{stem}_{position}"
            while name in uses:
                name += "_"
        named[name] = index
    return named
