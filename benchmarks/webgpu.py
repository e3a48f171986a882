"""Prints the milliseconds that LiteRT's WebGPU accelerator takes over the model on standard input."""

import sys

from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.hardware_accelerator import HardwareAccelerator

from litesplit.engine.litert.interpreter import invoke, open_interpreter
from litesplit.engine.tensors.measuring import median_seconds, random_sample, relative_error
from litesplit.engine.tflite.reader import read_model


def main(content: bytes) -> None:
    model, interpreter = read_model(content), open_interpreter(content)
    (x,) = random_sample(model, model.entry_points[0]).values()
    interpreter.allocate_tensors()
    wanted = invoke(interpreter, model.graphs[0].inputs, [x], list(model.entry_points[0].outputs.values()))
    compiled = CompiledModel.from_buffer(content, HardwareAccelerator.GPU | HardwareAccelerator.CPU)
    inputs, outputs = compiled.create_input_buffers(0), compiled.create_output_buffers(0)

    def run() -> list:
        inputs[0].write(x)
        compiled.run_by_index(0, inputs, outputs)
        return [buffer.read(y.size, y.dtype.type).reshape(y.shape) for buffer, y in zip(outputs, wanted, strict=True)]

    if (error := max(map(relative_error, run(), wanted))) > 5e-2:
        print(f"differs by {error:.1g}")
    else:
        print(
            f"{1000 * median_seconds([run], 0.5)[0]:.2f}"
            + ("" if compiled.is_fully_accelerated() else " (partly on the CPU)")
        )


if __name__ == "__main__":
    main(sys.stdin.buffer.read())
