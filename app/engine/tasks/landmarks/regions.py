"""Rotated rectangles of a picture, in which landmarks are looked for, and the ways of finding one.

Tracking feeds each frame's last bits into the next, where they grow to pixels. So all of this is computed in float32,
in fractions of the picture, and in MediaPipe's order of operations: a step that is merged with another changes results.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from math import pi
from typing import Any, Literal, NamedTuple

import numpy as np

from litesplit.engine.media.image import Size
from litesplit.engine.tflite.dtypes import Array


def pair(x: Any, y: Any) -> Array:
    return np.array([x, y], np.float32)


def turned(points: Array, angle: float) -> Array:
    """Points (x, y) along the last axis, turned clockwise."""
    cos, sin = _cos_sin(angle)
    result: Array = points * cos + points[..., ::-1] * pair(-sin, sin)
    return result


def _cos_sin(angle: float) -> tuple[np.float32, np.float32]:
    # From doubles they are rounded correctly, as MediaPipe's are and NumPy's float32 ones are not.
    return np.float32(math.cos(angle)), np.float32(math.sin(angle))


def _angle_to(target: float, line: Array) -> float:
    """By how much a region is turned clockwise so that the line lies at the target angle within it."""
    across, down = line.tolist()
    angle = float(np.float32(target) - np.float32(math.atan2(-down, across)))
    return float(np.float32(angle - 2 * pi * ((angle + pi) // (2 * pi))))


class Region(NamedTuple):
    """Its centre and its sides in fractions of the picture's width and height, and its angle in radians, clockwise."""

    centre: np.ndarray
    sides: np.ndarray
    angle: float = 0

    @property
    def is_sound(self) -> bool:
        width, height = self.sides.tolist()
        return math.isfinite(sum(self.centre.tolist(), width + height + self.angle)) and min(width, height) > 0

    @property
    def upright_corners(self) -> Array:
        """Left, top, right and bottom as if it were not turned, which is how MediaPipe compares two regions."""
        return np.concatenate([self.centre - self.sides / 2, self.centre + self.sides / 2])

    def in_pixels(self, size: Size) -> "PixelRegion":
        return PixelRegion(self.centre * pair(*size), self.sides * pair(*size), self.angle)

    def square_to_picture(self, points: Array) -> Array:
        """Points from fractions of the region to fractions of the picture. It holds only for a square."""
        mapped: Array = turned(points - 0.5, self.angle) * self.sides + self.centre
        return mapped


class PixelRegion(NamedTuple):
    centre: Array
    sides: Array
    angle: float = 0

    @classmethod
    def around(cls, picture: Size, proportions: Size) -> "PixelRegion":
        """The smallest upright region of these proportions that holds the whole picture."""
        width, height = sides = pair(*picture)
        ratio = np.float32(proportions[1]) / proportions[0]
        return cls(sides / 2, pair(width, width * ratio) if ratio > height / width else pair(height / ratio, height))

    def affine(self, unit: Size = (1, 1)) -> Array:
        """Its upper side, its left side, and the corner between them, as rows of x and y in this unit of pixels."""
        cos, sin = _cos_sin(self.angle)
        upper, left = self.sides[0] * pair(cos, sin), self.sides[1] * pair(-sin, cos)
        rows: Array = np.array([upper, left, -0.5 * upper - 0.5 * left + self.centre]) * (1 / pair(*unit))
        return rows

    def to_picture(self, points: Array, unit: Size = (1, 1)) -> Array:
        """Points from fractions of the region to the picture, in this unit of pixels."""
        upper, left, corner = self.affine(unit)
        mapped: Array = points[..., :1] * upper + points[..., 1:] * left + corner
        return mapped

    def corners(self) -> Array:
        """The upper left, upper right, lower right and lower left one, as OpenCV gets them from an angle in degrees."""
        angle = float(np.float32(float(np.float32(self.angle) * 180) / pi)) * pi / 180
        right, down = self._replace(angle=angle).affine()[:2] / 2
        top, bottom = self.centre - down, self.centre + down
        return np.array([top - right, top + right, bottom + right, bottom - right])


def bounds(points: Array) -> Array:
    """Left, top, right and bottom of rows that start with x and y."""
    # Along contiguous rows NumPy reduces several times faster.
    columns = np.ascontiguousarray(points[:, :2].T)
    return np.concatenate([columns.min(1), columns.max(1)])


@dataclass(frozen=True, slots=True, kw_only=True)
class RegionRule:
    """How a detection or the last frame's landmarks become a region."""

    # The region is turned so that the line from the point `start` to its end lies at this angle in it, anticlockwise
    # from its x axis. The end is the first of `ends`, moved halfway to each further one.
    start: int
    ends: Sequence[int]
    target_angle: float = 0
    # What it encloses: the upright box, the `points` along its own axes, or the circle about `start` through the end.
    encloses: Literal["box", "points", "circle"] = "box"
    points: Sequence[int] = ()
    # It is then moved upwards by this share of its height, made square, and enlarged.
    lift: float = 0
    is_square: bool = True
    scale: float

    def region(self, points: Array, size: Size, box: Array | None = None) -> Region:
        """From points in fractions of a picture. The `box`, as two corners, is theirs unless a detector gives one."""
        pixels = pair(*size)
        end = points[self.ends[0]]
        for further in self.ends[1:]:
            end = (end + points[further]) / 2
        start = points[self.start] * pixels
        line = end * pixels - start
        angle = _angle_to(self.target_angle, line)
        if self.encloses == "circle":
            centre = start / pixels
            sides = 2 * np.sqrt((line * line).sum()) / pixels
        elif self.encloses == "points":
            centre, sides = _along_own_axes(points[self.points], angle, pixels)
        else:
            near, far = bounds(points).reshape(2, 2) if box is None else box
            sides = far - near
            centre = near + sides / 2
        if self.lift:
            centre = centre + turned(pair(0, sides[1] * pixels[1] * -self.lift), angle) / pixels
        if self.is_square:
            sides = (sides * pixels).max() / pixels
        return Region(centre, sides * self.scale, angle)


def _along_own_axes(points: Array, angle: float, pixels: Array) -> tuple[Array, Array]:
    """The centre and the sides of the smallest rectangle at this angle that holds the points."""
    middle = bounds(points).reshape(2, 2).sum(0) / 2
    near, far = bounds(turned((points - middle) * pixels, -angle)).reshape(2, 2)
    return (turned((near + far) / 2, angle) + middle * pixels) / pixels, (far - near) / pixels
