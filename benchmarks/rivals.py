"""Other ways to run the same models."""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from ctypes.util import find_library
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.networks import seeded
from benchmarks.subject import Subject
from litesplit.engine.runtime.backends.torch.device import Device
from litesplit.engine.tensors.measuring import relative_error


def litert_per_second(subject: Subject, cores: int, seconds: float, reference: bool = False) -> float:
    """A process with one thread on each core, which beats one interpreter with many threads."""
    forks = multiprocessing.get_context("fork")
    ready, rates = forks.Barrier(cores), forks.Queue()

    def work() -> None:
        run, count = subject.litert(reference=reference), 0
        run()
        ready.wait()
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            run()
            count += 1
        rates.put(count / elapsed)

    for _ in range(cores):
        forks.Process(target=work, daemon=True).start()
    return float(sum(rates.get(timeout=120) for _ in range(cores)))


def torch_twin(name: str, subject: Subject, device: Device, rows: int) -> Callable[[], torch.Tensor]:
    """The same network as a torch module: half precision, channels last, under a CUDA graph, from host to host."""
    module = seeded(name).to(device.torch_device, torch.float16, memory_format=torch.channels_last)
    batch = torch.cat([torch.from_numpy(*subject.sample.values())] * rows)
    staged = batch.pin_memory() if device.graph_api else batch.clone()
    static, results = batch.to(device.torch_device, copy=True), []

    def work() -> None:
        results[:] = [module(static)]

    replay = device.graph_api.capture(work) if device.graph_api else work

    def run() -> torch.Tensor:
        static.copy_(staged.copy_(batch), non_blocking=True)
        replay()
        return results[0].cpu()

    assert relative_error(run()[:1].numpy(), *subject.litert()()) < 5e-2, f"the twin of {name} differs from LiteRT"
    return run


def openvino_run(subject: Subject, threads: int) -> Callable[[], list] | str:
    """One sample in OpenVINO, in float32 where it would take bfloat16, or why there is no such run."""
    if not find_spec("openvino"):
        return "not installed"
    # Importing it would send usage statistics. Without this package it sends none.
    sys.modules["openvino_telemetry"] = None
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    with tempfile.NamedTemporaryFile(suffix=".tflite") as file:
        Path(file.name).write_bytes(subject.content)
        try:
            request = openvino.Core().compile_model(file.name, "CPU", settings).create_infer_request()
        except RuntimeError as error:
            print(f"OpenVINO refuses the model: {error}", file=sys.stderr)
            return "refuses it"
    inputs = list(subject.sample.values())
    return lambda: list(request.infer(inputs, share_inputs=True).to_tuple())


def webgpu_latency(content: bytes) -> str:
    """In a process of its own, since a driver that does not suit it can crash or hang."""
    if not find_library("vulkan"):
        return "no Vulkan"
    try:
        command = [sys.executable, "-m", "benchmarks.webgpu"]
        return (
            subprocess.run(command, input=content, capture_output=True, timeout=15, check=True)
            .stdout.decode()
            .splitlines()[-1]
        )
    except subprocess.SubprocessError:
        return "failed"
