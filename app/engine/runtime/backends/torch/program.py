"""A graph on torch, for any input shapes: a cache of traces, split wherever the host must read a value."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count

import torch
from cachetools import LRUCache

from litesplit.engine.options import Precision
from litesplit.engine.runtime.backends.torch.device import Device
from litesplit.engine.runtime.backends.torch.own_kernels.selection import KernelSelector, Selection
from litesplit.engine.runtime.backends.torch.tracing.recording import Recording, Weights
from litesplit.engine.runtime.backends.torch.tracing.tracer import Scope, Tracer, as_sequence
from litesplit.engine.runtime.ops.context import Kernel, NeedsHost, NeedsValue, Value
from litesplit.engine.runtime.ops.torch_dtypes import TORCH_DTYPES
from litesplit.engine.tflite.dtypes import Shape
from litesplit.engine.tflite.graph import Graph, TfliteModel
from litesplit.errors import DeadlineExceeded

CACHED_TRACES = 64
# Kernels are compiled at once for a graph's first traces. A later trace must first run a few times.
_TRACES_COMPILED_AT_ONCE, _RUNS_BEFORE_COMPILING = 4, 3
# What a recorded step, with its closure and its place in a stage, takes in Python's objects.
_STEP_BYTES = 2048
_USES = count()
Live = dict[int, torch.Tensor]


class RowsDiverge(Exception):
    """The rows of a batch take different paths through the graph, and must run one by one."""


@dataclass(eq=False)
class Trace:
    """A recording, the selector of the stages that run it, and what comes after it."""

    recording: Recording
    selector: KernelSelector
    # The node that the next trace starts at. None after the last, whose stage gives the graph's outputs.
    resume_at: int | None = None
    # The tensors that the stage passes to the next trace, and those that are known on the host.
    live: Sequence[int] = ()
    known: Mapping[int, Value] = field(default_factory=dict)
    # Before resuming, either read these tensors on the host or run the node there.
    host_reads: Sequence[int] = ()
    host_kernel: Kernel | None = None
    # Orders the traces of all programs by their latest use.
    last_used: int = 0

    @cached_property
    def nbytes(self) -> int:
        """The memory of its steps, and of the constants that were folded for its shapes alone, such as masks."""
        # A broadcast takes less than its shape says, and a view of the weights less than their storage.
        sizes = {
            value.tensor.data_ptr(): min(value.tensor.nbytes, value.tensor.untyped_storage().nbytes())
            for value in (*self.recording.constants.values(), *self.known.values())
            if not value.is_static
        }
        return _STEP_BYTES * len(self.recording.steps) + sum(sizes.values())


@dataclass(eq=False, repr=False)
class Program:
    model: TfliteModel
    graph: Graph
    precision: Precision
    device: Device
    weights: Weights
    # The programs of the subgraphs that the host has called, which they all share.
    callees: dict[int, "Program"] = field(default_factory=dict)
    is_callee: bool = False

    def __post_init__(self) -> None:
        self.traces: LRUCache[Hashable, Trace] = LRUCache(CACHED_TRACES)
        self.last_use = {tensor: position for position, node in enumerate(self.graph.nodes) for tensor in node.inputs}
        self.last_use.update(dict.fromkeys(self.graph.outputs, len(self.graph.nodes)))

    def first_trace(self, shapes: tuple[Shape, ...], examples: Callable[[], Sequence[torch.Tensor]]) -> Trace:
        """The trace that starts at the graph's inputs, which is made from the `examples` if these shapes are new."""

        def make() -> Trace:
            with self.device.computing(self.precision), self.device.preparing():
                return self._trace(0, dict(zip(self.graph.inputs, examples(), strict=True)), {})

        return self._cached(shapes, make)

    def run(
        self, inputs: Sequence[torch.Tensor], rows: int, deadline: float, used: set[Selection], is_trial: bool = False
    ) -> Sequence[torch.Tensor]:
        """Run on inputs that have a leading axis of `rows`, as the outputs do. Adds the stages that ran to `used`."""
        live = dict(zip(self.graph.inputs, inputs, strict=True))
        if self.is_callee:
            trace = self._next_trace(None, 0, live, {})
        else:
            trace = self.first_trace(tuple(tuple(x.shape[1:]) for x in inputs), lambda: [x[0] for x in inputs])
        while True:
            self.device.progress()
            if time.monotonic() > deadline:
                raise DeadlineExceeded("The deadline passed while the model was still running: raise timeout_ms.")
            selector = trace.selector
            if rows > selector.max_rows:
                raise RowsDiverge
            # Our own kernels have no derivatives.
            needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in live.values())
            selection = Selection(selector.torch_stage) if needs_gradients else selector.select(rows, deadline)
            selection, results = selector.run(selection, rows, list(live.values()), is_trial)
            used.add(selection)
            if faults := trace.recording.faults:
                *results, flags = results
                if not flags.is_meta and flags.any():
                    raise RowsDiverge if rows > 1 else copy(faults[int(flags[0].byte().argmax())])
            if trace.resume_at is None:
                return results
            live = dict(zip(trace.live, results, strict=True))
            host_values = {tensor: _common_value(live.pop(tensor)) for tensor in trace.host_reads}
            if trace.host_kernel:
                self._run_on_host(trace, live, rows, partial(self._call, deadline, used, is_trial))
            trace = self._next_trace(trace, trace.resume_at + bool(trace.host_kernel), live, host_values)

    def _run_on_host(self, trace: Trace, live: Live, rows: int, call: Kernel) -> None:
        assert trace.host_kernel and trace.resume_at is not None
        if rows > 1:
            raise RowsDiverge
        node = self.graph.nodes[trace.resume_at]
        inputs = [
            live[tensor][0] if tensor in live else self.weights.keep_on_device(trace.known[tensor])
            for tensor in node.inputs
        ]
        outputs = as_sequence(trace.host_kernel(call, *inputs))
        live.update((tensor, output[None]) for tensor, output in zip(node.outputs, outputs, strict=True))

    def _call(
        self, deadline: float, used: set[Selection], is_trial: bool, subgraph: int, inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        if subgraph not in self.callees:
            self.callees[subgraph] = replace(self, graph=self.model.graphs[subgraph], is_callee=True)
        outputs = self.callees[subgraph].run([x[None] for x in inputs], 1, deadline, used, is_trial)
        return [output[0] for output in outputs]

    def _next_trace(self, previous: Trace | None, start: int, live: Live, host_values: Live) -> Trace:
        values = tuple((x.shape, _bytes_of(x)) for x in host_values.values())
        key = (previous, values, *((x.shape[1:], x.dtype) for x in live.values()))
        known = {**(previous.known if previous else {}), **{tensor: Value(x) for tensor, x in host_values.items()}}
        return self._cached(key, lambda: self._trace(start, {tensor: x[0] for tensor, x in live.items()}, known))

    def _cached(self, key: Hashable, make: Callable[[], Trace]) -> Trace:
        if (trace := self.traces.get(key)) is None:
            trace = self.traces[key] = make()
        trace.last_used = next(_USES)
        return trace

    def _trace(self, start: int, examples: Live, known: Scope) -> Trace:
        tracer = Tracer(self.model, self.precision, self.weights, has_kernels=self.device.kernels is not None)
        scope = {**known, **{tensor: tracer.input(example.detach()) for tensor, example in examples.items()}}
        for position, node in enumerate(self.graph.nodes[start:], start):
            try:
                tracer.run(node, self.graph, scope)
            except NeedsValue as needed:
                wanted = [t for t in node.inputs if t in scope and scope[t].slot == needed.value.slot]
                unknown = [t for t in node.inputs if t in scope and not scope[t].known]
                return self._partial_trace(tracer, scope, position, list(dict.fromkeys(wanted or unknown)), None)
            except NeedsHost as needed:
                scope.update((tensor, tracer.read(self.graph, scope, tensor)) for tensor in node.inputs)
                return self._partial_trace(tracer, scope, position, (), needed.kernel)
            for tensor in node.inputs + node.outputs:
                if self.last_use.get(tensor, position) <= position:
                    scope.pop(tensor, None)
        outputs = [tracer.read(self.graph, scope, tensor) for tensor in self.graph.outputs]
        return self._finish(tracer, outputs if self.is_callee else self._cast_to_declared(tracer, outputs))

    def _finish(self, tracer: Tracer, results: Sequence[Value]) -> Trace:
        recording = tracer.finish(results)
        waits = (kernels := self.device.kernels) and kernels.timer and len(self.traces) >= _TRACES_COMPILED_AT_ONCE
        runs = _RUNS_BEFORE_COMPILING if waits else 0
        return Trace(recording, KernelSelector(recording, self.device, self.precision, runs_to_wait=runs))

    def _cast_to_declared(self, tracer: Tracer, outputs: Sequence[Value]) -> list[Value]:
        torch_dtypes = (TORCH_DTYPES[self.graph.tensors[tensor].dtype] for tensor in self.graph.outputs)
        return [
            value if value.tensor.dtype is torch_dtype else tracer.apply(torch.Tensor.float, [value])[0]
            for value, torch_dtype in zip(outputs, torch_dtypes, strict=True)
        ]

    def _partial_trace(
        self, tracer: Tracer, scope: Scope, position: int, host_reads: Sequence[int], host_kernel: Kernel | None
    ) -> Trace:
        live = {tensor: value for tensor, value in scope.items() if not value.known}
        known = {tensor: value for tensor, value in scope.items() if value.known}
        trace = self._finish(tracer, list(live.values()))
        return replace(
            trace, resume_at=position, live=list(live), known=known, host_reads=host_reads, host_kernel=host_kernel
        )


def _bytes_of(x: torch.Tensor) -> bytes:
    return x.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes() if x.numel() else b""


def _common_value(rows: torch.Tensor) -> torch.Tensor:
    on_host = rows.detach().cpu()
    if len(on_host) > 1 and (on_host != on_host[0]).any():
        raise RowsDiverge
    return on_host[0].clone()
