"""Telling what a bundle does, and what each member is for, from the members' inputs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from math import prod
from pathlib import PurePosixPath
from typing import Any

from litesplit.engine.media.image import Size
from litesplit.engine.tasks.landmarks.face_geometry import CanonicalFace
from litesplit.engine.tasks.landmarks.kinds import FACE, HAND, KINDS, LandmarkKind
from litesplit.engine.tasks.ports import Port, ports_of
from litesplit.engine.tasks.postprocess.detection.blazeface import cell_count
from litesplit.engine.tasks.postprocess.postprocessor import labels_of
from litesplit.engine.tasks.predictions import TaskInfo
from litesplit.engine.tasks.preprocess.image import stated_scaling
from litesplit.engine.tasks.settings import Task
from litesplit.engine.tflite.bundles import BundleContents, listed_members
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.metadata import read_metadata
from litesplit.errors import NotRunnable

BLENDSHAPES, BLENDSHAPE_POINTS = 52, 146
_GEOMETRY = "geometry_pipeline_metadata_landmarks.binarypb"
LANDMARKS_INFO = TaskInfo(task=Task.LANDMARKS, tasks=[Task.LANDMARKS], takes="image", metadata=None)
NO_TASK_INFO = TaskInfo(task=None, tasks=(), takes=None, metadata=None)


def member_id(model: TfliteModel) -> str:
    """The id under which a server stores it."""
    assert model.source
    return sha256(model.source).hexdigest()


class Member:
    """A model in a bundle, with its inputs and outputs in the graph's order, by which MediaPipe tells them apart."""

    def __init__(self, path: str, model: TfliteModel) -> None:
        self.path = path
        self.model = model
        self.signature = model.entry_points[0]
        self.ports = ports_of(model, self.signature, read_metadata(model))
        self.input_shapes = [port.tensor.shape for port in self.ports.inputs]
        self.output_sizes = [port.tensor.size for port in self.ports.outputs]

    @cached_property
    def id(self) -> str:
        return member_id(self.model)

    @cached_property
    def size(self) -> Size:
        """Of the picture that it takes, or zeros if it takes anything else."""
        match self.input_shapes:
            case [(1, height, width, 3)] if self.ports.inputs[0].tensor.dtype in (DType.FLOAT32, DType.UINT8):
                return width, height
        return 0, 0

    @cached_property
    def scaling(self) -> tuple[float, float] | None:
        """The mean and std of its pixels, or None for an input of bytes. Raises if the metadata does not tell."""
        port = self.ports.inputs[0]
        if port.tensor.dtype is DType.UINT8:
            return None
        stated = stated_scaling(port)
        if not stated or any(len(set(values)) > 1 for values in stated.values()):
            raise NotRunnable(
                f"The bundle's {self.path[-120:]!r} has no metadata that gives one mean and std for its pixels, "
                "which MediaPipe demands too: add that, and zip the bundle again."
            )
        return stated["mean"][0], stated["std"][0]

    @cached_property
    def labels(self) -> Sequence[str]:
        return labels_of(self.ports, self.ports.outputs[0], self.output_sizes[0])


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class LandmarkBundle:
    kind: LandmarkKind
    detector: Member
    strides: tuple[int, ...]
    landmarks: Member
    blendshapes: Member | None = None
    canonical_face: CanonicalFace | None = None
    gesture_embedder: Member | None = None
    # A custom classifier comes before the canned one.
    gesture_classifiers: Sequence[Member] = ()

    @property
    def members(self) -> list[Member]:
        further = self.blendshapes, self.gesture_embedder, *self.gesture_classifiers
        return [self.detector, self.landmarks, *filter(None, further)]


def landmark_bundle(bundle: BundleContents) -> LandmarkBundle:
    """Raises `NotRunnable` unless each of the bundle's models has its part in one landmarker."""
    members = [Member(path, model) for path, model in bundle.models.items()]
    for kind in KINDS:
        detectors = {each: strides for each in members if (strides := _strides(each, kind))}
        finders = [each for each in members if _finds_landmarks(each, kind)]
        if len(detectors) != 1 or len(finders) != 1:
            continue
        [(detector, strides)] = detectors.items()
        further = _for_faces(members, bundle.files) if kind is FACE else _for_gestures(members) if kind is HAND else {}
        found = LandmarkBundle(kind=kind, detector=detector, strides=strides, landmarks=finders[0], **further)
        if len(found.members) == len(members):
            detector.scaling, finders[0].scaling
            return found
    raise NotRunnable(
        "The bundle is of an unknown kind: it is none of MediaPipe's face, hand or pose landmarkers, nor its gesture "
        f"recognizer. Use its models one by one: {listed_members(bundle.models)}."
    )


def _strides(member: Member, kind: LandmarkKind) -> tuple[int, ...] | None:
    """Those of the anchors, if the member is the kind's detector."""
    match member.output_sizes:
        case [values, boxes] if all(member.size) and boxes > 1 and values == boxes * (4 + 2 * kind.detected_points):
            return next((each for each in kind.strides if boxes % cell_count(each, member.size) == 0), None)
    return None


def _finds_landmarks(member: Member, kind: LandmarkKind) -> bool:
    outputs = dict(enumerate(member.ports.outputs))
    slots = kind.slots
    sizes = {0: kind.points * kind.values, 1: 1, slots.handedness: 1, slots.world: kind.points * 3}
    channels = {slots.mask: 1, slots.heatmap: kind.points}
    return (
        all(member.size)
        and all(at is None or (at in outputs and outputs[at].tensor.size == size) for at, size in sizes.items())
        and all(at is None or (at in outputs and _is_map(outputs[at], count)) for at, count in channels.items())
    )


def _is_map(port: Port, channels: int) -> bool:
    shape = port.tensor.shape
    return len(shape) == 4 and shape[0] == 1 and shape[3] == channels and prod(shape) > 0


def _for_faces(members: Sequence[Member], files: Mapping[str, bytes]) -> dict[str, Any]:
    fitting = (
        x for x in members if x.input_shapes == [(1, BLENDSHAPE_POINTS, 2)] and BLENDSHAPES in x.output_sizes[:1]
    )
    geometry = (content for path, content in files.items() if PurePosixPath(path).name == _GEOMETRY)
    return {"blendshapes": next(fitting, None), "canonical_face": next(map(CanonicalFace, geometry), None)}


def _for_gestures(members: Sequence[Member]) -> dict[str, Any]:
    hand = 1, HAND.points, 3
    embedder = next((x for x in members if x.input_shapes == [hand, (1, 1), hand] and x.output_sizes), None)
    embedding = embedder and [(1, embedder.output_sizes[0])]
    classifiers = [x for x in members if x.input_shapes == embedding and len(x.output_sizes) == 1]
    # Nothing but its name in the bundle tells MediaPipe which is the custom one.
    classifiers.sort(key=lambda each: not PurePosixPath(each.path).name.startswith("custom"))
    return {"gesture_embedder": embedder, "gesture_classifiers": classifiers} if classifiers else {}
