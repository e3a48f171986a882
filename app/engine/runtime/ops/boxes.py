"""Picking boxes one after another on the device: what the detection post-process and the NMS operators share.

No count is read on the host, so every sample takes all rounds. A box that is out has the score -inf, and the rounds
that pick one are masked afterwards.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from litesplit.engine.runtime.ops.context import require

# Each round is about a dozen launches, which are traced and captured one by one.
MAX_ROUNDS = 1000


def require_few_rounds(count: int, what: str) -> None:
    require(count <= MAX_ROUNDS, f"{what} is {count:,}, and torch takes at most {MAX_ROUNDS:,}")


def box_table(lows: Tensor, highs: Tensor) -> Tensor:
    """A column for each box, with its least y and x, its greatest y and x, and its area."""
    sides = highs - lows
    return torch.cat([lows, highs, sides[:1] * sides[1:]])


def columns(table: Tensor, indices: Tensor) -> Tensor:
    """Those columns of a matrix. Under `vmap`, `gather` is one launch where indexing is two."""
    return table.gather(1, indices.expand(len(table), -1))


def overlaps(table: Tensor, pick: Tensor) -> Tensor:
    """The IoU of every box with the one at `pick`, rounded as in LiteRT. That of two boxes without area is NaN."""
    box = columns(table, pick)
    # Corners that are clamped into the picked box span the intersection, which then needs no floor of zero.
    lows, highs = table[:4].unflatten(0, (2, 2)).clamp(box[:2], box[2:4])
    height, width = highs - lows
    shared: Tensor = height * width
    return shared / (table[4] + box[4] - shared)


def zero_padded(x: Tensor, *sizes: int) -> Tensor:
    """`x` with zeros at the ends of its first axes, up to those sizes."""
    missing = [size - length for size, length in zip(sizes, x.shape, strict=False)]
    missing += [0] * (x.dim() - len(missing))
    return pad(x, [amount for count in reversed(missing) for amount in (0, count)]) if any(missing) else x
