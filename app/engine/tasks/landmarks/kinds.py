"""What differs between faces, hands and poses. The numbers are those of MediaPipe Tasks' graphs."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import pi
from typing import NamedTuple

from litesplit.engine.tasks.landmarks.regions import RegionRule
from litesplit.engine.tasks.landmarks.smoothing import OneEuro
from litesplit.engine.tasks.postprocess.skeletons import FACE_POINTS, HAND_KEYPOINTS, POSE_KEYPOINTS


class OutputSlots(NamedTuple):
    """The position of each among the landmark model's outputs, after the landmarks and their presence."""

    handedness: int | None = None
    world: int | None = None
    mask: int | None = None
    heatmap: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class LandmarkKind:
    name: str
    # The detector: the keypoints of a box, the strides that its anchors may have, and which boxes are averaged.
    detected_points: int
    strides: Sequence[tuple[int, ...]]
    iou: float
    # Whether only the best `top_k` of its boxes may take a tracked region's place.
    limits_boxes: bool = True
    # Its boxes reach the picture by taking off the padding, and not by a matrix, which rounds otherwise.
    unpads: bool = False
    first_region: RegionRule
    # The landmark model. Points beyond the `names` only place the next region.
    points: int
    names: Sequence[str | None]
    # Of each point: x, y and z, and then perhaps the logits of its visibility and presence.
    values: int = 3
    z_scale: float = 1
    has_presence_logit: bool = False
    slots: OutputSlots = OutputSlots()  # noqa: RUF009
    # From one frame to the next.
    next_region: RegionRule
    # Whether a tracked region stays where a new detection overlaps it, or gives way.
    keeps_tracked: bool = False
    # Two regions may come to hold the same thing, of which the later is then dropped.
    drops_duplicates: bool = False
    smoothing: OneEuro | None = None
    world_smoothing: OneEuro | None = None
    # Speed is measured against the next region's size, and not the landmarks' own.
    smooths_by_region: bool = False


_IN_PICTURE = OneEuro(min_cutoff=0.05, beta=80)
FACE = LandmarkKind(
    name="face",
    detected_points=6,
    strides=[(8, 16, 16, 16), (4,)],
    iou=0.5,
    first_region=RegionRule(start=0, ends=[1], is_square=False, scale=1.5),
    points=FACE_POINTS,
    names=[None] * FACE_POINTS,
    has_presence_logit=True,
    next_region=RegionRule(start=33, ends=[263], scale=1.5),
    smoothing=_IN_PICTURE,
)
HAND = LandmarkKind(
    name="hand",
    detected_points=7,
    strides=[(8, 16, 16, 16)],
    iou=0.3,
    # MediaPipe means degrees here and reads radians, and its landmarks follow from that.
    first_region=RegionRule(start=0, ends=[2], target_angle=90, lift=0.5, scale=2.6),
    points=len(HAND_KEYPOINTS),
    names=HAND_KEYPOINTS,
    z_scale=1 / 0.4,
    slots=OutputSlots(handedness=2, world=3),
    next_region=RegionRule(
        start=0,
        ends=[5, 13, 9],
        target_angle=pi / 2,
        encloses="points",
        points=[0, 1, 2, 3, 5, 6, 9, 10, 13, 14, 17, 18],
        lift=0.1,
        scale=2,
    ),
    keeps_tracked=True,
    drops_duplicates=True,
)
POSE = LandmarkKind(
    name="pose",
    detected_points=4,
    strides=[(8, 16, 32, 32, 32)],
    iou=0.5,
    limits_boxes=False,
    unpads=True,
    first_region=RegionRule(start=0, ends=[1], target_angle=pi / 2, encloses="circle", scale=1.25),
    points=39,
    names=POSE_KEYPOINTS,
    values=5,
    slots=OutputSlots(mask=2, heatmap=3, world=4),
    next_region=RegionRule(start=33, ends=[34], target_angle=pi / 2, encloses="circle", scale=1.25),
    smoothing=_IN_PICTURE,
    world_smoothing=OneEuro(min_cutoff=0.1, beta=40),
    smooths_by_region=True,
)
KINDS = FACE, HAND, POSE
