"""The mask of each box, from its coefficients and the prototypes that the boxes share.

A mask is set where the weighted sum of the prototypes, enlarged to the picture, is positive. It is worked out only
within its box, a tile at a time, so that a large picture takes no more than a byte for each pixel of one box.
"""

from collections.abc import Iterator
from math import ceil, gcd
from typing import NamedTuple

import numpy as np

from litesplit.engine.media.image import encode_png
from litesplit.engine.tasks.postprocess.postprocessor import numbers
from litesplit.engine.tasks.resizing import Placement
from litesplit.engine.tflite.dtypes import Array

_TILE_SIDE = 256


class _Stripe(NamedTuple):
    """Some rows or columns of a box, and the cells of the prototypes that they are interpolated from."""

    pixels: slice
    cells: slice
    # By pixel and cell.
    weights: Array


class _Enlargement:
    """The interpolation from the prototypes to the picture along one axis: 0 for x, or 1 for y.

    It takes two bilinear steps, as Ultralytics' full-size masks do. The first is to a grid with `step` of the input's
    pixels to a cell, from which the padding is cut. The second is from there to the picture.
    """

    def __init__(self, cells: int, step: int, placement: Placement, axis: int) -> None:
        first, length = (each // step for each in placement.target[axis::2])
        identity = np.eye(cells, dtype=np.float32)
        self._grid = _interpolated(identity, np.arange(first, first + length), placement.input[axis] // step)
        self._start, self._length = placement.source[axis::2]
        self._tiles: dict[int, tuple[int, Array]] = {}

    def stripes(self, near: float, far: float) -> Iterator[_Stripe]:
        """Those of a box with these edges, less any pixels that the model did not see."""
        origin = round(near) - self._start
        # Ultralytics leaves out a pixel that starts before the edge. Float32's error is no such case.
        first = max(ceil(round(near, 3)) - self._start, 0)
        end = min(round(far) - self._start, self._length)
        while first < end:
            tile, within = divmod(first, _TILE_SIDE)
            first_cell, weights = self._tile(tile)
            weights = weights[within : within + end - first]
            low, high = np.flatnonzero(weights[0])[0], np.flatnonzero(weights[-1])[-1] + 1
            pixels = slice(first - origin, first - origin + len(weights))
            yield _Stripe(pixels, slice(first_cell + low, first_cell + high), weights[:, low:high])
            first += len(weights)

    def _tile(self, tile: int) -> tuple[int, Array]:
        """The first cell that counts for the tile's pixels, and the weights from there on."""
        if tile not in self._tiles:
            pixels = np.arange(tile * _TILE_SIDE, min((tile + 1) * _TILE_SIDE, self._length))
            weights = _interpolated(self._grid, pixels, self._length)
            used = np.flatnonzero(weights.any(0))
            self._tiles[tile] = used[0], weights[:, used[0] : used[-1] + 1].copy()
        return self._tiles[tile]


def _interpolated(rows: Array, positions: Array, new_length: int) -> Array:
    """The rows at these positions, of the rows resized to a new length."""
    centres = ((positions + 0.5) * len(rows) / new_length - 0.5).clip(0, len(rows) - 1)
    before = centres.astype(np.intp)
    weight = (centres - before).astype(np.float32)[:, None]
    between: Array = rows[before] * (1 - weight) + rows[np.minimum(before + 1, len(rows) - 1)] * weight
    return between


def masks_of(edges: Array, coefficients: Array, prototypes: Array, placement: Placement) -> list[bytes | None]:
    """For each box a PNG of 0 and 1, or None if no pixel is set.

    `edges` are the boxes' corners within the picture, and a PNG covers them once they are rounded. The prototypes are
    height by width by channels.
    """
    if not len(edges):
        return []
    height, width, _ = prototypes.shape
    stride = placement.input[0] // width
    is_regular = placement.input == (width * stride, height * stride)
    # The coarsest grid on whose lines the padding ends.
    step = gcd(stride, *placement.target) if is_regular else 1
    across, down = _Enlargement(width, step, placement, 0), _Enlargement(height, step, placement, 1)
    planes = np.ascontiguousarray(prototypes.transpose(0, 2, 1), np.float32)

    def mask(box: list[float], weights: Array) -> bytes | None:
        left, top, right, bottom = box
        columns, rows = list(across.stripes(left, right)), list(down.stripes(top, bottom))
        if not columns or not rows:
            return None
        cells = slice(rows[0].cells.start, rows[-1].cells.stop), slice(columns[0].cells.start, columns[-1].cells.stop)
        logits = np.zeros((height, width), np.float32)
        logits[cells] = numbers(weights @ planes[cells[0], :, cells[1]], "masks")
        is_set = np.zeros((round(bottom) - round(top), round(right) - round(left)), bool)
        for row in rows:
            for column in columns:
                tile = row.weights @ (logits[row.cells, column.cells] @ column.weights.T)
                np.greater(tile, 0, out=is_set[row.pixels, column.pixels])
        return encode_png(is_set.view(np.uint8)) if is_set.any() else None

    return list(map(mask, edges.tolist(), coefficients))
