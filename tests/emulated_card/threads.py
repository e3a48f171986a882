"""The state of several blocks of threads that run in lockstep.

A value is an array [block, thread]. Either axis has length 1 where the value does not vary along it.
"""

from dataclasses import dataclass

import numpy as np

from tests.emulated_card.memory import POISON, SharedMemory

WARP = 32
STORAGE = {1: np.dtype(bool), **{bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}}
_UNWRITTEN = {
    bits: np.full((1, 1), int.from_bytes([POISON] * dtype.itemsize), dtype) for bits, dtype in STORAGE.items()
}


@dataclass(frozen=True)
class LaunchShape:
    grid: tuple[int, int, int]
    threads_per_block: int
    shared_bytes: int = 0


class Threads:
    def __init__(self, kernel, launch, blocks, memories):
        self.shape = len(blocks), launch.threads_per_block
        self.memories = memories | {"shared": SharedMemory(len(blocks), launch.shared_bytes)}
        # Asynchronous copies that nobody has waited for, and how many groups of them each thread has committed.
        self.copies = []
        self.committed_groups = np.zeros((1, 1), int)

        thread = np.arange(launch.threads_per_block)[None, :]
        self.lanes = thread % WARP
        special = {"%tid.x": thread, "%ntid.x": launch.threads_per_block, "%laneid": self.lanes}
        block = np.unravel_index(blocks[:, None], launch.grid, order="F")
        for axis, index, count in zip("xyz", block, launch.grid, strict=True):
            special |= {f"%ctaid.{axis}": index if count > 1 else 0, f"%nctaid.{axis}": count}

        self.registers = [_UNWRITTEN[register.bits] for register in kernel.registers]
        for name, register in kernel.special.items():
            self.registers[register.slot] = np.array(special[name], np.uint32, ndmin=2)

    def by_warp(self, value):
        """The value as [warp, lane], with the warps of all blocks along one axis."""
        return np.ascontiguousarray(np.broadcast_to(value, self.shape)).reshape(-1, WARP)
