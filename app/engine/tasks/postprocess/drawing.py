"""A result, drawn on its picture."""

import colorsys
import io
from collections.abc import Sequence
from functools import cache
from itertools import chain

from PIL import Image, ImageDraw, ImageFont

from litesplit.config import Limits
from litesplit.engine.media.formats import File, Kind, format_of, readable
from litesplit.engine.media.image import opened_picture
from litesplit.engine.tasks.predictions import Category, Detection, Keypoint, Prediction, Share

Colour = tuple[int, int, int]
MASK_SUFFIX, _JPEG, _PNG = ".mask.png", ".jpg", ".png"
# A drawing has one of these after the name of its input.
SUFFIXES = (_JPEG, _PNG)
_MAX_LINES, _MAX_CHARACTERS = 8, 60
_MASK_OPACITY = 128
# Keypoints further from certain are guesses at what is out of sight.
_SURE_KEYPOINT = 0.2
_SIDES = ("left", "right")
_LIMBS = (
    *((f"left_{part}", f"right_{part}") for part in ("shoulder", "hip")),
    *(("nose", f"{side}_eye") for side in _SIDES),
    *(
        (f"{side}_{one}", f"{side}_{other}")
        for side in _SIDES
        for one, other in (
            ("eye", "ear"),
            ("shoulder", "elbow"),
            ("elbow", "wrist"),
            ("shoulder", "hip"),
            ("hip", "knee"),
            ("knee", "ankle"),
        )
    ),
)


def drawings(content: bytes, result: Prediction, limits: Limits, white: float | None = None) -> dict[str, bytes]:
    """The files that show the result of this file, by their suffixes. A recording or a text has none."""
    if result.image:
        return {_PNG: result.image}
    found = format_of(content)
    mask: Image.Image | None = Image.open(io.BytesIO(result.mask), formats=["PNG"]) if result.mask else None
    if mask:
        mask.putpalette([0, 0, 0, *chain.from_iterable(map(_colour, range(1, 256)))])
    if not found or found.kind is not Kind.IMAGE:
        return {MASK_SUFFIX: _saved(mask, _PNG)} if mask else {}
    # A photo would take ten times the bytes as a PNG.
    suffix = _JPEG if found.name in ("JPEG", "HEIC", "AVIF") else _PNG
    with opened_picture(File(result.input, content), limits, white) as picture, readable(result.input):
        return _drawn(_Canvas(picture.shown()), result, mask, suffix)


def _drawn(canvas: "_Canvas", result: Prediction, mask: Image.Image | None, suffix: str) -> dict[str, bytes]:
    files = {}
    if mask:
        mask = _on_picture(mask, canvas.image.size, result.extent)
        files[MASK_SUFFIX] = _saved(mask, _PNG)
        canvas.tint(mask)
    for detection in reversed(result.detections or ()):
        canvas.box(detection)
    canvas.points(result.keypoints or (), _colour(1))
    canvas.legend(result.classes or ())
    return files | {suffix: _saved(canvas.image, suffix)}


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
        (left, top), (right, bottom) = self._near(x, y), self._near(x + max(width, 0), y + max(height, 0))
        self._draw.rectangle((left, top, right, bottom), outline=colour, width=self._stroke)
        self._caption(detection, f"{detection.score:.2f}", left, top - self._line_height)
        self.points(detection.keypoints or (), colour)

    def points(self, keypoints: Sequence[Keypoint], colour: Colour) -> None:
        sure = [point for point in keypoints if point.score is None or point.score >= _SURE_KEYPOINT]
        named = {point.name: self._near(point.x, point.y) for point in sure}
        for one, other in _LIMBS:
            if one in named and other in named:
                self._draw.line([named[one], named[other]], "white", self._stroke)
        for point in sure:
            self._draw.circle(self._near(point.x, point.y), 2 * self._stroke, colour, "black")

    def legend(self, classes: Sequence[Category | Share]) -> None:
        for line, each in enumerate(classes[:_MAX_LINES]):
            value = f"{each.score:.2f}" if isinstance(each, Category) else f"{each.share:.0%}"
            self._caption(each, value, 0, line * self._line_height)

    def _caption(self, of: Category | Detection | Share, value: str, x: float, y: float) -> None:
        text = f" {' '.join((of.label or str(of.index)).split())[:_MAX_CHARACTERS]} {value} "
        width = self._draw.textlength(text, self._font)
        x, y = max(min(x, self.image.width - width), 0), max(y, 0)
        is_background = isinstance(of, Share) and not of.index
        self._draw.rectangle((x, y, x + width, y + self._line_height), "white" if is_background else _colour(of.index))
        self._draw.text((x, y), text, "black", self._font)

    def _near(self, x: float, y: float) -> tuple[float, float]:
        """The point, or for one far outside the picture or not a number, one just outside it."""
        margin = 4 * self._stroke
        return max(-margin, min(x, self.image.width + margin)), max(-margin, min(y, self.image.height + margin))
