"""The one way from a picture to its faces, hands or poses: detect, crop, find landmarks, and project them back."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from litesplit.engine.media.image import Size
from litesplit.engine.tasks.landmarks import classes
from litesplit.engine.tasks.landmarks.bundle import LandmarkBundle, Member
from litesplit.engine.tasks.landmarks.crops import Crop
from litesplit.engine.tasks.landmarks.pose_maps import boxed_mask, refined, rounded_sigmoid
from litesplit.engine.tasks.landmarks.regions import PixelRegion, Region, bounds, pair, turned
from litesplit.engine.tasks.landmarks.rounds import MemberCall, MemberInput, Rounds
from litesplit.engine.tasks.landmarks.tracking import Sighting, Tracking, associated, smoothed, without_duplicates
from litesplit.engine.tasks.postprocess.detection.blazeface import blended_boxes
from litesplit.engine.tasks.postprocess.postprocessor import numbers
from litesplit.engine.tasks.predictions import Category, Detection, Keypoints
from litesplit.engine.tasks.settings import Settings
from litesplit.engine.tensors.quantization import dequantized
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import InputMismatch, LitesplitError

_HANDS = "Right", "Left"
_PIXEL_DIGITS, _METRE_DIGITS = 3, 6


class Landmarker:
    """A bundle under one set of settings. Any thread may use it."""

    def __init__(self, bundle: LandmarkBundle, settings: Settings) -> None:
        self._bundle = bundle
        self._kind = bundle.kind
        self._settings = settings
        self._most = settings.top_k or 1
        self._detection_settings = settings if bundle.kind.limits_boxes else replace(settings, top_k=None)

    def find(
        self, pixels: Array, before: Tracking | None = None, time: float = 0
    ) -> Rounds[tuple[list[Detection], Tracking]]:
        """What is in the picture, and the tracking after it. With none `before` it, the picture stands alone.

        Each stage takes its round even with nothing to ask, so that pictures that run together stay in step.
        """
        size = pixels.shape[1], pixels.shape[0]
        if before and before.size != size:
            before = Tracking(before.time, size, before.frames)
        regions = before.regions if before else ()
        detected = yield from self._detect(pixels, size, is_needed=len(regions) < self._most)
        regions = (associated(self._kind, regions, detected) if before else detected)[: self._most]
        outputs = yield from _asked(self._bundle.landmarks, [Crop(pixels, x.in_pixels(size)) for x in regions])
        found = [x for region, own in zip(regions, outputs, strict=True) if (x := self._sighting(region, own, size))]
        if self._kind.drops_duplicates:
            found = without_duplicates(found)
        after = (before or Tracking(size=size))._replace(points=None)
        # As in MediaPipe, which cannot tell several apart from one frame to the next.
        if before and found and self._kind.smoothing and self._most == 1:
            after = smoothed(self._kind, found[0], before, time)
        ranked = yield from self._classify(found, size)
        detections = [self._detection(each, own, size) for each, own in zip(found, ranked, strict=True)]
        following = [each.next_region for each in found if each.next_region.is_sound]
        return detections, after._replace(time=time, frames=after.frames + 1, regions=following)

    def _detect(self, pixels: Array, size: Size, is_needed: bool) -> Rounds[list[Region]]:
        detector = self._bundle.detector
        whole = PixelRegion.around(size, detector.size)
        regions = []
        for boxes, logits in (yield from _asked(detector, [Crop(pixels, whole, is_padded=True)] * is_needed)):
            scores = rounded_sigmoid(logits.ravel())
            _, rows = blended_boxes(boxes, scores, self._bundle.strides, detector.size, self._detection_settings)
            for points in rows.reshape(len(rows), rows.shape[1] // 2, 2):
                points[1] = points[0] + (points[1] - points[0])
                if self._kind.unpads:
                    padding = (1 - pair(*size) / whole.sides) / 2
                    points = (points - padding) / (1 - 2 * padding)
                else:
                    points = whole.to_picture(points, size)
                regions.append(self._kind.first_region.region(points[2:], size, box=points[:2]))
        return [region for region in regions if region.is_sound]

    def _sighting(self, region: Region, outputs: Sequence[Array], size: Size) -> Sighting | None:
        """What the landmark model has found in the region, unless it says that nothing is there."""
        kind, slots = self._kind, self._kind.slots
        score = (rounded_sigmoid(outputs[1]) if kind.has_presence_logit else outputs[1]).item()
        if score <= (self._settings.threshold or 0):
            return None
        values = outputs[0].reshape(kind.points, kind.values)
        if not np.isfinite(values).all():
            raise InputMismatch("The model gives landmarks that are not finite for this input: try another precision.")
        crop_size = self._bundle.landmarks.size
        places = values[:, :2] / pair(*crop_size)
        if slots.heatmap is not None:
            places = refined(places, outputs[slots.heatmap][0])
        in_pixels = region.in_pixels(size)
        if kind.first_region.is_square:
            places = region.square_to_picture(places)
            depth_unit = region.sides[0]
        else:
            places = in_pixels.to_picture(places, size)
            depth_unit = np.hypot(*in_pixels.affine(size)[0])
        points = np.empty((kind.points, 3))
        points[:, :2] = places
        points[:, 2] = values[:, 2] * (kind.z_scale * depth_unit / crop_size[0])
        points *= size[0], size[1], size[0]
        shown = len(kind.names)
        world = None
        if slots.world is not None:
            world = outputs[slots.world].reshape(kind.points, 3)[:shown].astype(np.float64)
            world[:, :2] = turned(world[:, :2], region.angle)
        return Sighting(
            region=in_pixels,
            next_region=kind.next_region.region(places, size),
            score=score,
            points=points[:shown],
            world=world,
            certainty=rounded_sigmoid(values[:shown, 3:]) if kind.values > 3 else None,
            rightness=None if slots.handedness is None else outputs[slots.handedness].item(),
            mask_logits=None if slots.mask is None else outputs[slots.mask][0, ..., 0],
        )

    def _classify(self, found: Sequence[Sighting], size: Size) -> Rounds[Sequence[Sequence[Category] | None]]:
        bundle = self._bundle
        if bundle.blendshapes:
            outputs = yield from _asked(bundle.blendshapes, [classes.blendshape_inputs(each.points) for each in found])
            return [classes.blendshapes(scores.ravel()) for scores, *_ in outputs]
        if not bundle.gesture_embedder:
            return [None] * len(found)
        inputs = []
        for hand in found:
            assert hand.world is not None and hand.rightness is not None
            inputs.append(classes.gesture_inputs(hand.points, hand.world, hand.rightness, size))
        embeddings = [[each[0].reshape(1, -1)] for each in (yield from _asked(bundle.gesture_embedder, inputs))]
        by_classifier = []
        for classifier in bundle.gesture_classifiers:
            by_classifier.append([scores.ravel() for [scores] in (yield from _asked(classifier, embeddings))])
        return [classes.gestures(bundle.gesture_classifiers, own) for own in zip(*by_classifier, strict=True)]

    def _detection(self, found: Sighting, ranked: Sequence[Category] | None, size: Size) -> Detection:
        names = self._kind.names
        fields: dict[str, Any] = {"index": 0, "label": None}
        box = bounds(found.points)
        if found.mask_logits is not None:
            box, fields["mask"] = boxed_mask(found.mask_logits, found.region, size, box)
        if found.rightness is not None:
            index = int(found.rightness < 0.5)
            fields |= {"index": index, "label": _HANDS[index], "handedness": abs(index - found.rightness)}
        if found.world is not None:
            fields["world_keypoints"] = Keypoints(names, found.world.round(_METRE_DIGITS), found.certainty)
        if face := self._bundle.canonical_face:
            fields["transformation_matrix"] = face.matrix(found.points, size).round(_METRE_DIGITS).tolist()
        left, top = map(int, np.floor(box[:2]))
        right, bottom = map(int, np.ceil(box[2:]))
        return Detection(
            score=found.score,
            box=(left, top, right - left, bottom - top),
            keypoints=Keypoints(names, found.points.round(_PIXEL_DIGITS), found.certainty),
            classes=ranked,
            **fields,
        )


def _asked(member: Member, samples: Sequence[MemberInput]) -> Rounds[list[list[Array]]]:
    """Each sample's outputs, as real numbers in the graph's order. Raises the first one's error."""
    found = []
    for answer in (yield [MemberCall(member, inputs) for inputs in samples]):
        if isinstance(answer, LitesplitError):
            raise answer
        outputs = [numbers(dequantized(answer[port.name], port.tensor), "outputs") for port in member.ports.outputs]
        if [output.size for output in outputs] != member.output_sizes:
            raise InputMismatch(f"The bundle's {member.path[-120:]!r} gives other shapes than it states: replace it.")
        found.append(outputs)
    return found
