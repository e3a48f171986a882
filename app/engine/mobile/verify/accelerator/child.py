"""What runs in the accelerator's child process."""

import ctypes
import os
from collections.abc import Callable, Mapping
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.gpu_options import GpuOptions
from ai_edge_litert.hardware_accelerator import HardwareAccelerator
from ai_edge_litert.options import Options

from litesplit.engine.litert.interpreter import LITERT_ERRORS, call_signature, open_interpreter
from litesplit.engine.mobile.samples import SignatureCall
from litesplit.engine.mobile.verify.accelerator.driver import driver_folder
from litesplit.engine.mobile.verify.accelerator.jobs import Hardware, Job
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.reader import NO_LIMITS, read_model
from litesplit.system.processes import Send

Run = Callable[[SignatureCall], Mapping[str, Array]]


def _interpreted(job: Job, model: TfliteModel) -> Run:
    interpreter = open_interpreter(job.content, reference=job.hardware is Hardware.CPU_REFERENCE)
    signatures = {signature.key: signature for signature in model.entry_points}
    return lambda call: call_signature(interpreter, signatures[call.signature], call.inputs)


def _compiled(job: Job, model: TfliteModel) -> Run:
    hardware = HardwareAccelerator.GPU
    if job.hardware is Hardware.GPU_AND_CPU:
        hardware |= HardwareAccelerator.CPU
    options = Options(hardware, gpu_options=GpuOptions(enforce_f32=not job.fp16))
    compiled = CompiledModel.from_buffer(job.content, options=options)

    def run(call: SignatureCall) -> Mapping[str, Array]:
        index, signature = next((i, s) for i, s in enumerate(model.entry_points) if s.key == call.signature)
        tensors = model.graphs[signature.subgraph].tensors
        # Without signatures the buffers follow the graph's order, and names may be empty or repeated.
        names = (
            compiled.get_signature_by_index(index)
            if model.signatures
            else {"inputs": signature.inputs, "outputs": signature.outputs}
        )
        for position, name in enumerate(names["inputs"]):
            if call.inputs[name].shape != tensors[signature.inputs[name]].shape:
                compiled.resize_input_tensor(position, call.inputs[name].shape, index)
        sources, sinks = compiled.create_input_buffers(index), compiled.create_output_buffers(index)
        for name, buffer in zip(names["inputs"], sources, strict=True):
            # As bytes, since the bindings know only some types.
            buffer.write(np.frombuffer(call.inputs[name].tobytes(), np.uint8))
        compiled.run_by_index(index, sources, sinks)
        # LiteRT keeps only one of a signature's names for a tensor, so they take that tensor's buffers in turn.
        listed = list(zip((signature.outputs[name] for name in names["outputs"]), sinks, strict=True))
        turns = {x: cycle([sink for other, sink in listed if other == x]) for x, _ in listed}
        return {name: _read(next(turns[x]), tensors[x].dtype.numpy) for name, x in signature.outputs.items()}

    return run


def _read(buffer: Any, dtype: np.dtype[Any]) -> Array:
    array = np.empty(buffer.get_tensor_details()["shape"], dtype)
    return np.frombuffer(buffer.read(array.nbytes, np.uint8), dtype).reshape(array.shape)


@cache
def _load_vulkan() -> None:
    """Load the installed Vulkan loader, which the accelerator then finds when it asks for one by name."""
    for loader in driver_folder().glob("lib/libvulkan.so.1"):
        ctypes.CDLL(str(loader))


def run_job(job: Job, send: Send) -> None:
    """Send `("compiled", None)` and then `("outputs", arrays)` for each call, or end with `("failed", message)`."""
    _load_vulkan()
    os.environ.update(job.variables)
    try:
        prepare = _interpreted if job.hardware.is_interpreter else _compiled
        run = prepare(job, read_model(job.content, NO_LIMITS))
        send(("compiled", None))
        for call in job.calls:
            send(("outputs", run(call)))
    except LITERT_ERRORS as error:
        send(("failed", str(error)))
    except (LookupError, TypeError) as error:
        # LiteRT's bindings raise these for names and types that they do not expect.
        send(("failed", repr(error)))
    finally:
        for name in job.variables:
            del os.environ[name]
