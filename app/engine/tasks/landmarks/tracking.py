"""What one frame leaves for the next, as in MediaPipe's VIDEO mode: where to look, and the state of the smoothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from litesplit.engine.media.image import Size
from litesplit.engine.tasks.landmarks.kinds import LandmarkKind
from litesplit.engine.tasks.landmarks.regions import PixelRegion, Region, bounds
from litesplit.engine.tasks.landmarks.smoothing import FilterState, low_pass
from litesplit.engine.tasks.postprocess.detection.boxes import are_overlapping
from litesplit.engine.tflite.dtypes import Array

_SAME_REGION_IOU = 0.5
_VISIBILITY_WEIGHT = 0.1
# Two hands are one if their boxes overlap so, and so many points lie within this share of the palm's size.
_SAME_HAND_IOU, _SAME_HAND_POINTS, _SAME_HAND_DISTANCE = 0.2, 10, 0.2
_PALM = [0, 5, 17]


@dataclass(slots=True, kw_only=True)
class Sighting:
    """A face, hand or person in one picture."""

    region: PixelRegion
    next_region: Region
    score: float
    # Rows of x, y and z: in pixels of the picture, and in metres from its own centre.
    points: Array
    world: Array | None
    # For each point, its visibility and its presence.
    certainty: Array | None
    # The probability that it is a right hand.
    rightness: float | None
    mask_logits: Array | None


class Tracking(NamedTuple):
    """Plain data, which crosses between processes, and is replaced and never changed."""

    # Of the last frame. Its time is in seconds.
    time: float | None = None
    size: Size = (0, 0)
    # How many there have been.
    frames: int = 0
    regions: Sequence[Region] = ()
    points: FilterState | None = None
    # Unlike the points', these two last through frames in which nothing is found.
    world: FilterState | None = None
    visibility: np.ndarray | None = None


def associated(kind: LandmarkKind, tracked: Sequence[Region], detected: Sequence[Region]) -> list[Region]:
    """The regions of both, with one left of those that overlap."""
    kept = list(tracked) if kind.keeps_tracked else []
    for region in detected if kind.keeps_tracked else (*tracked, *detected):
        apart = [x for x in kept if not are_overlapping(x.upright_corners, region.upright_corners, _SAME_REGION_IOU)]
        if len(apart) == len(kept) or not kind.keeps_tracked:
            kept = [*apart, region]
    return kept


def without_duplicates(hands: Sequence[Sighting]) -> list[Sighting]:
    kept: list[Sighting] = []
    for hand in hands:
        if not any(_are_one_hand(hand.points[:, :2], other.points[:, :2]) for other in kept):
            kept.append(hand)
    return kept


def _are_one_hand(one: Array, other: Array) -> bool:
    palm = max(np.linalg.norm(hand[_PALM] - hand[np.roll(_PALM, 1)], axis=1).max() for hand in (one, other))
    near = np.linalg.norm(one - other, axis=1) < _SAME_HAND_DISTANCE * palm
    return bool(near.sum() >= _SAME_HAND_POINTS and are_overlapping(bounds(one), bounds(other), _SAME_HAND_IOU))


def smoothed(kind: LandmarkKind, found: Sighting, before: Tracking, time: float) -> Tracking:
    """Steady the sighting in place, and return the tracking with its filters as they are after that."""
    assert kind.smoothing
    near, far = bounds(found.points).reshape(2, 2)
    sides = found.next_region.sides * before.size if kind.smooths_by_region else far - near
    points = kind.smoothing.step(before.points, found.points, time, scale=sides.mean())
    found.points = points.smooth
    world = visibility = None
    if kind.world_smoothing and found.world is not None:
        world = kind.world_smoothing.step(before.world, found.world, time)
        found.world = world.smooth
    if found.certainty is not None:
        if before.visibility is not None:
            found.certainty[:, 0] = low_pass(before.visibility, found.certainty[:, 0], _VISIBILITY_WEIGHT)
        visibility = found.certainty[:, 0].copy()
    return before._replace(points=points, world=world, visibility=visibility)
