"""Compiling our kernels for cards that are not there, and reading off what the compiler made of them."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from litesplit.engine.runtime.kernels.launch import Launch
from litesplit.engine.runtime.kernels.products import BatchMatmul, Convolution
from litesplit.engine.runtime.kernels.spec import Tile

ARCHITECTURES = 80, 89, 90
# What one block may have on sm_89, the least of the three.
MAX_SHARED_BYTES = 99 << 10
Job = tuple[Launch, Tile, int]


@dataclass(frozen=True)
class Binary:
    registers: int
    # Registers that did not fit, and went to the stack.
    spilled_bytes: int
    shared_bytes: int
    has_int8_tensor_cores: bool
    ptx: str
    sass: str


def is_integer_product(launch: Launch) -> bool:
    return isinstance(launch.kernel, Convolution | BatchMatmul)


def cross_compile(jobs: Iterable[Job], threads: int = 1) -> list[Binary]:
    """In a process of its own, since Triton decides as it is imported whether it interprets or compiles."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, root = [sys.executable, "-m", __spec__.name, str(threads)], Path(__file__).parents[1]
    child = subprocess.run(command, input=pickle.dumps(list(jobs)), capture_output=True, env=environment, cwd=root)
    if child.returncode:
        raise RuntimeError(child.stderr.decode())
    return [Binary(*fields) for fields in pickle.loads(child.stdout)]


class _AbsentCard:
    """As much of Triton's driver as compiling asks for. The architecture stands in for the device's number."""

    architecture = 0

    def get_current_device(self) -> int:
        return self.architecture

    def get_current_stream(self, _: int) -> int:
        return 0

    def get_current_target(self) -> object:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.architecture, 32)


def _inspected(kernel) -> tuple:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        dump = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name], text=True
        )
    registers, stack = (int(re.findall(rf"{name}:(\d+)", dump)[0]) for name in ("REG", "STACK"))
    ptx = kernel.asm["ptx"]
    return registers, stack, kernel.metadata.shared, bool(re.search(r"mma\S*\.s32\.s8\.s8", ptx)), ptx, dump


def _main(threads: int) -> None:
    import triton

    triton.runtime.driver.set_active(card := _AbsentCard())
    jobs, kernels = pickle.load(sys.stdin.buffer), []
    with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool):
        for launch, tile, card.architecture in jobs:
            kernels.append(launch.compile(tile))
    with ThreadPoolExecutor(threads) as pool:
        done = [kernel.result() if hasattr(kernel, "result") else kernel for kernel in kernels]
        pickle.dump(list(pool.map(_inspected, done)), sys.stdout.buffer)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
