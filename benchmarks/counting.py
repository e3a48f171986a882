"""What a stage would ask of a GPU, counted on any device."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from litesplit.engine.options import Precision, RunOptions
from litesplit.engine.runtime.backends.torch.device import Device
from litesplit.engine.runtime.backends.torch.own_kernels.selection import KernelSelector
from litesplit.engine.runtime.backends.torch.own_kernels.toolchain import OwnKernels
from litesplit.engine.runtime.backends.torch.tiers.compiling import example_arguments, export
from litesplit.engine.runtime.backends.torch.tracing.recording import Stage
from litesplit.engine.runtime.ops.torch_dtypes import to_torch
from litesplit.engine.runtime.runner import ModelRunner
from litesplit.engine.tensors.measuring import random_sample
from litesplit.engine.tflite.reader import read_model

_FREE = ("_unsafe_view", "empty", "empty_like", "new_empty")


@dataclass
class Kernels:
    """One for each call into ATen that computes or copies, and for each of our own kernels, which are not run."""

    names: list[str] = field(default_factory=list)
    written_bytes: int = 0
    # Copies that only change the layout, and convolutions that must make one, after the first convolution.
    layout_copies: int = 0
    pending_copies: int = 0

    def add(self, name: str, args: Any, result: Any) -> None:
        if name == "convolution":
            is_channels_last = args[0].movedim(1, -1).is_contiguous()
            if name in self.names:
                self.layout_copies += self.pending_copies + (not is_channels_last)
            self.pending_copies = 0
        self.pending_copies += name == "clone"
        self.names.append(name)
        if not name.endswith("_"):
            self.written_bytes += tree_leaves(result)[0].nbytes


class _Dispatched(TorchDispatchMode):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        if name == "launch":
            tensors, _, rows, shape, dtype = args
            result = tensors[0].new_zeros(rows, *shape, dtype=dtype)
        else:
            result = function(*args, **(kwargs or {}))
        if not function.is_view and name not in _FREE:
            self.kernels.add(name, args, result)
        return result


class _FusedOnCuda(TorchFunctionMode):
    """Elsewhere torch spells out an RMS norm before it reaches the dispatcher."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ != "rms_norm":
            return function(*args, **(kwargs or {}))
        self.kernels.add("rms_norm", args, args[0])
        return torch.empty_like(args[0])


def traced_with_kernels(content: bytes, precision: Precision) -> KernelSelector:
    """Of the model's first torch partition, traced with our own kernels on offer. It needs no Triton."""
    runner = ModelRunner(read_model(content), Device(torch.device("cpu"), kernels=OwnKernels()), strict=True)
    key, signature = next(iter(runner.signatures.items()))
    request = runner.request(random_sample(runner.model, signature), RunOptions(key, precision=precision))
    segment, sample = runner.executable(request).segments[0], request.batch.sample()
    inputs = [to_torch(sample[tensor]) for tensor in segment.piece.inputs]
    return segment.program.first_trace(tuple(x.shape for x in inputs), lambda: inputs).selector


def kernels_of(stage: Stage, device: torch.device | str = "cpu", rows: int = 1) -> Kernels:
    inputs = [torch.zeros(rows, *spec.shape, dtype=spec.dtype, device=device) for spec in stage.inputs]
    kernels, stage = Kernels(), stage.load()
    with _FusedOnCuda(kernels), _Dispatched(kernels):
        stage.mapped(rows, *inputs)
    return kernels


def graph_breaks(stage: Stage, precision: Precision, device: torch.device) -> int:
    """In the function that the compiled tier hands to `torch.compile`."""
    if not len(stage):
        return 0
    inputs = [torch.zeros(2, *spec.shape, dtype=spec.dtype, device=device) for spec in stage.inputs]
    job, constants = export(stage, inputs, precision, "")
    with tempfile.TemporaryDirectory() as folder:
        function, _ = example_arguments(job, Path(folder) / "stage.py")
        # A stage that only passes its inputs on makes no graph, which counts as -1.
        return max(int(torch._dynamo.explain(function)(*constants, *inputs).graph_break_count), 0)
