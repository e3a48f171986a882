"""LiteRT's interpreter, under each of its kernel sets."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, InterpreterWithCustomOps, OpResolverType
from ai_edge_litert.pywrap_genai_ops import GenAIOpsRegisterer

from litesplit.engine.litert.workarounds import with_channel_scales
from litesplit.engine.tflite.dtypes import Array, Shape
from litesplit.engine.tflite.extract import extract
from litesplit.engine.tflite.graph import Graph, Node, Signature, TfliteModel
from litesplit.engine.tflite.writer import write_model

LITERT_ERRORS = (RuntimeError, ValueError)


def open_interpreter(content: bytes, reference: bool = False, threads: int = 1, xnnpack: bool = True) -> Any:
    """An interpreter that also has the kernels of LiteRT's generative operators. See `with_channel_scales` too."""
    optimized = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return InterpreterWithCustomOps(
        [GenAIOpsRegisterer],
        model_content=with_channel_scales(content),
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF if reference else optimized,
        num_threads=threads,
    )


def is_from_xnnpack(error: Exception) -> bool:
    return "xnnpack" in str(error).lower()


def open_without_delegates(content: bytes) -> Any:
    """An interpreter as an app has it before it adds a delegate or a kernel."""
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(model_content=content, experimental_op_resolver_type=kernels)


def resize(interpreter: Any, inputs: Sequence[int], arrays: Sequence[Array]) -> None:
    for index, array in zip(inputs, arrays, strict=True):
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()


def invoke(interpreter: Any, inputs: Sequence[int], arrays: Sequence[Array], outputs: Sequence[int]) -> list[Array]:
    for index, array in zip(inputs, arrays, strict=True):
        if array.size:
            interpreter.set_tensor(index, array)
    interpreter.invoke()
    return [check_strings(_read(interpreter, index)) for index in outputs]


def call_signature(interpreter: Any, signature: Signature, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The outputs of one of `TfliteModel.entry_points`, for inputs of any shape."""
    if interpreter.get_signature_list():
        named = interpreter.get_signature_runner(signature.key)(**inputs)
        return {name: check_strings(np.asarray(named[name])) for name in signature.outputs}
    indices, arrays = list(signature.inputs.values()), [inputs[name] for name in signature.inputs]
    resize(interpreter, indices, arrays)
    outputs = invoke(interpreter, indices, arrays, list(signature.outputs.values()))
    return dict(zip(signature.outputs, outputs, strict=True))


def check_strings(array: Array) -> Array:
    """The array, or a `ValueError` if it lacks strings. LiteRT gives None for each that a tensor's bytes lack."""
    if array.dtype.kind == "O" and any(string is None for string in array.flat):
        raise ValueError("an output holds fewer strings than its shape says")
    return array


def _read(interpreter: Any, index: int) -> Array:
    try:
        return np.asarray(interpreter.get_tensor(index))
    except ValueError:
        # LiteRT will not give out a tensor that became empty as the model ran, such as a WHERE that found nothing.
        shape = prepared_shape(interpreter, 0, index)
        if 0 not in shape:
            raise
        return np.empty(shape, interpreter._interpreter.TensorType(index, 0))


def prepared_shape(interpreter: Any, subgraph: int, index: int) -> Shape:
    """A tensor's present shape in the interpreter.

    This uses a private method, as the public one describes every tensor at once and skips those without a name.
    """
    return tuple(interpreter._interpreter.TensorSize(index, subgraph).tolist())


def as_main_graph(model: TfliteModel, subgraph: int, piece: Graph) -> tuple[bytes, dict[int, int]]:
    """A file whose main graph is `piece`, a form of that subgraph, and the index that each tensor has there."""
    if model.source and subgraph == 0 and model.is_only_entry(0):
        return model.source, {index: index for index in range(len(piece.tensors))}
    small, places = extract(model, piece)
    return write_model(small), places


def explain(error: Exception, nodes: Sequence[Node]) -> str:
    """LiteRT's message, naming the node as the file does."""
    text = " ".join(str(error).split())
    numbers = [int(number) for number in re.findall(r"Node number (\d+)", text)]
    detail = re.sub(r"Node number \d+ \(.*?\) failed to \w+\.?|\S+\.(?:cc|h):\d+ ", "", text).strip(" .")
    where = str(nodes[numbers[-1]]) if numbers and numbers[-1] < len(nodes) else "the model"
    if "variable != nullptr" in detail:
        detail = "it reads a variable that nothing has assigned yet"
    return f"{where}: {detail[:400] or 'LiteRT gives no reason'}"
