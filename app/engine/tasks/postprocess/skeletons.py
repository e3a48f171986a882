"""The names of keypoints, and the lines that join them in a drawing."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

_SIDES = "left", "right"


def _on_both_sides(*parts: str) -> list[str]:
    return [f"{side}_{part}" for part in parts for side in _SIDES]


_LIMB_JOINTS = "shoulder", "elbow", "wrist"
_LEG_JOINTS = "hip", "knee", "ankle"
POSE_KEYPOINTS = (
    "nose",
    *(f"{side}_eye{part}" for side in _SIDES for part in ("_inner", "", "_outer")),
    *_on_both_sides("ear"),
    "mouth_left",
    "mouth_right",
    *_on_both_sides(*_LIMB_JOINTS, "pinky", "index", "thumb", *_LEG_JOINTS, "heel", "foot_index"),
)
_THUMB = [f"thumb_{joint}" for joint in ("cmc", "mcp", "ip", "tip")]
_FINGERS = [
    [f"{finger}_{joint}" for joint in ("mcp", "pip", "dip", "tip")]
    for finger in ("index_finger", "middle_finger", "ring_finger", "pinky")
]
HAND_KEYPOINTS = ("wrist", *_THUMB, *(joint for finger in _FINGERS for joint in finger))
FACE_POINTS = 478

_ON_ONE_SIDE = (
    (*_LIMB_JOINTS, "pinky", "index", "wrist", "thumb"),
    ("shoulder", *_LEG_JOINTS, "heel", "foot_index", "ankle"),
    ("eye_inner", "eye", "eye_outer", "ear"),
)
# Each is a path, from which the points that a model lacks are left out.
_PATHS: Sequence[Sequence[str]] = (
    _on_both_sides("shoulder"),
    _on_both_sides("hip"),
    ("mouth_left", "mouth_right"),
    *(["nose"] * ("eye" in path) + [f"{side}_{part}" for part in path] for side in _SIDES for path in _ON_ONE_SIDE),
    ("wrist", *_THUMB),
    ("wrist", *(finger[0] for finger in _FINGERS), "wrist"),
    *_FINGERS,
)
# The face's oval, the outer and inner edges of the lips, and each eye, iris and brow, as rings of the mesh's points.
_FACE_RINGS = (
    "10 338 297 332 284 251 389 356 454 323 361 288 397 365 379 378 400 377 "
    "152 148 176 149 150 136 172 58 132 93 234 127 162 21 54 103 67 109",
    "61 146 91 181 84 17 314 405 321 375 291 409 270 269 267 0 37 39 40 185",
    "78 95 88 178 87 14 317 402 318 324 308 415 310 311 312 13 82 81 80 191",
    "33 7 163 144 145 153 154 155 133 173 157 158 159 160 161 246",
    "263 249 390 373 374 380 381 382 362 398 384 385 386 387 388 466",
    "469 470 471 472",
    "474 475 476 477",
    "46 53 52 65 55 107 66 105 63 70",
    "276 283 282 295 285 336 296 334 293 300",
)


@lru_cache(16)
def connections(names: tuple[str | None, ...]) -> list[tuple[int, int]]:
    """The pairs of positions that a line joins, among keypoints of these names. A face's mesh has none."""
    return [(one, other) for path in _paths(names) for one, other in pairwise(path) if one != other]


def _paths(names: Sequence[str | None]) -> Iterator[list[int]]:
    if len(names) == FACE_POINTS and not any(names):
        for ring in map(str.split, _FACE_RINGS):
            yield list(map(int, [*ring, ring[0]]))
    for path in _PATHS:
        yield [names.index(name) for name in path if name in names]
