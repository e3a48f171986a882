"""The largest values of each row, with ties where `std::partial_sort` of libstdc++ leaves them.

C++ leaves that order open. It follows from the history of a heap with the least value on top, so that heap is replayed
for all rows at once. A heap here has the axes (value or index, node, row).
"""

from math import nan

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from litesplit.engine.tflite.dtypes import Array

_LEFT, _RIGHT, _ITSELF, _ELSEWHERE = range(4)


def wrong_turns(count: int) -> Array:
    """For each node of a heap and each of its ancestors, the side of that ancestor on which the node does not lie."""
    turns = np.full((count, count), _ELSEWHERE, np.uint8)
    np.fill_diagonal(turns, _ITSELF)
    for node in range(count):
        child = node
        while child:
            parent = (child - 1) // 2
            turns[node, parent] = _RIGHT if child % 2 else _LEFT
            child = parent
    return turns


def partial_sort(values: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
    """As many of each row's values as `turns`, from `wrong_turns`, has nodes, and their indices as floats."""
    count, length = len(turns), values.shape[1]
    indices = torch.arange(length, dtype=values.dtype, device=values.device)
    entries = torch.stack([values.T, indices[:, None].expand(-1, len(values))])
    heap = entries[:, :count]
    for top in reversed(range(count // 2)):
        heap = _sifted(heap, heap[:, top, None], turns, top)
    for position in range(count, length):
        entry = entries[:, position, None]
        heap = torch.where(entry[0] > heap[0, :1], _sifted(heap, entry, turns), heap)
    ascending = []
    for size in reversed(range(1, count)):
        ascending.append(heap[:, :1])
        heap = _sifted(heap[:, :size], heap[:, size:], turns)
    largest, places = torch.cat([heap, *reversed(ascending)], 1).mT
    return largest, places


def _sifted(heap: Tensor, entry: Tensor, turns: Tensor, top: int = 0) -> Tensor:
    """The heap with `entry` in place of the node `top`, sunk past every lesser child that is no greater than it."""
    size = heap.shape[1]
    # A missing child is NaN, which loses every comparison.
    children = pad(heap[:, 1:], (0, 0, 0, size + 1), value=nan)
    left, right = children[:, 0::2], children[:, 1::2]
    goes_right = right[0] <= left[0]
    lesser = torch.where(goes_right, right, left)
    stays = heap[0] > entry[0]
    if size > 2:
        stays = stays | (turns[:size, top:size, None] == goes_right[top:]).any(1)
    if top:
        stays = stays | (turns[:, top, None] == _ELSEWHERE)
    return torch.where(stays, heap, torch.where(lesser[0] <= entry[0], lesser, entry))
