"""A result, drawn on its picture."""

import colorsys
import io
from collections.abc import Sequence
from functools import cache
from itertools import chain
from math import cos, sin

from PIL import Image, ImageDraw, ImageFont

from litesplit.config import Limits
from litesplit.engine.media.formats import File, Kind, format_of, readable
from litesplit.engine.media.image import opened_picture
from litesplit.engine.tasks.postprocess.skeletons import connections
from litesplit.engine.tasks.predictions import Category, Detection, Keypoint, Keypoints, Prediction, Share

Colour = tuple[int, int, int]
MASK_SUFFIX, _JPEG, _PNG = ".mask.png", ".jpg", ".png"
VIDEO_SUFFIX = ".mp4"
# A drawing has one of these after the name of its input.
SUFFIXES = (_JPEG, _PNG, VIDEO_SUFFIX)
_MAX_LINES, _MAX_CHARACTERS = 8, 60
_MASK_OPACITY = 128
# Keypoints further from certain are guesses at what is out of sight.
_SURE_KEYPOINT = 0.2
# Of more keypoints than so many, as on a face, each is a speck.
_FEW_KEYPOINTS = 100


def drawings(content: bytes, result: Prediction, limits: Limits, white: float | None = None) -> dict[str, bytes]:
    """The files that show the result of this file, by their suffixes. A recording or a text has none."""
    if result.image:
        return {_PNG: result.image}
    found = format_of(content)
    if not found or found.kind is not Kind.IMAGE:
        return {MASK_SUFFIX: _saved(_class_mask(result.mask), _PNG)} if result.mask else {}
    # A photo would take ten times the bytes as a PNG.
    suffix = _JPEG if found.name in ("JPEG", "HEIC", "AVIF") else _PNG
    with opened_picture(File(result.input, content), limits, white) as picture, readable(result.input):
        image = picture.shown()
        mask = _mask_on(image, result)
        files = {MASK_SUFFIX: _saved(mask, _PNG)} if mask else {}
        return files | {suffix: _saved(_annotated(image, result, mask), suffix)}


def drawn_on(image: Image.Image, result: Prediction) -> Image.Image:
    """The picture, which is changed, with the result on it. A picture that the model has made takes its place."""
    if result.image:
        return _opened(result.image).convert("RGB")
    return _annotated(image, result, _mask_on(image, result))


def _annotated(image: Image.Image, result: Prediction, mask: Image.Image | None) -> Image.Image:
    canvas = _Canvas(image)
    if mask:
        canvas.tint(mask)
    for detection in reversed(result.detections or ()):
        canvas.box(detection)
    canvas.points(result.keypoints or (), _colour(1))
    canvas.legend(result.classes or ())
    return image


def _opened(png: bytes) -> Image.Image:
    return Image.open(io.BytesIO(png), formats=["PNG"])


def _class_mask(png: bytes) -> Image.Image:
    mask = _opened(png)
    mask.putpalette([0, 0, 0, *chain.from_iterable(map(_colour, range(1, 256)))])
    return mask


def _mask_on(image: Image.Image, result: Prediction) -> Image.Image | None:
    return _on_picture(_class_mask(result.mask), image.size, result.extent) if result.mask else None


def _saved(image: Image.Image, suffix: str) -> bytes:
    image.save(
        saved := io.BytesIO(), "JPEG" if suffix == _JPEG else "PNG", quality=90, compress_level=2, icc_profile=None
    )
    return saved.getvalue()


def _on_picture(mask: Image.Image, size: tuple[int, int], extent: Sequence[float] | None) -> Image.Image:
    """The mask with a pixel for each of the picture's. What a crop left out is class 0."""
    x, y, width, height = extent or (0, 0, *size)
    across, down = mask.width / width, mask.height / height
    covered = (-x * across, -y * down, (size[0] - x) * across, (size[1] - y) * down)
    return mask.transform(size, Image.Transform.EXTENT, covered, Image.Resampling.NEAREST)


@cache
def _colour(index: int) -> Colour:
    """Hues a golden angle apart, so that near indices differ most."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.381966 % 1, 0.7, 1))
    return red, green, blue


def _name(of: Category | Detection | Share) -> str:
    return " ".join((of.label or str(of.index)).split())[:_MAX_CHARACTERS]


def _turned_corners(box: Sequence[int], angle: float, limit: int) -> list[tuple[float, float]]:
    """Those of the box once it is turned about its centre. None lies further than the limit from the origin."""
    x, y, width, height = box
    offsets = [(across * width / 2, down * height / 2) for across, down in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
    corners = (
        (
            x + width / 2 + across * cos(angle) - down * sin(angle),
            y + height / 2 + across * sin(angle) + down * cos(angle),
        )
        for across, down in offsets
    )
    return [(max(-limit, min(x, limit)), max(-limit, min(y, limit))) for x, y in corners]


class _Canvas:
    def __init__(self, image: Image.Image) -> None:
        self.image = image
        self._draw = ImageDraw.Draw(image)
        self._stroke = max(round(max(image.size) / 400), 1)
        self._line_height = 6 * self._stroke + 10
        self._font = ImageFont.load_default(self._line_height - 4)

    def tint(self, mask: Image.Image) -> None:
        opacity = Image.frombytes("L", mask.size, mask.tobytes()).point([0] + [_MASK_OPACITY] * 255)
        self.image.paste(mask.convert("RGB"), mask=opacity)

    def box(self, detection: Detection) -> None:
        x, y, width, height = detection.box
        colour = _colour(detection.index)
        if detection.mask:
            self.image.paste(colour, (x, y), _opened(detection.mask).point([0] + [_MASK_OPACITY] * 255))
        (left, top), (right, bottom) = self._near(x, y), self._near(x + max(width, 0), y + max(height, 0))
        if detection.angle:
            corners = _turned_corners(detection.box, detection.angle, limit=4 * max(self.image.size))
            self._draw.line([*corners, *corners[:2]], colour, self._stroke, "curve")
            left, top = self._near(*min(corners, key=lambda corner: corner[1]))
        else:
            self._draw.rectangle((left, top, right, bottom), outline=colour, width=self._stroke)
        best = f" {_name(detection.classes[0])}" if detection.classes else ""
        self._caption(detection, f"{detection.score:.2f}{best}", left, top - self._line_height)
        self.points(detection.keypoints or (), colour)

    def points(self, keypoints: Sequence[Keypoint], colour: Colour) -> None:
        points = list(keypoints)
        is_sure = [point.score is None or point.score >= _SURE_KEYPOINT for point in points]
        sure = {index: self._near(point.x, point.y) for index, point in enumerate(points) if is_sure[index]}
        for one, other in connections(tuple(point.name for point in points)):
            if one in sure and other in sure:
                self._draw.line([sure[one], sure[other]], "white", self._stroke)
        if len(points) > _FEW_KEYPOINTS:
            self._draw.point(list(sure.values()), colour)
            return
        for place in sure.values():
            self._draw.circle(place, 2 * self._stroke, colour, "black")

    def legend(self, classes: Sequence[Category | Share]) -> None:
        for line, each in enumerate(classes[:_MAX_LINES]):
            value = f"{each.score:.2f}" if isinstance(each, Category) else f"{each.share:.0%}"
            self._caption(each, value, 0, line * self._line_height)

    def _caption(self, of: Category | Detection | Share, value: str, x: float, y: float) -> None:
        # A face or a pose is the only class of its bundle.
        is_nameless = isinstance(of, Detection) and isinstance(of.keypoints, Keypoints) and not of.label
        text = f" {value} " if is_nameless else f" {_name(of)} {value} "
        width = self._draw.textlength(text, self._font)
        x, y = max(min(x, self.image.width - width), 0), max(y, 0)
        is_background = isinstance(of, Share) and not of.index
        self._draw.rectangle((x, y, x + width, y + self._line_height), "white" if is_background else _colour(of.index))
        self._draw.text((x, y), text, "black", self._font)

    def _near(self, x: float, y: float) -> tuple[float, float]:
        """The point, or for one far outside the picture or not a number, one just outside it."""
        margin = 4 * self._stroke
        return max(-margin, min(x, self.image.width + margin)), max(-margin, min(y, self.image.height + margin))
