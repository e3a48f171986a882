"""Why creating a `CompiledModel` fails: its loader refuses the file, or ML Drift claims a node and cannot build it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from litesplit.engine.partition.constants import fp16_weight_nodes, rewired
from litesplit.engine.partition.delegates.conditions import MISSING, NodeView, TensorUses, as_image, described
from litesplit.engine.partition.delegates.drift.conditions import stored_values
from litesplit.engine.partition.delegates.drift.table import CUSTOM
from litesplit.engine.partition.verdicts import Blocker, DelegateCheck, NodeFault
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Graph, Node, Tensor, TfliteModel
from litesplit.engine.tflite.schema import OPERATOR_CODES

_NEWEST_OPERATOR = OPERATOR_CODES["STABLEHLO_COMPOSITE"]
_MAX_LOADED_RANK = 8
_MERGE_AXES = "Merge neighbouring axes in the model's source, and convert it again."
_UNROLL = "Export recurrent layers unrolled, and pass their state as inputs and outputs."
_NO_LISTS = "Unroll the loop that fills it, or export with fixed shapes so that the converter removes the list."
_NARROW = (DType.INT8, DType.INT4, DType.INT2)
# With more rows than this, a dense layer is built as a convolution, whose result cannot take another shape.
_MOST_DENSE_ROWS = 8


def has_placeholder_kernel(node: Node) -> bool:
    """Whether `CompiledModel` registers a kernel for this custom node that only lets the model be prepared."""
    return node.is_custom and node.version == 1 and (node.op in CUSTOM or node.op == "moe")


def check_compiled_model(model: TfliteModel, check: DelegateCheck) -> DelegateCheck:
    """The interpreter's check, as it holds for `CompiledModel`, which has a loader and custom operators of its own."""
    check = check.with_placeholders or check
    faults = (blocker for index, graph in enumerate(model.graphs) for blocker in _unloadable(graph, index))
    return replace(check, blockers=(*islice(faults, 1), *check.blockers))


def _unloadable(graph: Graph, subgraph: int) -> Iterator[Blocker]:
    def blocker(code: str, fault: str, remedy: str, node: int | None, tensor: int | None = None) -> Blocker:
        # The whole file is refused, so the blocker belongs to the first subgraph wherever the fault lies.
        message = f"CompiledModel refuses the file, because {f'in subgraph {subgraph} ' if subgraph else ''}{fault}."
        return Blocker(code, message, remedy) if subgraph else Blocker(code, message, remedy, node=node, tensor=tensor)

    for index, tensor in enumerate(graph.tensors):
        if tensor.is_variable or tensor.variant_types:
            reader = next((position for position, node in enumerate(graph.nodes) if index in node.inputs), None)
            use = "" if reader is None else f", which node {reader} ({graph.nodes[reader].op}) reads,"
            subject = f"tensor {index} ({tensor.name!r}){use}"
            if tensor.is_variable:
                yield blocker("variable_tensor", f"{subject} is a variable", _UNROLL, reader, index)
            else:
                yield blocker("unloadable", f"{subject} is a tensor list", _NO_LISTS, reader, index)
        elif (rank := len(tensor.shape)) > _MAX_LOADED_RANK:
            fault = f"tensor {index} ({tensor.name!r}) has rank {rank}, and it loads none above {_MAX_LOADED_RANK}"
            yield blocker("unloadable", fault, _MERGE_AXES, None, index)
    for position, node in enumerate(graph.nodes):
        subject = f"node {position} ({node.op})"
        if node.intermediates:
            yield blocker("unloadable", f"{subject} has intermediate tensors", _UNROLL, position)
        elif node.mutating_variable_inputs:
            yield blocker("unloadable", f"{subject} marks inputs as mutating variables", _UNROLL, position)
        elif not node.is_custom and OPERATOR_CODES.get(node.op, 0) > _NEWEST_OPERATOR:
            yield blocker("unloadable", f"{subject} is too new an operator", "Write it with older operators.", position)


class _Rule(NamedTuple):
    ops: tuple[str, ...]
    # The condition in words, or something false where the node builds.
    find: Callable[[NodeView], object]
    remedy: str


def _runtime_bias(view: NodeView) -> object:
    bias = view.input(2)
    holds = view.input(1).is_constant and bias is not MISSING and not bias.is_constant
    return holds and f"its weights are constant, and its bias is {described(bias)}"


def _input(position: int, clause: str, fails: Callable[[Tensor], bool]) -> Callable[[NodeView], object]:
    """A condition on one input, whose description ends the clause."""
    return lambda view: fails(view.input(position)) and f"{clause} {described(view.input(position))}"


def _constant_input(position: int) -> Callable[[NodeView], object]:
    return _input(position, f"its input {position} is", lambda tensor: tensor.is_constant)


def _repeated_input(view: NodeView) -> object:
    runtime = [index for index in view.node.inputs if not view.uses.graph.tensors[index].is_constant]
    shape = view.input(0).shape
    axis = view.options["axis"] % (len(shape) + 1)
    # Where the new axis moves the others, each part is reshaped into a tensor of its own first.
    is_read_in_place = as_image(shape) == as_image((*shape[:axis], 1, *shape[axis:]))
    return is_read_in_place and len(set(runtime)) < len(runtime) and f"it reads a tensor twice, among {runtime}"


def _lone_constant(view: NodeView) -> object:
    return len(view.node.inputs) == 1 and _constant_input(0)(view)


def _axis_from_the_end(view: NodeView) -> object:
    axes, rank = stored_values(view.input(1)) or [], len(view.input(0).shape)
    return rank > 2 and min(axes, default=0) < -1 and f"its axis is {axes[0]}, on an input of rank {rank}"


def _merged_rows(view: NodeView) -> object:
    source, weights, result = view.input(0).shape, view.input(1), view.output(0).shape
    batch, height, width, _ = as_image(source)
    is_narrow = weights.is_constant and weights.dtype in _NARROW
    holds = is_narrow and batch == 1 and height * width > _MOST_DENSE_ROWS and result[:-1] == (height * width,)
    return holds and f"it has {weights.dtype} weights, and merges the leading axes of {list(source)} to {list(result)}"


def _composite(view: NodeView) -> object:
    return f"it is the composite {view.options['name']!r}, on which the WebGPU build crashes"


def _multiplied_runtime_filter(view: NodeView) -> object:
    multiplier = view.options["depth_multiplier"]
    holds = multiplier > 1 and not view.input(1).is_constant and view.input(2).is_constant
    return holds and f"it has a runtime filter, a constant bias and a depth_multiplier of {multiplier}"


def _blockwise_table(view: NodeView) -> object:
    blocks = view.input(1).blocks
    return blocks and f"its table is quantised in blocks of {blocks.size}"


def _dequantized_rows(view: NodeView) -> object:
    source = view.input(0)
    holds = source.is_constant and len(source.shape) in (2, 3) and source.shape[0] > 1
    return holds and f"it widens {described(source)}, of rank 2 or 3 with a first dimension above 1"


def _batched_mask(view: NodeView) -> object:
    mask, result = view.input(0), view.output(0)
    holds = as_image(mask.shape)[0] > 1 and as_image(result.shape)[0] == 1
    return holds and f"its condition is {described(mask)}, of a lower rank than its result {list(result.shape)}"


_runtime_cell_bias = _input(3, "its bias is", lambda bias: not bias.is_constant)
_runtime_table = _input(1, "its table is", lambda table: not table.is_constant)
_table_rank = _input(1, "its table is", lambda table: len(table.shape) != 2)
_short_rows = _input(0, "it picks from fewer than 4 values, in", lambda source: source.shape[-1:] < (4,))

_FOLD = "Compute the node's result beforehand, and store it as a constant."
_OWN_BIAS = "Add the bias in an ADD of its own."
_RULES = (
    _Rule(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), _runtime_bias, _OWN_BIAS),
    _Rule(("CUMSUM",), _axis_from_the_end, "Count the axis from the front."),
    _Rule(("DEPTHWISE_CONV_2D",), _multiplied_runtime_filter, _OWN_BIAS),
    _Rule(
        ("DEQUANTIZE",),
        _dequantized_rows,
        "Quantise with dynamic range, so that layers read the integers themselves, or store the weights as float16.",
    ),
    *(_Rule(("DYNAMIC_UPDATE_SLICE",), _constant_input(i), "Make that tensor an input of the model.") for i in (0, 1)),
    _Rule(("EMBEDDING_LOOKUP",), _runtime_table, "Store the table as a constant, or DEQUANTIZE it and use GATHER."),
    _Rule(("EMBEDDING_LOOKUP",), _table_rank, "Store the table at rank 2, and RESHAPE the result."),
    _Rule(("EMBEDDING_LOOKUP",), _blockwise_table, "Quantise the table with one scale for each row."),
    _Rule(("FULLY_CONNECTED",), _merged_rows, "RESHAPE its input to rank 2 first, or set keep_num_dims."),
    _Rule(("LSTM",), _runtime_cell_bias, "Store the bias as a constant."),
    _Rule(("PACK",), _repeated_input, "Write it as RESHAPE and CONCATENATION."),
    _Rule(("PACK",), _lone_constant, _FOLD),
    _Rule(("EMBEDDING_LOOKUP", "PRELU", "UNPACK"), _constant_input(0), _FOLD),
    _Rule(("SELECT_V2",), _batched_mask, "RESHAPE the condition to the rank of the result."),
    _Rule(("STABLEHLO_COMPOSITE",), _composite, "Replace it with the operators inside it."),
    _Rule(("TOPK_V2",), _short_rows, "Pad the last axis to 4 values, with the lowest number."),
)


def build_failures(graph: Graph, claimed: Sequence[int]) -> Iterator[NodeFault]:
    """The claimed nodes that are known to fail, in order."""
    uses = TensorUses(graph)
    built = set(claimed).difference(fp16_weight_nodes(graph))
    for position, node in enumerate(rewired(graph, built)):
        for rule in _RULES if position in built else ():
            if node.op in rule.ops and (condition := rule.find(NodeView(node, uses))):
                yield NodeFault(position, str(condition), rule.remedy)
                break
