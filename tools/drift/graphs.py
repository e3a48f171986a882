"""Small random models that LiteRT can prepare: single nodes and short chains, with inputs for them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from litesplit.engine.litert.interpreter import LITERT_ERRORS, open_without_delegates, prepared_shape
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, Signature, TfliteModel
from litesplit.engine.tflite.reader import read_model
from litesplit.engine.tflite.writer import write_model
from tools.drift import fused_recipes  # noqa: F401
from tools.drift.draft import Draft, Unfit, require
from tools.drift.recipes import RECIPES

SIGNATURE = "main"
_TYPES = (
    *("int8", "int8", "int8", "uint8", "int32", "int32", "int64", "bool", "int16", "float16"),
    *("float32", "uint32", "uint16", "bfloat16", "float64"),
)
_SHOWN_VALUES = 8
_MAX_VERSION = 18
_SCALED = ("int8", "uint8", "int16")
_RESCALING = ("ADD", "SUB", "SQUARED_DIFFERENCE", "HARD_SWISH", "SOFTMAX", "LOG_SOFTMAX", "LOGISTIC", "TANH")


@dataclass(frozen=True, slots=True)
class Source:
    """What is fixed about a chain's first input and its nodes' versions. The rest is drawn."""

    version: int | None = None
    dtype: str | None = None
    rank: int | None = None
    constant: bool = False


@dataclass(frozen=True, slots=True)
class Case:
    seed: int
    content: bytes
    model: TfliteModel
    # By their names in `SIGNATURE`.
    inputs: Mapping[str, Array]

    def __str__(self) -> str:
        graph = self.model.graphs[0]
        lines = []
        for node in graph.nodes:
            reads, writes = (", ".join(_label(graph, index) for index in side) for side in (node.inputs, node.outputs))
            options = " ".join(f"{name}={str(value)[:40]}" for name, value in node.options.items() if value)
            lines.append(f"{writes} = {node.op} v{node.version}({reads}) {options}".rstrip())
        return "\n".join(lines)


def _label(graph: Graph, index: int) -> str:
    if index == ABSENT:
        return "none"
    tensor = graph.tensors[index]
    if tensor.is_constant and tensor.dtype in ("int32", "int64") and tensor.size <= _SHOWN_VALUES:
        return f"{tensor.dtype}={decode(tensor).tolist()}"
    scales = f"q{len(tensor.quantization.scale)}" if tensor.quantization else ""
    return f"{'const' if tensor.is_constant else f't{index}'}:{tensor.dtype}{list(tensor.shape)}{scales}"


def generate(seed: int, ops: Sequence[str] = (), longest: int = 4, plain: bool = False) -> Case:
    """The model of this seed: a chain of up to `longest` of these operators, or of any.

    A `plain` one keeps to float32, int32 and bool, ranks up to 4, and what converters usually write. Others also have
    every type, higher ranks and versions, and runtime operands in place of constants. Kernels that check a type only
    as they run may still refuse those.
    """
    chooser = Draft(str(seed), plain)
    ops = ops or [op for op, recipe in RECIPES.items() if recipe.plain or not plain]
    first = chooser.pick(*ops)
    length = chooser.between(1, longest) if chooser.chance(0.4) else 1
    # Some operators seldom go together, so later attempts are shorter.
    chains = ([first, *(chooser.pick(*ops) for _ in range(length - 1 - attempt // 100))] for attempt in range(1000))
    if case := _first_valid(seed, chains, plain, Source()):
        return case
    raise ValueError(f"LiteRT prepares no graph that begins with {first}")


def sweep(seed: int, ops: Sequence[str] = ()) -> Iterator[Case]:
    """A node of each operator for each version, type and rank that LiteRT prepares, and with a constant main input."""
    sources = [
        *(Source(version=version) for version in range(1, _MAX_VERSION + 1)),
        *(Source(dtype=dtype) for dtype in dict.fromkeys(_TYPES)),
        *(Source(rank=rank) for rank in range(7)),
        *[Source(constant=True)] * 4,
    ]
    for op in ops or RECIPES:
        for number, source in enumerate(sources):
            if case := _first_valid(seed + number, [[op]] * 8, source.dtype is source.rank is None, source):
                yield case


def _first_valid(seed: int, chains: Iterable[Sequence[str]], plain: bool, source: Source) -> Case | None:
    for attempt, chain in enumerate(chains):
        net = Draft(f"{seed}/{attempt}/{chain[0]}", plain)
        with suppress(Unfit):
            outputs = _chain(net, chain, source)
            require(net.inputs or source.constant or not plain)
            return finish(net, seed, outputs)
    return None


def _chain(net: Draft, ops: Sequence[str], start: Source) -> list[int]:
    """Apply the operators one after another, and give the graph's outputs."""
    first = RECIPES[ops[0]]
    rank = net.between(0, 6) if net.oddly(0.1) else net.pick(*first.ranks)
    dtype = start.dtype or net.pick(*(_TYPES if net.oddly(0.45 * (start.rank is None)) else first.types))
    fields = {"quantization": None} if net.oddly(0.2) else {}
    shape = net.lengths(rank if start.rank is None else start.rank)
    results = [net.operand(shape, dtype, start.constant or net.oddly(0.07), **fields)]
    if shape and net.oddly(0.1):
        net.tensors[results[0]] = replace(net.tensors[results[0]], shape_signature=(-1, *shape[1:]))
    for op in ops:
        source = results[-1] if net.chance(0.85) else net.pick(*results)
        require(0 < net.tensors[source].size < 20_000)
        require(not net.plain or (net.dtype(source) in RECIPES[op].types and len(net.shape(source)) <= 4))
        results.append(RECIPES[op].apply(net, op, source))
        if start.version or (start == Source() and net.oddly(0.25 if RECIPES[op].plain else 0.03)):
            version = start.version or min(1 + int(net.random.expovariate(0.35)), _MAX_VERSION)
            net.nodes[-1] = replace(net.nodes[-1], version=version)
    read = {tensor for node in net.nodes for tensor in node.inputs}
    net.inputs = [tensor for tensor in net.inputs if tensor in read]
    written = (tensor for node in net.nodes for tensor in node.outputs)
    return [tensor for tensor in written if tensor not in read or (tensor in results and net.chance(0.15))]


def finish(net: Draft, seed: int, outputs: list[int]) -> Case:
    """The draft as a model with these outputs. Raises `Unfit` if LiteRT cannot prepare it."""
    graph = net.graph(*outputs)
    require(not any(_aborts(graph, node) for node in graph.nodes))
    named = [{graph.tensors[index].name: index for index in side} for side in (graph.inputs, graph.outputs)]
    content = write_model(TfliteModel((graph, *net.called), (Signature(SIGNATURE, 0, *named),)))
    # LiteRT's interpreter lacks some custom operators that `CompiledModel` has.
    require(any(node.is_custom for node in graph.nodes) or _prepares(content, graph))
    return Case(seed, content, read_model(content), {name: net.values[index] for name, index in named[0].items()})


def _aborts(graph: Graph, node: Node) -> bool:
    """Whether the node's kernel may end the process as it is prepared, for want of a scale."""
    unscaled = any(tensor.dtype in _SCALED and not tensor.quantization for tensor in graph.operands(node))
    return unscaled and node.op in _RESCALING


def _prepares(content: bytes, graph: Graph) -> bool:
    """Whether LiteRT's kernels accept the graph, and compute the shapes that it states."""
    try:
        interpreter = open_without_delegates(content)
        interpreter.allocate_tensors()
    except LITERT_ERRORS:
        return False
    return all(prepared_shape(interpreter, 0, index) == tensor.shape for index, tensor in enumerate(graph.tensors))
