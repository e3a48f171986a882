"""Stands in for the native object inside LiteRT's `Interpreter`, and takes over its `Invoke`.

The native object still holds the tensors and answers every other call, so indices, details, checks and exceptions are
LiteRT's own. The methods here have its names.
"""

import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from litesplit.engine.options import RunOptions
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.runtime.backends.batch import State
from litesplit.engine.runtime.runner import ModelRunner, SequenceState
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import Signature, TfliteModel
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import ExecutionFault, FallbackWarning
from litesplit.python.forking import never_free, register_after_fork
from litesplit.python.options import RunnerSettings, library_limits, warn_of_fallbacks

# A subgraph's index, and a tensor's within it.
TensorKey = tuple[int, int]


class InterpreterBackend:
    def __init__(self, native: Any, content: bytes, settings: RunnerSettings, options: RunOptions) -> None:
        self._native = native
        self._options = replace(options, any_shape=True)
        self._settings = settings
        self._model = _with_signature_per_subgraph(read_model(content, library_limits()))
        self._runner = settings.runners()(self._model)
        self._allocated: set[int] = set()
        self._state: State = {}
        # Outputs for which the native object has no memory, since their shapes depend on the inputs' values.
        self._dynamic_outputs: dict[TensorKey, Array] = {}
        self.last_run: Sequence[PartitionRun] = ()
        register_after_fork(self)

    @cached_property
    def _runner(self) -> ModelRunner:
        return self._settings.runners()(self._model)

    def _after_fork(self) -> None:
        never_free(vars(self).pop("_runner", None))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_native"), name)

    def AllocateTensors(self, subgraph: int = -1) -> Any:
        """-1 stands for the main subgraph."""
        result = self._native.AllocateTensors(subgraph)
        self._allocated.add(max(subgraph, 0))
        return result

    def ResizeInputTensor(self, index: int, shape: Array, strict: bool, subgraph: int = 0) -> Any:
        before = self._native.TensorSize(index, subgraph) if 0 <= index < self._native.NumTensors(subgraph) else None
        result = self._native.ResizeInputTensor(index, shape, strict, subgraph)
        if not np.array_equal(before, shape):  # type: ignore[arg-type]
            self._allocated.discard(subgraph)
            self._dynamic_outputs = {key: x for key, x in self._dynamic_outputs.items() if key[0] != subgraph}
        return result

    def Invoke(self, subgraph: int = 0) -> None:
        self.last_run = ()
        why = self._runner.loaded.unliftable_because
        if why or subgraph not in self._allocated:
            # Before the tensors are allocated, this raises LiteRT's own error.
            self._native.Invoke(subgraph)
            warnings.warn(f"The whole model ran on LiteRT, because {why}.", FallbackWarning, stacklevel=3)
            return
        signature = self._runner.signature(str(subgraph))
        inputs = {name: self._native.GetTensor(index, subgraph) for name, index in signature.inputs.items()}
        # Variable tensors live in the native object, where a script may read, set and reset them.
        slots = self._runner.loaded.lifted.slots.get(subgraph, ())
        variables = [key for slot in slots if slot.key == (key := (subgraph, slot.before))]
        state = SequenceState(self._state | {key: self._native.GetTensor(*key[::-1]) for key in variables})
        try:
            result = self._runner.run(inputs, replace(self._options, signature=signature.key), state)
        except ExecutionFault as fault:
            raise RuntimeError(str(fault)) from fault
        self._state = result.state.values or {}
        self.last_run = tuple(result.partitions)
        for key in variables:
            self._store(key, self._state[key])
        for name, index in signature.outputs.items():
            self._store((subgraph, index), result.outputs[name])
        warn_of_fallbacks(result.partitions, stacklevel=3)

    def _store(self, key: TensorKey, value: Array) -> None:
        subgraph, index = key
        self._dynamic_outputs.pop(key, None)
        if self._model.graphs[subgraph].tensors[index].is_constant:
            return
        if value.dtype.kind == "O":
            self._dynamic_outputs[key] = value
            return
        try:
            self._native.SetTensor(index, value, subgraph)
        except ValueError:
            self._dynamic_outputs[key] = value

    def GetTensor(self, index: int, subgraph: int = 0) -> Any:
        value = self._dynamic_outputs.get((subgraph, index))
        return self._native.GetTensor(index, subgraph) if value is None else value.copy()

    def TensorSize(self, index: int, subgraph: int = 0) -> Any:
        value = self._dynamic_outputs.get((subgraph, index))
        return self._native.TensorSize(index, subgraph) if value is None else np.array(value.shape, np.int32)

    def tensor(self, _owner: object, index: int, subgraph: int = 0) -> Any:
        value = self._dynamic_outputs.get((subgraph, index))
        return self._native.tensor(self._native, index, subgraph) if value is None else value

    def has_views(self) -> bool:
        """Whether an array from `tensor` is alive. Each refers to the native object, as do we and this call."""
        return sys.getrefcount(self._native) > 2


def _with_signature_per_subgraph(model: TfliteModel) -> TfliteModel:
    """The model with a signature for each entry subgraph, of all its inputs and outputs, as interpreters run it."""

    def whole(subgraph: int) -> Signature:
        graph = model.graphs[subgraph]
        named = [index for each in model.entry_points if each.subgraph == subgraph for index in each.outputs.values()]
        inputs, outputs = ({str(index): index for index in side} for side in (graph.inputs, (*graph.outputs, *named)))
        return Signature(key=str(subgraph), subgraph=subgraph, inputs=inputs, outputs=outputs)

    return replace(model, signatures=tuple(map(whole, sorted({0, *model.entry_subgraphs}))))
