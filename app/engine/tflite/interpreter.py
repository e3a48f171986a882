"""LiteRT's interpreter, under each of its kernel sets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from litesplit.engine.dtypes import Array, Shape

LITERT_ERRORS = (RuntimeError, ValueError)


def open_interpreter(content: bytes, reference: bool = False, threads: int = 1) -> Any:
    kernels = OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO
    return Interpreter(model_content=content, experimental_op_resolver_type=kernels, num_threads=threads)


def open_without_delegates(content: bytes) -> Any:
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
