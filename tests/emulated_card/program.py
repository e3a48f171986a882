"""A decoded kernel, and running it: all threads take each instruction together, and masks follow their branches."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from math import prod

import numpy as np

from tests.emulated_card.errors import Fault, Unsupported
from tests.emulated_card.instructions import decode, is_collective
from tests.emulated_card.memory import both, memories_of
from tests.emulated_card.parser import Instruction, parse
from tests.emulated_card.threads import Threads

# Enough that NumPy's cost for each call is small, and few enough that the live registers fit the CPU's caches.
_THREADS_AT_ONCE = 1 << 14
_BRANCHES = "bra", "bra.uni"
_JUMPS = *_BRANCHES, "ret", "exit"


@dataclass(frozen=True)
class _BasicBlock:
    # Each instruction, its decoded step, and the slots of the registers that nothing uses after it.
    steps: list
    jump: Instruction | None
    end: int
    # It starts with an instruction that threads must reach together.
    synchronizes: bool


class Program:
    def __init__(self, ptx):
        self.kernel = parse(ptx)
        code = self.kernel.instructions
        starts = {0, len(code), *(self._target(each) for each in code if each.opcode in _JUMPS)}
        starts |= {position + 1 for position, each in enumerate(code) if each.opcode in _JUMPS}
        starts |= {position for position, each in enumerate(code) if is_collective(each.opcode)}
        dead = self._last_uses()
        self.blocks = {}
        for start, end in pairwise(sorted(starts)):
            jump = code[end - 1] if code[end - 1].opcode in _JUMPS else None
            steps = [(code[at], decode(code[at]), dead[at]) for at in range(start, end - bool(jump))]
            self.blocks[start] = _BasicBlock(steps, jump, end, synchronizes=is_collective(code[start].opcode))

    def run(self, arguments, launch, buffers):
        """Run every block of the grid. `buffers` are the arrays of bytes that the kernel may reach."""
        memories = memories_of(arguments, buffers)
        count = prod(launch.grid)
        at_once = _THREADS_AT_ONCE // launch.threads_per_block
        with np.errstate(all="ignore"):
            for first in range(0, count, at_once):
                blocks = np.arange(first, min(first + at_once, count))
                self._run_to_end(Threads(self.kernel, launch, blocks, memories))

    def _target(self, jump):
        return self.kernel.labels[jump.operands[0]] if jump.opcode in _BRANCHES else len(self.kernel.instructions)

    def _last_uses(self):
        """By position, the slots of the registers that are used there for the last time, outside any loop."""
        code = self.kernel.instructions
        loops = [range(self._target(each), at + 1) for at, each in enumerate(code) if each.opcode in _BRANCHES]
        last_use = {register.slot: at for at, each in enumerate(code) for register in each.registers()}
        dead = defaultdict(list)
        for slot, at in last_use.items():
            if not any(at in loop for loop in loops):
                dead[at].append(slot)
        return dead

    def _run_to_end(self, threads):
        # The threads that wait at the start of each basic block. The earliest go first, so that branches join again.
        waiting = {0: None}
        while waiting:
            start = min(waiting, key=lambda start: (self.blocks[start].synchronizes, start))
            block, mask = self.blocks[start], waiting.pop(start)
            self._run_steps(block, threads, mask)
            for target, arriving in self._successors(block, threads, mask):
                if target in self.blocks and (arriving is None or arriving.any()):
                    joined = arriving | waiting[target] if target in waiting else arriving
                    waiting[target] = _simplified(joined)

    def _run_steps(self, block, threads, mask):
        registers = threads.registers
        for instruction, step, dead in block.steps:
            try:
                if instruction.guard is None:
                    step(threads, mask)
                elif (guarded := both(mask, _guard(instruction, threads))).any():
                    step(threads, _simplified(guarded))
            except (Fault, Unsupported) as error:
                raise type(error)(f"{error}, in {self.kernel.name} at `{instruction.text[:120]}`") from error
            if mask is None:
                for slot in dead:
                    registers[slot] = None

    def _successors(self, block, threads, mask):
        if block.jump is None:
            return [(block.end, mask)]
        if block.jump.guard is None:
            return [(self._target(block.jump), mask)]
        taken = _guard(block.jump, threads)
        return [(self._target(block.jump), both(mask, taken)), (block.end, both(mask, ~taken))]


def _guard(instruction, threads):
    holds = threads.registers[instruction.guard.slot]
    return ~holds if instruction.is_negated else holds


def _simplified(mask):
    return None if mask is None or mask.all() else mask
