"""Picking a detector's boxes, one after another."""

import triton
import triton.language as tl

from litesplit.engine.runtime.kernels.source.indexing import below


@triton.jit
def _extent(sides: tl.tensor, k: tl.tensor, exists: tl.tensor, pick: tl.tensor, BOXES: tl.constexpr) -> tl.tensor:
    """The length that each box shares with the picked one, along the axis whose least coordinates are at `sides`."""
    start, end = tl.load(sides + pick), tl.load(sides + 2 * BOXES + pick)
    low = tl.maximum(tl.load(sides + k, exists, 0), start, tl.PropagateNan.ALL)
    high = tl.maximum(tl.load(sides + 2 * BOXES + k, exists, 0), start, tl.PropagateNan.ALL)
    return tl.minimum(high, end, tl.PropagateNan.ALL) - tl.minimum(low, end, tl.PropagateNan.ALL)


@triton.jit
def _round(
    scores: tl.tensor, left: tl.tensor, table: tl.tensor, pick: tl.tensor, SPEC: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Write the `scores` that survive `pick`, if there is one, to `left`. Returns the best, and its first box."""
    BOXES: tl.constexpr = SPEC.boxes
    best = tl.full((TILE.k,), float("-inf"), tl.float32)
    first = tl.arange(0, TILE.k)
    for start in range(0, BOXES, TILE.k):
        k = start + tl.arange(0, TILE.k)
        exists = below(k, BOXES, TILE.k)
        live = tl.load(scores + k, exists, float("-inf"))
        if pick is not None:
            shared = _extent(table, k, exists, pick, BOXES) * _extent(table + BOXES, k, exists, pick, BOXES)
            union = tl.load(table + 4 * BOXES + k, exists, 1) + tl.load(table + 4 * BOXES + pick) - shared
            live = tl.where((tl.div_rn(shared, union) > SPEC.iou_threshold) | (k == pick), float("-inf"), live)
        tl.store(left + k, live, exists)
        first = tl.where(live > best, k, first)
        best = tl.maximum(best, live)
    # The next round may read what another thread has stored.
    tl.debug_barrier()
    score = tl.max(best, 0)
    return score, tl.min(tl.where(best == score, first, BOXES - 1), 0)


@triton.jit(do_not_specialize=["rows"])
def suppress(
    output: tl.tensor,
    tensors: tl.tuple,
    operands: tl.tuple,
    rows: tl.int32,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    output += row * SPEC.positions
    left, table = output + 2 * SPEC.rounds, tensors[1] + row * 5 * SPEC.boxes
    score, pick = _round(tensors[0] + row * SPEC.boxes, left, table, None, SPEC, TILE)
    for turn in range(SPEC.rounds):
        if turn > 0:
            score, pick = _round(left, left, table, pick, SPEC, TILE)
        tl.store(output + turn, score)
        tl.store(output + SPEC.rounds + turn, pick.to(tl.float32))
