"""One sample through a target and through LiteRT's reference kernels, tensor by tensor.

Two right kernels may differ in a float's last bit. Next to a rounding boundary that changes an integer, and with it
all that follows. So the integers after such a place can be held to equality only from the same floats.
"""

from collections.abc import Collection, Generator, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from litesplit.engine.litert.kernel_sets import needs_reference
from litesplit.engine.options import Precision, RunOptions
from litesplit.engine.partition.constants import constant_nodes
from litesplit.engine.pausing import run_to_end
from litesplit.engine.results.encoding import json_fields
from litesplit.engine.results.runs import Comparison, OutputDifference, TensorDifference
from litesplit.engine.runtime.backends.batch import Batch
from litesplit.engine.runtime.backends.executable import PAUSE
from litesplit.engine.runtime.backends.litert import LiteRtSegment
from litesplit.engine.runtime.backends.loaded_model import LoadedModel
from litesplit.engine.runtime.runner import ModelRunner, Request
from litesplit.engine.tensors.measuring import random_sample, relative_error
from litesplit.engine.tensors.quantization import dequantized
from litesplit.engine.tensors.tolerances import TOLERANCES
from litesplit.engine.tflite.builder import GraphEditor
from litesplit.engine.tflite.dtypes import OPAQUE, PACKED, Array
from litesplit.engine.tflite.extract import rewire
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, Signature, Tensor
from litesplit.errors import InputMismatch


def one_sample(runner: ModelRunner, inputs: Mapping[str, Any] | None, options: RunOptions, seed: int = 0) -> Request:
    """A request of one sample, which without inputs is random."""
    arrays = random_sample(runner.model, runner.signature(options.signature), seed) if inputs is None else inputs
    request = runner.request(arrays, options)
    if (count := request.samples.count) > 1:
        raise InputMismatch(f"The inputs hold {count} samples, but this takes one: send the first alone.")
    return request


def compare(runner: ModelRunner, request: Request, tolerance: float | None = None) -> Comparison:
    """Compare strictly: the outputs from the plan as it serves, and the inner tensors from a second, unfused run."""
    return run_to_end(comparing(runner, request, tolerance))


def comparing(runner: ModelRunner, request: Request, tolerance: float | None) -> Generator[object, None, Comparison]:
    """`compare`, which pauses between its runs and within them."""
    signature = request.signature
    precision = request.precision
    loaded = runner.loaded
    graph = runner.model.graphs[signature.subgraph]
    runner.memory.check_comparison(signature, tuple(request.samples.shapes.values()), request.need)
    folded = constant_nodes(graph)
    writers = {
        tensor: (position, node.op)
        for position, node in enumerate(() if loaded.unliftable_because else graph.nodes)
        for tensor in node.outputs
        if position not in folded and tensor != ABSENT and graph.tensors[tensor].dtype not in (*OPAQUE, *PACKED)
    }
    opened = _with_outputs(signature, writers) if writers else signature
    reference = LoadedModel(runner.model, runner.device, loaded.threads, floats_on_reference=True)
    oracle = reference.assemble(opened, (), Precision.EXACT)
    wanted = (yield from oracle.running_one(request.batch)).sample()
    limit = TOLERANCES[precision].reference if tolerance is None else tolerance

    integers_must_equal = precision is Precision.EXACT and tolerance is None
    floats = _rounded_floats(graph, writers) if integers_must_equal else []
    excused: set[int] = set()

    def running(asked: Signature) -> Generator[object, None, Batch]:
        yield PAUSE
        executable = runner.assemble(
            asked, request.target_options, precision, partial(request.samples.sample, 0), strict=True
        )
        yield PAUSE
        return (yield from executable.running_one(request.batch))

    def difference(got: Mapping[int, Array], right: Mapping[int, Array], index: int) -> OutputDifference:
        tensor = graph.tensors[index]
        must_equal = integers_must_equal and tensor.dtype.numpy.kind in "iub"
        return _difference(got[index], right[index], tensor, 0 if must_equal else limit)

    def differences(got: Mapping[int, Array], indices: Collection[int]) -> dict[int, OutputDifference]:
        """Each tensor's difference. One is excused if our floats agree, and LiteRT gives it too from those."""
        found = {index: difference(got, wanted, index) for index in indices}
        suspects = {index for index in _computed_from(graph, floats) if index in found and found[index].diverges}
        if suspects:
            ours = got if got.keys() >= set(floats) else run_to_end(running(_with_outputs(signature, floats))).sample()
            again = _run_from_floats(reference, opened, request.batch, {index: ours[index] for index in floats})
            wrong = [index for index in floats if difference(ours, again, index).diverges]
            for index in suspects - _computed_from(graph, wrong):
                if not difference(got, again, index).diverges:
                    found[index] = replace(found[index], diverges=False)
                    excused.add(index)
        return found

    served = yield from running(signature)
    of_outputs = differences(served.sample(), signature.outputs.values())
    outputs = {name: of_outputs[index] for name, index in signature.outputs.items()}
    unfused = yield from running(opened)
    yield PAUSE
    inner = differences(unfused.sample(), writers)
    tensors = tuple(
        TensorDifference(**json_fields(inner[i]), index=i, name=graph.tensors[i].name, node=node, op=op)
        for i, (node, op) in writers.items()
    )
    pieces = [segment.piece for segment in oracle.segments if isinstance(segment, LiteRtSegment)]
    on_reference = all(needs_reference(loaded.lifted.model, piece, floats_too=True) for piece in pieces)
    return Comparison(
        target=request.target_options.target,
        signature=signature.key,
        precision=precision,
        tolerance=limit,
        kernels="reference" if on_reference else "optimised",
        agrees=not any(output.diverges for output in outputs.values()),
        first_divergence=next((tensor for tensor in tensors if tensor.diverges), None),
        outputs=outputs,
        tensors=tensors,
        partitions=tuple(served.ran),
        note=_rounding_note(*min(writers[index] for index in excused)) if excused else None,
    )


def _with_outputs(signature: Signature, tensors: Collection[int]) -> Signature:
    return replace(signature, outputs={str(tensor): tensor for tensor in (*tensors, *signature.outputs.values())})


def _rounding_note(node: int, op: str) -> str:
    return (
        f"From node {node} ({op}) on, some values differ only because floats that agree were rounded to different "
        "integers. Given the same floats, LiteRT computes the same integers, so these do not count as diverging."
    )


def _unclamped(values: Array) -> Array:
    """The values with the largest floats as infinities, as only the reference kernels clamp an attention mask."""
    if values.dtype != np.float32:
        return values
    return np.where(np.abs(values) == np.finfo(np.float32).max, np.copysign(np.inf, values), values)


def _difference(got: Array, wanted: Array, tensor: Tensor, limit: float) -> OutputDifference:
    got, wanted = (_unclamped(dequantized(values, tensor)) for values in (got, wanted))
    error = relative_error(got, wanted)
    largest = np.inf
    if got.shape == wanted.shape and got.dtype.kind not in "OS":
        wide = complex if got.dtype.kind == "c" else float
        got, wanted = got.astype(wide), wanted.astype(wide)
        differs = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
        largest = float(np.abs(got[differs] - wanted[differs]).max(initial=0))
    return OutputDifference(
        dtype=tensor.dtype.value,
        shape=wanted.shape,
        relative_error=error if np.isfinite(error) else None,
        max_abs_error=largest if np.isfinite(largest) else None if error else 0,
        diverges=bool(error > limit),
    )


def _writes_integers(graph: Graph, node: Node) -> bool:
    return any(graph.tensors[index].dtype.numpy.kind in "iub" for index in node.outputs if index != ABSENT)


def _rounded_floats(graph: Graph, computed: Collection[int]) -> list[int]:
    """The floats among the `computed` tensors from which a node makes integers."""
    read = (index for node in graph.nodes if _writes_integers(graph, node) for index in node.inputs)
    return sorted({index for index in read if index in computed and graph.tensors[index].dtype.numpy.kind == "f"})


def _computed_from(graph: Graph, sources: Iterable[int]) -> set[int]:
    """These tensors, and all that depend on them."""
    reached = set(sources)
    for node in graph.nodes:
        if not reached.isdisjoint(node.present_inputs):
            reached.update(node.outputs)
    return reached


def _run_from_floats(
    reference: LoadedModel, signature: Signature, single: Batch, floats: Mapping[int, Array]
) -> dict[int, Array]:
    """LiteRT's outputs where the nodes that make integers read these floats. It still computes its own beside them."""
    graphs = list(reference.file.graphs)
    graph = graphs[signature.subgraph]
    editor = GraphEditor(graph)
    given = {index: editor.input(values.shape, graph.tensors[index].dtype) for index, values in floats.items()}
    editor.nodes = [rewire(node, given) if _writes_integers(graph, node) else node for node in graph.nodes]
    graphs[signature.subgraph] = editor.graph()
    model = replace(reference.file, graphs=tuple(graphs))
    inputs = {str(index): index for index in (*signature.inputs.values(), *given.values())}
    edited = LoadedModel(model, reference.device, reference.threads, floats_on_reference=True)
    values = single.sample() | {given[index]: array for index, array in floats.items()}
    return (
        edited.assemble(replace(signature, inputs=inputs), (), Precision.EXACT)
        .run_one(Batch.of_sample(values))
        .sample()
    )
