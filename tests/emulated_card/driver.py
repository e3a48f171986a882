"""Triton's CUDA driver over a stub of libcuda, whose launches the interpreter runs on the host's tensors."""

import ctypes
import subprocess
import tempfile
from collections import Counter
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.nvidia import driver as nvidia
from triton.runtime.jit import TensorWrapper

from tests.emulated_card.program import Program
from tests.emulated_card.threads import LaunchShape

_LIBRARY = "libcuda.so.1"
_LaunchHook = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_uint] * 5, ctypes.POINTER(ctypes.c_void_p))


@cache
def unavailable_reason():
    """Why the card cannot be emulated in this process."""
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    return "NVIDIA's driver is installed, and the emulated card's cannot be loaded beside it"


def select_card(architecture):
    """Make Triton compile for that architecture, such as 90, and launch on CPU tensors. Returns the card."""
    card = _installed_card()
    card.architecture = architecture
    return card


@cache
def _installed_card():
    if reason := unavailable_reason():
        raise RuntimeError(reason)
    # torch asks only once, and must not find the stub.
    torch.cuda.is_available()
    # TRITON_INTERPRET then counts only in child processes.
    triton.knobs.propagate_env = False
    triton.knobs.runtime.interpret = False
    card = EmulatedCard()
    triton.runtime.driver.set_active(card)
    return card


# A decoded program takes megabytes, and a long run loads thousands.
@lru_cache(256)
def _program(path):
    return Program(path.read_text())


def _bytes_of(tensor):
    """From the tensor's first element to its last, whatever more its storage holds."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return np.frombuffer((ctypes.c_uint8 * ((last + 1) * tensor.itemsize)).from_address(tensor.data_ptr()), np.uint8)


def _buffers_in(arguments):
    leaves = (leaf.base if isinstance(leaf, TensorWrapper) else leaf for leaf in tree_leaves(arguments))
    return [_bytes_of(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.numel()]


class EmulatedCard(nvidia.CudaDriver):
    def __init__(self):
        self.architecture = None
        # How often each kernel has run to its end, by name.
        self.launches = Counter()
        self._ptx_files = {}
        self._queue = []
        self._hook = _LaunchHook(self._enqueue)
        # Triton links its launchers against the stub, some of them much later.
        self._folder = tempfile.TemporaryDirectory()
        self._load_stub(Path(self._folder.name))
        super().__init__()
        self.launcher_cls = self._launcher
        # Triton keeps binaries by device, so each architecture is a device of its own.
        self.get_current_device = lambda: self.architecture
        self.get_device_capability = lambda architecture: divmod(architecture, 10)
        self.get_current_stream = lambda _: 0
        triton.knobs.runtime.kernel_load_end_hook.add(self._note_ptx)

    def _load_stub(self, folder):
        source, includes = Path(__file__).with_name("libcuda.c"), (f"-I{each}" for each in nvidia.include_dirs)
        flags = "-shared", "-fPIC", f"-Wl,-soname,{_LIBRARY}"
        subprocess.run(["gcc", source, *includes, *flags, "-o", folder / _LIBRARY], check=True)
        stub = ctypes.CDLL(str(folder / _LIBRARY))
        ctypes.c_void_p.in_dll(stub, "on_launch").value = ctypes.cast(self._hook, ctypes.c_void_p).value
        triton.knobs.nvidia.libcuda_path = str(folder)

    def _note_ptx(self, module, function, name, files, digest):
        self._ptx_files[function] = next(Path(path) for file, path in files.items() if file.endswith(".ptx"))

    def _launcher(self, source, metadata):
        real_launcher = nvidia.CudaLauncher(source, metadata)

        def launch(x, y, z, stream, function, *arguments):
            # No exception passes through the launcher's C, so all that can fail happens before it or after it.
            program = _program(self._ptx_files[function])
            real_launcher(x, y, z, stream, function, *arguments)
            while self._queue:
                program.run(*self._queue.pop(), _buffers_in(arguments))
                self.launches[program.kernel.name] += 1

        return launch

    def _enqueue(self, function, x, y, z, threads, shared_bytes, pointers):
        sizes = _program(self._ptx_files[function]).kernel.parameter_bytes
        arguments = [int.from_bytes(ctypes.string_at(pointers[n], size), "little") for n, size in enumerate(sizes)]
        self._queue.append((arguments, LaunchShape((x, y, z), threads, shared_bytes)))
