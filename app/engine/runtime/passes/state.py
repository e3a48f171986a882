"""Lifting a model's state into tensors that go in and come out, so that every backend runs a pure function."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from litesplit.engine.litert.description import hides_state, variable_tensors
from litesplit.engine.tflite.builder import GraphBuilder
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Graph, Node, Tensor, TfliteModel

VariableName = tuple[bytes, bytes]
_VARIABLE_OPS = {"VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"}
LIFTED_OPS = {*_VARIABLE_OPS, "CALL_ONCE"}
# How many of a caller's inputs its subgraphs do not take.
_CALLERS = {"WHILE": 0, "IF": 1, "STABLEHLO_COMPOSITE": 0}


class Unliftable(Exception):
    """The state cannot be turned into tensors, so the model needs one interpreter that lives as long as the state."""


@dataclass(frozen=True, slots=True)
class StateSlot:
    """One piece of state: the tensors of an entry graph that hold it before and after a step."""

    key: Hashable
    before: int
    after: int


@dataclass(frozen=True, slots=True)
class Lifted:
    """A model whose state goes in and out as tensors, and where that state is."""

    model: TfliteModel
    # For each graph of `model`, the file's subgraph that it stands for.
    origins: Sequence[int]
    slots: Mapping[int, Sequence[StateSlot]] = field(default_factory=dict)
    # Graphs that run once, in order, before the first step.
    initializers: Sequence[int] = ()


def lift_state(model: TfliteModel) -> Lifted:
    entries = model.entry_subgraphs
    called = model.reachable(node for entry in entries for node in model.graphs[entry].nodes)
    for index in called:
        if variable_tensors(model.graphs[index]):
            raise Unliftable(f"subgraph {index} keeps state between its calls")
    for graph in (model.graphs[index] for index in {*entries, *called}):
        if node := next((node for node in graph.nodes if hides_state(node, graph)), None):
            raise Unliftable(f"{node} keeps state inside the interpreter")
    lifted = Lifted(model, range(len(model.graphs)))
    if any(node.op in _VARIABLE_OPS for graph in model.graphs for node in graph.nodes):
        lifted = _Lifter(model).lift(entries)
    slots = dict(lifted.slots)
    for entry in entries:
        kept = [StateSlot((entry, index), index, index) for index in variable_tensors(model.graphs[entry])]
        slots[entry] = [*slots.get(entry, ()), *kept]
    return replace(lifted, slots=slots)


class _Lifter:
    """Rewrites subgraphs that use resource variables to take and return all of them as tensors."""

    def __init__(self, model: TfliteModel) -> None:
        self.model = model
        self.graphs = list(model.graphs)
        self.origins = list(range(len(model.graphs)))
        self.initializers: dict[int, int] = {}
        declarations = (node for graph in model.graphs for node in graph.nodes if node.op == "VAR_HANDLE")
        self.names = list(dict.fromkeys(map(_variable_name, declarations)))
        self.specs = _variable_specs(model)
        self.initialized: set[VariableName] = set()

    def lift(self, entries: Sequence[int]) -> Lifted:
        if missing := [name for name in self.names if name not in self.specs]:
            raise Unliftable(f"nothing shows the type of the variable {missing[0][1]!r}")
        for entry in entries:
            self.graphs[entry] = self.with_explicit_state(entry, {}, set(self.initialized), depth=0)
        model = replace(self.model, graphs=tuple(self.graphs))
        initializers = list(self.initializers.values())
        slots = {index: self.slots_of(self.graphs[index]) for index in (*initializers, *entries)}
        return Lifted(model=model, origins=self.origins, slots=slots, initializers=initializers)

    def slots_of(self, graph: Graph) -> list[StateSlot]:
        before, after = (ends[len(ends) - len(self.names) :] for ends in (graph.inputs, graph.outputs))
        return [StateSlot(name, old, new) for name, old, new in zip(self.names, before, after, strict=True)]

    def uses_ops(self, nodes: Sequence[Node], ops: set[str] = _VARIABLE_OPS) -> bool:
        """Whether these nodes, or the subgraphs that they call, include one of `ops`."""
        called = (node for index in self.model.reachable(nodes) for node in self.model.graphs[index].nodes)
        return any(node.op in ops for node in (*nodes, *called))

    def add_graph(self, origin: int, graph: Graph) -> int:
        self.graphs.append(graph)
        self.origins.append(origin)
        return len(self.graphs) - 1

    def with_explicit_state(
        self, index: int, handles: dict[int, VariableName], assigned: set[VariableName], depth: int
    ) -> Graph:
        """The subgraph without handles, and with every variable added to its inputs and to its outputs."""
        if depth > len(self.model.graphs):
            raise Unliftable("a subgraph calls itself")
        graph = self.model.graphs[index]
        builder = GraphBuilder(graph.tensors)
        current = {name: builder.add(self.specs[name]) for name in self.names}
        builder.inputs = [*(tensor for tensor in graph.inputs if tensor not in handles), *current.values()]
        for node in graph.nodes:
            name = handles.get(node.inputs[0]) if node.inputs else None
            if node.op == "VAR_HANDLE" and node.outputs:
                handles[node.outputs[0]] = _variable_name(node)
            elif node.op == "ASSIGN_VARIABLE" and name and len(node.inputs) == 2:
                current[name] = node.inputs[1]
                assigned.add(name)
            elif node.op == "READ_VARIABLE" and name in assigned and name and node.outputs:
                _copy_tensor(builder, node.origin, current[name], node.outputs[0])
            elif node.op == "CALL_ONCE" and depth == 0:
                builder.nodes += self.initialize(node)
                assigned |= self.initialized
            elif self.uses_ops([node]) or not handles.keys().isdisjoint(node.inputs):
                builder.nodes.append(self.lift_call(node, builder, handles, current, assigned, depth))
            else:
                builder.nodes.append(node)
        return builder.graph(*(tensor for tensor in graph.outputs if tensor not in handles), *current.values())

    def initialize(self, node: Node) -> list[Node]:
        """Register a CALL_ONCE's subgraph as an initialiser. Returns the node if it must stay to fill hash tables."""
        (origin,) = node.subgraphs
        if origin not in self.initializers:
            graph = self.with_explicit_state(origin, {}, self.initialized, depth=1)
            self.initializers[origin] = self.add_graph(origin, graph)
        return [node] if self.uses_ops([node], {"HASHTABLE"}) else []

    def lift_call(
        self,
        node: Node,
        builder: GraphBuilder,
        handles: dict[int, VariableName],
        current: dict[VariableName, int],
        assigned: set[VariableName],
        depth: int,
    ) -> Node:
        """The calling node, rewritten to pass every variable into its subgraphs and back."""
        if node.op not in _CALLERS:
            raise Unliftable(f"{node} uses a variable that is unassigned or not known before the run")
        arguments = node.inputs[_CALLERS[node.op] :]
        options = dict(node.options)
        # The variable that each output is a handle to, if any. A loop returns each handle at its input's position.
        is_loop = node.op == "WHILE" and len(node.inputs) == len(node.outputs)
        returned = [handles.get(tensor) for tensor in node.inputs] if is_loop else [None] * len(node.outputs)
        for option in (option for option in options if option.endswith("subgraph_index")):
            origin = options[option]
            callee = self.model.graphs[origin]
            passed = {
                own: handles[given] for own, given in zip(callee.inputs, arguments, strict=False) if given in handles
            }
            graph = self.with_explicit_state(origin, passed, set(assigned), depth + 1)
            if option == "cond_subgraph_index":
                if self.uses_ops(callee.nodes, {"ASSIGN_VARIABLE"}):
                    raise Unliftable(f"the condition of {node} assigns a variable")
                graph = replace(graph, outputs=graph.outputs[:1])
            elif [passed.get(t) for t in callee.outputs] != returned:
                raise Unliftable(f"which variable {node} gives back is not known before the run")
            options[option] = self.add_graph(origin, graph)
        inputs = [*(tensor for tensor in node.inputs if tensor not in handles), *current.values()]
        handles.update((t, name) for t, name in zip(node.outputs, returned, strict=True) if name)
        current.update({name: builder.add(self.specs[name]) for name in self.names})
        outputs = [*(tensor for tensor in node.outputs if tensor not in handles), *current.values()]
        return replace(node, inputs=tuple(inputs), outputs=tuple(outputs), options=options)


def _variable_name(node: Node) -> VariableName:
    return node.options["container"] or b"", node.options["shared_name"] or b""


def _variable_specs(model: TfliteModel) -> dict[VariableName, Tensor]:
    """For each variable, a tensor like the first value that is assigned to it."""
    specs: dict[VariableName, Tensor] = {}
    for graph in model.graphs:
        handles = {n.outputs[0]: _variable_name(n) for n in graph.nodes if n.op == "VAR_HANDLE" and n.outputs}
        for node in graph.nodes:
            if node.op == "ASSIGN_VARIABLE" and len(node.inputs) == 2 and node.inputs[0] in handles:
                x = graph.tensors[node.inputs[1]]
                spec = Tensor("state", x.dtype, x.shape, shape_signature=x.shape_signature, quantization=x.quantization)
                specs.setdefault(handles[node.inputs[0]], spec)
    return specs


def _copy_tensor(builder: GraphBuilder, origin: int, source: int, target: int) -> None:
    """Add nodes that copy `source` to `target`, which keeps its quantisation. The schema has no identity operator."""
    shape = builder.tensor([len(builder.tensors[source].shape)], DType.INT32)
    builder.node("SHAPE", [source], [shape], out_type=2, origin=origin)
    builder.node("RESHAPE", [source, shape], [target], origin=origin)
