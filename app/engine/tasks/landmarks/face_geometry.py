"""Where a face is in space: the matrix that takes MediaPipe's canonical face to one in a picture."""

import struct
from math import radians, tan

import numpy as np

from litesplit.engine.media.image import Size
from litesplit.engine.tasks.postprocess.skeletons import FACE_POINTS
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import InvalidModel

# MediaPipe assumes this camera. Its near plane lies at 1 cm, which is the unit.
_NEAR_HEIGHT = 2 * tan(radians(63) / 2)
# The numbers of the fields in its GeometryPipelineMetadata, Mesh3d and WeightedLandmarkRef.
_MESH, _BASIS, _VERTICES, _LANDMARK, _WEIGHT = 1, 2, 3, 1, 2
# A position, and a place in a texture.
_VERTEX_VALUES = 5


class CanonicalFace:
    def __init__(self, metadata: bytes) -> None:
        """From a bundle's geometry metadata. Raises if that is damaged."""
        from google.protobuf.message import DecodeError

        try:
            mesh = _fields(_fields(metadata)[_MESH][0])
            vertices = _floats(mesh[_VERTICES]).reshape(-1, _VERTEX_VALUES)[:FACE_POINTS, :3]
            basis = list(map(_fields, _fields(metadata)[_BASIS]))
            self._basis = np.array([each.get(_LANDMARK, [0])[0] for each in basis])
            weights = _floats([each[_WEIGHT][0] for each in basis])
            points = vertices[self._basis]
            if not (np.isfinite(points).all() and weights.min() >= 0 and 0 < weights.sum() < np.inf):
                raise ValueError("its weights or points are no numbers")
        except (DecodeError, LookupError, ValueError, TypeError, struct.error) as error:
            raise InvalidModel("The bundle's geometry metadata is damaged: download the bundle again.") from error
        self._vertices = len(vertices)
        self._weights = weights / weights.sum()
        self._centre = self._weights @ points
        self._weighted = (points - self._centre) * self._weights[:, None]
        self._variance = (self._weighted * (points - self._centre)).sum()

    def matrix(self, landmarks: Array, size: Size) -> Array:
        """The 4 by 4 matrix, for rows of x, y and z in pixels of a picture of that size."""
        # On the near plane, with y upwards and z towards the camera.
        screen = (landmarks[self._basis] - (size[0] / 2, size[1] / 2, 0)) * (1, -1, -1) * (_NEAR_HEIGHT / size[1])
        depth = landmarks[: self._vertices, 2].mean() * _NEAR_HEIGHT / size[1]

        def in_space(scale: float) -> Array:
            distances = (1 - depth - screen[:, 2:]) / scale
            return np.concatenate([screen[:, :2] * distances, -distances], 1)

        # The face's size tells its distance. That is estimated without the perspective, and then once more with it.
        scale = self._fit(screen)[0]
        scale *= self._fit(in_space(scale))[0]
        points = in_space(scale)
        scale, turn = self._fit(points)
        matrix = np.eye(4)
        matrix[:3, :3] = scale * turn
        matrix[:3, 3] = self._weights @ points - scale * turn @ self._centre
        return matrix

    def _fit(self, points: Array) -> tuple[float, Array]:
        """The scale and the rotation that bring the canonical points nearest to these, by weighted least squares."""
        left, singular, right = np.linalg.svd(points.T @ self._weighted)
        signs = np.array([1, 1, np.sign(np.linalg.det(left @ right))])
        return float(singular @ signs / self._variance), left * signs @ right


def _fields(message: bytes) -> dict[int, list[bytes]]:
    """The values of a protocol buffer's fields, by their numbers."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    found: dict[int, list[bytes]] = {}
    for field in UnknownFieldSet(Empty.FromString(message)):
        found.setdefault(field.field_number, []).append(field.data)
    return found


def _floats(bits: list[bytes]) -> Array:
    return np.array(bits, np.uint32).view(np.float32).astype(np.float64)
