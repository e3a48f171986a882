"""Running the built-in models on torch's kernels, on our own, and at each tier, against LiteRT."""

import logging
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path

import torch

from litesplit.doctor.models import FLOAT, INTEGER, SAMPLES, TrialModel
from litesplit.engine.options import Kernels, Precision, RunOptions
from litesplit.engine.partition.constants import constant_nodes
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.runtime.backends.executable import complete
from litesplit.engine.runtime.backends.loaded_model import LoadedModel
from litesplit.engine.runtime.backends.torch.device import Device
from litesplit.engine.runtime.backends.torch.own_kernels import toolchain
from litesplit.engine.runtime.backends.torch.own_kernels.checking import PATTERNS, patterns
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.runtime.backends.torch.tracing.recording import Spec
from litesplit.engine.runtime.ops.torch_dtypes import TORCH_DTYPES
from litesplit.engine.runtime.runner import ModelRunner
from litesplit.engine.tensors.measuring import relative_error
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import LitesplitError
from litesplit.workers.process_setup import open_own_device

# Whether a check passed, or None if it cannot be tried, and a description.
TrialResult = tuple[bool | None, str]


class Mismatch(Exception):
    """A built-in model did not run on torch, or did not give LiteRT's answers."""


class _CheckedRunner:
    """One model on one device. Each run takes a fresh batch, and raises unless torch gave LiteRT's answers."""

    def __init__(self, sample: TrialModel, device: Device) -> None:
        self.sample = sample
        self.seed = 0
        self.error = 0.0
        self.runner = ModelRunner(sample.model(), device, strict=True)
        self.signature = self.runner.signature(None)
        reference = LoadedModel(self.runner.model, device, floats_on_reference=True)
        self.oracle = reference.assemble(self.signature, (), Precision.EXACT)

    def _samples(self, count: int) -> list[dict[str, Array]]:
        """`count` inputs in the patterns that bring out a kernel's faults, with fresh random values."""
        self.seed += 1
        tensors = self.runner.inputs[self.signature.key].tensors
        specs = [Spec(tensor.shape, TORCH_DTYPES[tensor.dtype]) for tensor in tensors.values()]
        rows = list(zip(*patterns(specs, seed=self.seed), strict=True))[:count]
        return [{name: x.numpy() for name, x in zip(tensors, row, strict=True)} for row in rows]

    def __call__(self, count: int = PATTERNS) -> PartitionRun:
        samples = self._samples(count)
        requests = [self.runner.request(sample, RunOptions(precision=self.sample.precision)) for sample in samples]
        wanted = [self.oracle.run_one(request.batch) for request in requests]
        complete(self.runner.start(requests))
        for request, right in zip(requests, wanted, strict=True):
            try:
                result = self.runner.result(request)
            except LitesplitError as error:
                raise Mismatch(error) from error
            if note := next(filter(None, (ran.note for ran in result.partitions)), None):
                raise Mismatch(note)
            if (backends := [ran.backend for ran in result.partitions]) != ["torch"]:
                raise Mismatch(f"It ran on {backends}.")
            for name, output in self.signature.outputs.items():
                self.error = max(self.error, relative_error(result.outputs[name], right.sample()[output]))
        if self.error > self.sample.tolerance:
            raise Mismatch(f"It differs from LiteRT by {self.error:.2g}, where {self.sample.tolerance:g} is allowed.")
        return self.runner.result(requests[0]).partitions[0]


def trials(device: str, kernels: Kernels, threads: int) -> dict[str, Callable[[], TrialResult]]:
    """The checks by name. Each may raise, and needs its own process, since a bad kernel poisons CUDA's context."""
    open_device = partial(open_own_device, device, threads)
    return {
        "tier: eager": partial(_check_eager, open_device),
        **{
            f"kernels: {name}": partial(_check_own_kernels, sample, open_device, device, kernels)
            for name, sample in SAMPLES.items()
        },
        "tier: graph": partial(_check_graph, partial(open_device, kernels)),
        "tier: compiled": partial(_check_compiled, partial(open_device, kernels)),
    }


def _check_eager(open_device: Callable[[Kernels], Device]) -> TrialResult:
    device = open_device(Kernels.TORCH)
    for name, sample in SAMPLES.items():
        try:
            _CheckedRunner(sample, device)()
        except Mismatch as mismatch:
            return False, f"{name}: {mismatch}"
    return True, f"{len(SAMPLES)} models agree with LiteRT on torch's kernels, on {device}"


def _check_own_kernels(
    sample: TrialModel, open_device: Callable[[Kernels], Device], device: str, kernels: Kernels
) -> TrialResult:
    if kernels is Kernels.TORCH:
        return None, "Not tried under --kernels torch."
    if reason := toolchain.unavailable_reason(torch.device(device)):
        return False if kernels is Kernels.TRITON else None, f"Not tried, because {reason}."
    runs = _CheckedRunner(sample, open_device(Kernels.TRITON))
    graph = runs.runner.model.graphs[0]
    computing = len(graph.nodes) - len(constant_nodes(graph))
    fused = min(runs(rows).fused_nodes for rows in (1, PATTERNS))
    verdict = f"within {runs.error:.1g} of" if runs.error else "equal to"
    return fused == computing, f"{fused} of {computing} node(s) fused, {verdict} LiteRT's reference kernels"


@contextmanager
def _warnings() -> Iterator[Sequence[logging.LogRecord]]:
    """Collect logged warnings, since a tier that is dropped says why only in the log."""
    logger = logging.getLogger(toolchain.log.name.partition(".")[0])
    handler = BufferingHandler(1000)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def _check_tier(tier: str, device: Device, samples: Sequence[TrialModel]) -> TrialResult:
    with _warnings() as warnings:
        for runs in (_CheckedRunner(sample, device) for sample in samples):
            ran = [runs() for _ in range(RUNS_BEFORE_CAPTURE + 1)][-1]
            while device.compiler and ran.tier != tier and not warnings:
                time.sleep(0.5)
                ran = runs()
            if ran.tier != tier:
                return False, " ".join(warning.getMessage() for warning in warnings) or f"It stayed at {ran.tier}."
    return True, f"It took over on {device}, and agrees with LiteRT"


def _check_graph(open_device: Callable[[], Device]) -> TrialResult:
    device = open_device()
    return _check_tier("graph", device, [INTEGER, FLOAT]) if device.graph_api else (None, "CUDA graphs need a GPU.")


def _check_compiled(open_device: Callable[[], Device]) -> TrialResult:
    if sys.platform != "linux":
        return None, "Only the server compiles, and that needs Linux."
    if not shutil.which("g++"):
        return None, "Only --compile needs it, and g++ is not installed."
    from litesplit.workers.compilers.inductor import ChildCompiler

    with tempfile.TemporaryDirectory() as cache:
        device = open_device()
        device.compiler = ChildCompiler(Path(cache))
        return _check_tier("compiled", device, [INTEGER])
