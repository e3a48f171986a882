"""What the accelerator's child process is asked, and what it answers."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from litesplit.engine.mobile.samples import SignatureCall
from litesplit.engine.tflite.dtypes import Array

# An output, by its signature's key and its name.
Output = tuple[str, str]
# How LiteRT and WebGPU say that a buffer, a texture or a dispatch is more than the device takes.
_LIMIT = re.compile(r"RESOURCE_EXHAUSTED: [^;]+|.*(?:larger than the max|exceeds? (?:the )?max|[Oo]ut of memory).*")


class Hardware(Enum):
    # The accelerator takes what it can, and the CPU the rest.
    GPU_AND_CPU = auto()
    # Compiling fails unless the accelerator takes every node.
    GPU_ONLY = auto()
    # LiteRT's interpreter, with XNNPACK or with its reference kernels.
    CPU = auto()
    CPU_REFERENCE = auto()

    @property
    def is_interpreter(self) -> bool:
        return self in (Hardware.CPU, Hardware.CPU_REFERENCE)


@dataclass(frozen=True, slots=True)
class Job:
    content: bytes
    calls: Sequence[SignatureCall]
    hardware: Hardware
    fp16: bool
    # Environment variables that hold for this job alone.
    variables: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class AcceleratorRun:
    calls: Sequence[SignatureCall]
    compiles: bool
    # The outputs of each call that ended, by name.
    outputs: Sequence[Mapping[str, Array]]
    # Why the model was refused or a call failed, a crash and a hang included.
    problem: str | None
    timed_out: bool
    crashed: bool
    # What LiteRT wrote meanwhile.
    log: str

    def answers_by_output(self) -> defaultdict[Output, list[Array]]:
        answers = defaultdict(list)
        for call, outputs in zip(self.calls, self.outputs, strict=False):
            for name, answer in outputs.items():
                answers[call.signature, name].append(answer)
        return answers

    @property
    def rejected_work(self) -> str | None:
        """Why WebGPU first turned down a shader or a command. LiteRT only logs that, and leaves stale outputs."""
        found = re.search(r"Validation error: (.+)", self.log)
        return found[1].strip(" .")[:300] if found else None

    @property
    def passed_limit(self) -> str | None:
        """The limit of this machine's driver that the model passes, in the driver's words."""
        found = _LIMIT.search(self.problem or "") or _LIMIT.search(self.rejected_work or "")
        return found[0].removeprefix("RESOURCE_EXHAUSTED: ").partition(". Shape")[0] if found else None
