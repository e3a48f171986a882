"""Barriers, and the exchange of values between the lanes of a warp."""

import numpy as np

from tests.emulated_card.errors import Unsupported
from tests.emulated_card.instructions.table import decodes
from tests.emulated_card.memory import both
from tests.emulated_card.operands import reader, writer
from tests.emulated_card.threads import WARP

_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@decodes(r"(?:bar|barrier)(?:\.cta|\.warp)?\.sync(?:\.aligned)?", collective=True)
@decodes(r"wgmma\.(?:fence|commit_group|wait_group)\.sync\.aligned", collective=True)
@decodes(r"fence\.proxy\.async(?:\.shared::cta)?")
def meet(*_):
    """Threads in lockstep have nothing more to wait for, once they have all arrived."""
    return lambda threads, mask: None


def _whole_warp_checker(members):
    read = reader(members, "s32")

    def check(threads, mask):
        if both(mask, read(threads) != -1).any():
            raise Unsupported("the member mask leaves out a part of the warp")

    return check


def _source_lanes(mode, lane, operand, bounds):
    """The lane that each lane reads, which is its own where the source would lie outside its segment."""
    operand, segment = operand & 31, bounds >> 8 & 31
    first = lane & segment
    limit = first | bounds & 31 & ~segment
    if mode == "up":
        return np.where(lane - operand >= limit, lane - operand, lane)
    source = {"down": lane + operand, "bfly": lane ^ operand, "idx": first | operand & ~segment}[mode]
    return np.where(source <= limit, source, lane)


@decodes(r"shfl\.sync\.(?P<mode>up|down|bfly|idx)\.b32", collective=True)
def shuffle(destination, source, operand, bounds, members, mode):
    write, read, check = writer(destination, "b32"), reader(source, "b32"), _whole_warp_checker(members)
    read_operand, read_bounds = reader(operand, "s32"), reader(bounds, "s32")

    def step(threads, mask):
        check(threads, mask)
        lanes = _source_lanes(mode, threads.lanes, read_operand(threads), read_bounds(threads))
        values = np.take_along_axis(threads.by_warp(read(threads)), threads.by_warp(lanes), 1)
        write(threads, values.reshape(threads.shape), mask)

    return step


@decodes(rf"redux\.sync\.(?P<operation>{'|'.join(_REDUCTIONS)})\.(?P<t>[sub]32)", collective=True)
def reduce(destination, source, members, operation, t):
    write, read, check = writer(destination, t), reader(source, t), _whole_warp_checker(members)

    def step(threads, mask):
        check(threads, mask)
        totals = _REDUCTIONS[operation].reduce(threads.by_warp(read(threads)), 1)
        write(threads, totals.repeat(WARP).reshape(threads.shape), mask)

    return step
