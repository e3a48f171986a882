"""What further members make of landmarks: a face's blendshapes, and a hand's gesture."""

from collections.abc import Sequence

import numpy as np

from litesplit.engine.media.image import Size
from litesplit.engine.tasks.landmarks.bundle import LandmarkBundle, Member
from litesplit.engine.tasks.postprocess.postprocessor import label_at
from litesplit.engine.tasks.postprocess.scores import best_first, calibrator
from litesplit.engine.tasks.predictions import Category
from litesplit.engine.tflite.dtypes import Array

# The points of the mesh that the model of blendshapes takes.
_FACE_SUBSET = np.fromstring(
    "0 1 4 5 6 7 8 10 13 14 17 21 33 37 39 40 46 52 53 54 55 58 61 63 65 66 67 70 78 80 81 82 84 87 88 91 93 95 103 "
    "105 107 109 127 132 133 136 144 145 146 148 149 150 152 153 154 155 157 158 159 160 161 162 163 168 172 173 176 "
    "178 181 185 191 195 197 234 246 249 251 263 267 269 270 276 282 283 284 285 288 291 293 295 296 297 300 308 310 "
    "311 312 314 317 318 321 323 324 332 334 336 338 356 361 362 365 373 374 375 377 378 379 380 381 382 384 385 386 "
    "387 388 389 390 397 398 400 402 405 409 415 454 466 468 469 470 471 472 473 474 475 476 477",
    int,
    sep=" ",
)
# A name that ends in * stands for its left and its right form.
_BLENDSHAPE_STEMS = (
    "_neutral browDown* browInnerUp browOuterUp* cheekPuff cheekSquint* eyeBlink* eyeLookDown* eyeLookIn* eyeLookOut* "
    "eyeLookUp* eyeSquint* eyeWide* jawForward jawLeft jawOpen jawRight mouthClose mouthDimple* mouthFrown* "
    "mouthFunnel mouthLeft mouthLowerDown* mouthPress* mouthPucker mouthRight mouthRollLower mouthRollUpper "
    "mouthShrugLower mouthShrugUpper mouthSmile* mouthStretch* mouthUpperUp* noseSneer*"
)
_BLENDSHAPES = [
    stem.rstrip("*") + side
    for stem in _BLENDSHAPE_STEMS.split()
    for side in (("Left", "Right") if stem.endswith("*") else ("",))
]
_NO_GESTURE = "None"


def class_labels(bundle: LandmarkBundle) -> list[str]:
    """Every label that the bundle's results may have. A class with none is known by its index."""
    if bundle.blendshapes:
        return _BLENDSHAPES
    classifiers = bundle.gesture_classifiers
    labels = (
        label_at(each.labels, index) or str(index) for each in classifiers for index in range(each.output_sizes[0])
    )
    return list(dict.fromkeys(labels))


def blendshape_inputs(landmarks: Array) -> list[Array]:
    return [landmarks[None, _FACE_SUBSET, :2].astype(np.float32)]


def blendshapes(scores: Array) -> list[Category]:
    return _ranked(scores, _BLENDSHAPES)


def gesture_inputs(landmarks: Array, world: Array, rightness: float, size: Size) -> list[Array]:
    """For the embedder. Depth counts in the picture's width, and x and y in its longer side."""
    in_picture = landmarks / (max(size), max(size), size[0])
    return [_from_wrist(in_picture), np.full((1, 1), rightness, np.float32), _from_wrist(world)]


def _from_wrist(points: Array) -> Array:
    scaled: Array = (points - points[0]) / (np.ptp(points[:, :2], axis=0).max() + 1e-5)
    return scaled[None].astype(np.float32)


def gestures(classifiers: Sequence[Member], outputs: Sequence[Array]) -> list[Category]:
    """The classes of the first classifier that sees a gesture, or else those of the first."""
    rankings = [
        _ranked(calibrator(each.ports.outputs[0].metadata.calibration)(scores, np.arange(len(scores))), each.labels)
        for each, scores in zip(classifiers, outputs, strict=True)
    ]
    return next((classes for classes in rankings if classes[0].label != _NO_GESTURE), rankings[0])


def _ranked(scores: Array, labels: Sequence[str]) -> list[Category]:
    values = scores.tolist()
    return [Category(index, label_at(labels, index), values[index]) for index in best_first(scores, None).tolist()]
