"""Converting a picture from its ICC profile to sRGB, which is what models are trained on."""

import io
import threading
from collections.abc import Callable
from itertools import product

import numpy as np
from cachetools import LRUCache, cached
from PIL import Image, ImageCms

ToSrgb = Callable[[Image.Image], Image.Image]
_WITHOUT_ALPHA = {"LA": "L", "RGBA": "RGB"}
_CACHED_PROFILES = 8
_PROBED_LEVELS = 0, 8, 32, 64, 128, 192, 255


@cached(LRUCache(_CACHED_PROFILES), lock=threading.Lock())
def srgb_transform(profile: bytes, mode: str) -> ToSrgb | None:
    """What turns an image of this mode into RGB or RGBA, or None if its colours are those of sRGB already.

    As in viewers, a profile counts as none if it is damaged, or one for another kind of picture.
    """
    source = _WITHOUT_ALPHA.get(mode, mode)
    try:
        # Without its cache of the last pixel, threads can share a transform.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), source, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None

    def to_srgb(image: Image.Image) -> Image.Image:
        converted = transform.apply(image if image.mode == source else image.convert(source))
        if image.mode in _WITHOUT_ALPHA:
            converted.putalpha(image.getchannel("A"))
        return converted

    if source == "CMYK":
        return to_srgb
    probe = Image.fromarray(np.array([[*product(_PROBED_LEVELS, repeat=3)]], np.uint8)).convert(source)
    moved = np.asarray(to_srgb(probe), int) - np.asarray(probe.convert("RGB"))
    # The many files that describe sRGB differ in their rounding.
    return to_srgb if np.abs(moved).max() > 2 else None
