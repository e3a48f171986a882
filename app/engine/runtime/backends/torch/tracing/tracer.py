"""Turning nodes into a `Recording`, by running their lowerings once on tensors of the shapes at hand."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from litesplit.engine.options import Precision
from litesplit.engine.runtime.backends.torch.tracing.recording import (
    RecordedOption,
    Recording,
    Spec,
    Step,
    Weights,
    is_view,
)
from litesplit.engine.runtime.ops.context import Kernel, KernelOption, Op, Operand, Refused, Value, value_of
from litesplit.engine.runtime.ops.lowering import lower
from litesplit.engine.runtime.ops.torch_dtypes import TORCH_DTYPES
from litesplit.engine.runtime.passes.fusion.fuser import Fuser
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, TfliteModel


class PeakMemory(TorchDispatchMode):
    """Measures what torch functions hold at once, temporaries included, alike on every device."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak_bytes = 0
        self._live: list[tuple[StorageWeakRef, int]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Guarding against the compiler would import it, which takes seconds."""
        return False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not (function.is_view or function._schema.is_mutable):
            live = dict(entry for entry in self._live if not entry[0].expired())
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if isinstance(tensor, torch.Tensor):
                    live[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
            self._live = list(live.items())
            self.peak_bytes = max(self.peak_bytes, sum(live.values()))
        return result


Scope = dict[int, Value]
# Past this many steps a loop is no longer unrolled.
_MAX_STEPS = 40_000
# The temporaries of a step on less than this are not worth the time that measuring them takes.
_MEASURED_FROM_BYTES = 4096


class Tracer:
    def __init__(self, model: TfliteModel, precision: Precision, weights: Weights, has_kernels: bool) -> None:
        self.model = model
        self.precision = precision
        self.weights = weights
        self.has_kernels = has_kernels
        self.lower = Fuser().lower if weights.fuses else lower
        self.recording = Recording(weights)
        self.steps = self.recording.steps
        self.faults: list[tuple[Value, Exception]] = []

    def input(self, example: torch.Tensor) -> Value:
        """Add an input. All must be added before the first step."""
        self.recording.inputs.append(Spec.of(example))
        return Value(example, self.recording.add_slot(example))

    def _slot_of(self, value: Value | None) -> int:
        if value is None:
            return self.recording.add_slot(None)
        return self.recording.add_constant(value) if value.slot is None else value.slot

    def _example(self, value: Value) -> torch.Tensor:
        """The tensor to trace with. A constant is not kept on the device while a kernel may replace its step."""
        if not value.known:
            return value.tensor
        return self.weights.copy_to_device(value) if self.has_kernels else self.weights.keep_on_device(value)

    def apply(self, kernel: Kernel, args: Sequence[Value | None]) -> list[Value]:
        if all(value is None or value.known for value in args):
            return [Value(tensor) for tensor in as_sequence(kernel(*(value and value.tensor for value in args)))]
        reads = tuple(map(self._slot_of, args))
        tensors = [value and self._example(value) for value in args]
        is_large = sum(value.tensor.nbytes for value in args if value and not value.known) >= _MEASURED_FROM_BYTES
        with PeakMemory() if is_large else nullcontext() as measured:
            results = as_sequence(kernel(*tensors))
        writes = tuple(map(self.recording.add_slot, results))
        nbytes = sum(result.nbytes for result in results)
        peak = max(measured.peak_bytes if measured else 0, nbytes)
        self.steps.append(Step(kernel=kernel, reads=reads, writes=writes, nbytes=nbytes, peak_bytes=peak))
        if len(tensors) == 1 and isinstance(tensors[0], torch.Tensor):
            views = (slot for slot, result in zip(writes, results, strict=True) if is_view(result, tensors[0]))
            self.recording.views.update(dict.fromkeys(views, reads[0]))
        return [Value(tensor, slot) for tensor, slot in zip(results, writes, strict=True)]

    def offer(self, op: Op, result: Value, offer: KernelOption) -> None:
        assert result.slot is not None
        reads = tuple(self._slot_of(value_of(arg)) for arg in offer.args)
        table = None if offer.table is None else self._slot_of(offer.table)
        self.recording.offers[result.slot] = RecordedOption(
            node=op.node, form=offer.form, reads=reads, table=table, activation=offer.activation
        )

    def cached(self, key: Hashable, make: Callable[[], list[Value]]) -> list[Value]:
        return self.weights.cached((self.precision, key), make)

    def guard(self, flag: Value, error: Exception) -> None:
        if not flag.known:
            self.faults.append((flag, error))
        elif flag.tensor:
            raise error

    def can_unroll(self) -> bool:
        return len(self.steps) < _MAX_STEPS

    def inline(self, subgraph: int, args: Sequence[Value]) -> list[Value]:
        graph = self.model.graphs[subgraph]
        scope = dict(zip(graph.inputs, args, strict=True))
        for node in graph.nodes:
            self.run(node, graph, scope)
        return [self.read(graph, scope, index) for index in graph.outputs]

    def read(self, graph: Graph, scope: Scope, index: int) -> Value:
        tensor = graph.tensors[index]
        if index in scope:
            return scope[index]
        if tensor.is_constant:
            return self.weights.constant(tensor)
        # An empty constant has no data. LiteRT also lets a node name any tensor without, if its kernel never looks.
        return Value(torch.zeros((0, 0) if tensor.size else tensor.shape, dtype=TORCH_DTYPES[tensor.dtype]))

    def run(self, node: Node, graph: Graph, scope: Scope) -> None:
        """Lower the node, and add its results to `scope`. If that fails, the trace is as it was."""
        values = [None if index == ABSENT else self.read(graph, scope, index) for index in node.inputs]
        operands = [
            Operand(graph.tensors[index], value) if value else None
            for index, value in zip(node.inputs, values, strict=True)
        ]
        op = Op(node=node, graph=graph, operands=operands, recorder=self)
        steps, faults = len(self.steps), len(self.faults)
        try:
            is_static = all(value is None or value.is_static for value in values)
            results = self.cached((node, *values), lambda: lower(op)) if is_static else self.lower(op)
        except BaseException:
            del self.steps[steps:], self.faults[faults:]
            raise
        for index, value in zip(node.outputs, results, strict=True):
            declared = graph.tensors[index].dtype
            may_be_half = TORCH_DTYPES[declared] is torch.float32 and self.precision is Precision.FP16
            if value.tensor.dtype is not TORCH_DTYPES[declared] and not may_be_half:
                raise Refused(f"{node} gives {value.tensor.dtype}, where the file declares {declared}")
            scope[index] = value
        scope.update((node.inputs[position], value) for position, value in op.updates.items())

    def finish(self, results: Sequence[Value]) -> Recording:
        if self.faults:
            flags = self.apply(lambda *flags: torch.stack(flags), [flag for flag, _ in self.faults])
            results = [*results, *flags]
        self.recording.results = [self._slot_of(value) for value in results]
        self.recording.faults = [error for _, error in self.faults]
        return self.recording


def as_sequence(result: torch.Tensor | Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    return [result] if isinstance(result, torch.Tensor) else result
