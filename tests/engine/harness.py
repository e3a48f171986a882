"""Building small models, running them through the engine, and holding the results against LiteRT."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from ai_edge_litert.interpreter import OpResolverType
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from litesplit.engine.litert.kernel_sets import has_reference_kernel
from litesplit.engine.litert.workarounds import with_cleared_slots
from litesplit.engine.options import Precision, TargetOptions
from litesplit.engine.runtime.backends.batch import Batch
from litesplit.engine.runtime.backends.executable import complete
from litesplit.engine.runtime.backends.torch.device import open_device
from litesplit.engine.runtime.ops.torch_dtypes import to_torch
from litesplit.engine.runtime.runner import ModelRunner
from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import ABSENT, TfliteModel
from litesplit.engine.tflite.reader import read_model
from litesplit.engine.tflite.writer import model_bytes, write_model
from tests.shared_models import Oracle

# Relative and absolute. Integers have none.
TOLERANCE = {"float16": (1e-2, 1e-2), "bfloat16": (2e-2, 2e-2), "float64": (1e-12, 1e-12)}
FLOAT32_TOLERANCE = (2e-5, 2e-5)


@dataclass(frozen=True)
class T:
    """A tensor of a case. Its values are given, or drawn from `span`, and are fed unless it is constant."""

    dtype: str
    shape: tuple = ()
    span: tuple | None = None
    values: object = None
    constant: bool = False
    fields: dict = field(default_factory=dict)

    def between(self, low, high):
        return replace(self, span=(low, high))

    def q(self, scale, zero_point=0, axis=0):
        return replace(self, fields=self.fields | {"quantization": affine(scale, zero_point, axis)})

    @property
    def const(self):
        return replace(self, constant=True)

    @property
    def state(self):
        return replace(self, fields=self.fields | {"is_variable": True})

    def draw(self, rng):
        dtype = DType(self.dtype)
        if self.values is not None:
            return np.asarray(self.values, dtype.numpy)
        if dtype is DType.BOOL:
            return np.asarray(rng.random(self.shape) < 0.5)
        if dtype.numpy.kind not in "iu":
            real, imaginary = rng.uniform(*(self.span or (-2, 2)), (2, *self.shape))
            return np.asarray(real + 1j * imaginary if dtype.numpy.kind == "c" else real).astype(dtype.numpy)
        lowest = -(1 << dtype.bits - 1) if dtype.numpy.kind == "i" else 0
        low, high = self.span or (
            (lowest, lowest + (1 << dtype.bits) - 1) if dtype.bits <= 16 else (max(lowest, -50), 50)
        )
        drawn = rng.integers(low, high, self.shape, endpoint=True)
        extremes = rng.choice([low, high], self.shape)
        return np.asarray(np.where(rng.random(self.shape) < 0.1, extremes, drawn), dtype.numpy)

    def __str__(self):
        marks = "q" * ("quantization" in self.fields) + "c" * self.constant
        return f"{self.dtype}{marks}[{'x'.join(map(str, self.shape))}]"


def typed(dtype):
    return lambda *shape: T(dtype, shape)


f32, f16, f64, c64, flags = map(typed, ("float32", "float16", "float64", "complex64", "bool"))
i4, i8, i16, i32, i64, u8, u16, u32 = map(
    typed, ("int4", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")
)


def fed(values, dtype="int32"):
    return T(dtype, np.shape(values), values=values)


def const(values, dtype="int32"):
    return fed(values, dtype).const


@dataclass(frozen=True, eq=False)
class Case:
    op: str
    inputs: tuple
    outputs: tuple
    options: dict
    # A part of the reason for which torch declines the node.
    refused: str | None = None
    # A part of the message with which the request fails.
    fault: str | None = None
    # The host must read a value, so the node is neither captured nor run on `meta`.
    host: bool = False
    # With the cause, where the reference kernels do not give the right answer or the usual tolerance does not hold.
    kernels: OpResolverType | None = None
    tolerance: float | None = None
    # The result hangs on digits that only `exact` keeps.
    cancels: bool = False
    # Another row with more time steps and the same kernels, which `meta` would take seconds over.
    prolongs: bool = False

    def __str__(self):
        options = (f"{name}={value}" for name, value in self.options.items() if isinstance(value, int | float))
        return "-".join([self.op, *map(str, filter(None, self.inputs[:3])), *options])

    @cached_property
    def content(self):
        rng, builder = np.random.default_rng(0), GraphBuilder()

        def add(spec):
            if spec is None:
                return ABSENT
            if spec.constant:
                return builder.constant(spec.draw(rng), spec.dtype, **spec.fields)
            make = builder.tensor if spec.fields.get("is_variable") else builder.input
            return make(spec.shape, spec.dtype, **spec.fields)

        def written(specs):
            return tuple(builder.tensor(spec.shape, spec.dtype, **spec.fields) for spec in specs)

        inputs, outputs, options = [add(spec) for spec in self.inputs], written(self.outputs), dict(self.options)
        builder.node(self.op, inputs, outputs, intermediates=written(options.pop("intermediates", ())), **options)
        return write_model(TfliteModel((builder.graph(*outputs),)))

    def sample(self, seed):
        rng = np.random.default_rng(seed + 1)
        specs = [spec for spec in self.inputs if spec and not spec.constant and not spec.fields.get("is_variable")]
        return dict(
            zip(read_model(self.content).entry_points[0].inputs, (spec.draw(rng) for spec in specs), strict=True)
        )


def case(op, *inputs, out=None, **options):
    """The output is like the first input unless `out` gives a tensor, a list of them or a count."""
    first = T(inputs[0].dtype, fields=inputs[0].fields)
    outputs = [first] * (out or 1) if not out or isinstance(out, int) else out if isinstance(out, list) else [out]
    marks = {name: options.pop(name) for name in Case.__annotations__ if name in options}
    return Case(op, inputs, tuple(outputs), options, **marks)


def oracle_for(content, kernels=None, key=None):
    model = read_model(content)
    if kernels is None:
        nodes = [(node, graph) for graph in model.graphs for node in graph.nodes]
        kernels = (
            OpResolverType.BUILTIN_REF if all(has_reference_kernel(*pair) for pair in nodes) else OpResolverType.AUTO
        )
    # LiteRT leaves old memory in a detector's unused slots.
    content = model_bytes(with_cleared_slots(model))
    return Oracle(content, next(s for s in model.entry_points if key in (None, s.key)), kernels)


class Engine:
    """One signature of a model in a strict runner, row by row and with no check of the inputs."""

    def __init__(
        self, content, device=None, target="torch", precision=Precision.EXACT, key=None, claimed=None, **runner
    ):
        self.runner = ModelRunner(read_model(content), device or open_device("cpu"), strict=True, **runner)
        self.loaded, self.signature = (
            self.runner.loaded,
            self.runner.signature(key or next(iter(self.runner.signatures))),
        )
        if claimed is None:
            self.executable = self.runner.assemble(self.signature, TargetOptions(target), precision, dict, strict=True)
        else:
            self.executable = self.loaded.assemble(self.signature, claimed, precision)

    def row(self, sample, state=None):
        return Batch.of_sample({self.signature.inputs[name]: array for name, array in sample.items()}, state=state)

    def rows(self, samples, states=None):
        rows = [self.row(*each) for each in zip(samples, states or [None] * len(samples), strict=True)]
        complete(self.executable.run(rows))
        return rows

    def outputs(self, row):
        if row.error:
            raise row.error
        return {name: row.values[index][0, ...] for name, index in self.signature.outputs.items()}

    def on_torch(self, row):
        """The row's outputs, given that torch computed all of them."""
        outputs = self.outputs(row)
        assert [(ran.backend, ran.note) for ran in row.ran] == [("torch", None)]
        return outputs


def assert_same(got, wanted, tolerance=None):
    assert got.keys() == wanted.keys()
    for name, right in wanted.items():
        ours = got[name]
        assert (ours.dtype, ours.shape) == (right.dtype, right.shape)
        if right.dtype.kind in "iubO":
            np.testing.assert_array_equal(ours, right)
        else:
            rtol, atol = (
                (tolerance, tolerance) if tolerance is not None else TOLERANCE.get(right.dtype.name, FLOAT32_TOLERANCE)
            )
            np.testing.assert_allclose(ours.astype(complex), right.astype(complex), rtol, atol)


def assert_matches_litert(content, samples, device=None, kernels=None, tolerance=None, steps=1, **how):
    """Runs the samples as one batch, `steps` times over with their state, and gives the last rows."""
    engine, states = Engine(content, device, **how), None
    oracles = [oracle_for(content, kernels, how.get("key")) for _ in samples]
    for step in range(steps):
        turned = samples[step % len(samples) :] + samples[: step % len(samples)]
        rows = engine.rows(turned, states)
        for row, sample, oracle in zip(rows, turned, oracles, strict=True):
            on_torch_alone = how.get("target", "torch") == "torch" and "claimed" not in how
            assert_same(engine.on_torch(row) if on_torch_alone else engine.outputs(row), oracle(sample), tolerance)
        states = [row.state for row in rows]
    return rows


class CudaRules(TorchDispatchMode):
    """Rejects what a CPU lets pass and CUDA does not: host tensors inside a stage, and integer products and pooling."""

    FLOATS_ONLY = ("mm", "bmm", "addmm", "baddbmm", "mv", "dot", "convolution", "max_pool", "avg_pool", "upsample")

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta or not tensor.dim() for tensor in tensors), f"{function} takes a host tensor"
        assert not any(t.dtype in (torch.uint16, torch.uint32, torch.uint64) for t in tensors), function
        if function.overloadpacket.__name__.startswith(self.FLOATS_ONLY):
            assert all(tensor.is_floating_point() for tensor in tensors), f"{function} takes integers"
        return function(*args, **(kwargs or {}))


class OldestTorchRules(TorchFunctionMode):
    """Rejects what vmap has no rule for in the oldest torch that we support."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.view and isinstance(args[-1], torch.dtype):
            assert not torch._C._functorch.is_batchedtensor(args[0]), "torch 2.11 cannot map this: use bit_cast"
        return function(*args, **(kwargs or {}))


def run_on_meta(content, sample, precision=Precision.EXACT, key=None):
    """Traces and runs the model with no data at all, so that reading a value on the host raises."""
    engine = Engine(content, open_device("meta"), precision=precision, key=key)
    (segment,) = engine.executable.segments
    values = {engine.signature.inputs[name]: array for name, array in sample.items()}
    values |= {slot.before: engine.loaded.initial_state[slot.key] for slot in engine.executable.slots}
    examples = [to_torch(values[tensor]).to("meta") for tensor in segment.piece.inputs]
    trace = segment.program.first_trace(tuple(example.shape for example in examples), lambda: examples)
    assert trace.resume_at is None, "the trace stops for the host"
    stage = trace.selector.torch_stage.load()
    with CudaRules(), OldestTorchRules():
        for rows in 1, 3:
            results = stage.mapped(rows, *(example.expand(rows, *example.shape) for example in examples))
            assert all(result.is_meta and len(result) == rows for result in results)
    return stage
