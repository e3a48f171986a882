"""A model under measurement."""

from collections.abc import Callable
from functools import partial

from litesplit.engine.litert.interpreter import invoke, open_interpreter
from litesplit.engine.options import Precision, RunOptions
from litesplit.engine.runtime.backends.executable import Executable
from litesplit.engine.runtime.backends.torch.device import Device
from litesplit.engine.runtime.measure.bench import executable_for
from litesplit.engine.runtime.runner import ModelRunner
from litesplit.engine.tensors.measuring import random_sample, relative_error
from litesplit.engine.tensors.tolerances import QUANTIZED_TOLERANCE, TOLERANCES
from litesplit.engine.tflite.reader import read_model


class Subject:
    def __init__(self, content: bytes, device: Device, threads: int) -> None:
        self.content, self.runner = content, ModelRunner(read_model(content), device, threads, strict=True)
        self.signature = self.runner.signature(None)
        self.sample = random_sample(self.runner.model, self.signature)
        self.request = self.runner.request(self.sample, RunOptions())
        self.single = self.request.batch
        self.outputs = list(self.signature.outputs.values())
        self.is_integer = any(array.dtype.itemsize == 1 for array in self.sample.values())

    def litert(self, threads: int = 1, reference: bool = False) -> Callable[[], list]:
        """A plain interpreter, with nothing of litesplit's around it."""
        interpreter = open_interpreter(self.content, reference, threads)
        interpreter.allocate_tensors()
        return partial(invoke, interpreter, list(self.single.values), list(self.single.sample().values()), self.outputs)

    def is_compiling(self) -> bool:
        segments = (segment for plan in self.runner.executables.values() for segment in plan.segments)
        return any(tiers.compiling for segment in segments for tiers in getattr(segment, "tiers", {}).values())

    def checked(self, target: str, precision: Precision) -> Executable:
        """Raises unless the plan gives LiteRT's answer."""
        executable = executable_for(self.runner, self.request, target, precision)
        row, wanted = executable.run_one(self.single), self.litert(reference=self.is_integer)()
        tolerance = TOLERANCES[precision].litert
        if self.is_integer and precision is Precision.EXACT:
            tolerance = 0
        elif self.is_integer:
            # Where rounding is free, LiteRT's two kernel sets show how far apart two sound answers lie.
            tolerance = max(QUANTIZED_TOLERANCE, 3 * max(map(relative_error, self.litert()(), wanted)))
        error = max(map(relative_error, (row.sample()[tensor] for tensor in self.outputs), wanted))
        assert error <= tolerance, f"{target} at {precision} differs from LiteRT by {error:.2g}"
        assert target != "torch" or {(ran.backend, ran.note) for ran in row.ran} == {("torch", None)}, row.ran
        return executable
