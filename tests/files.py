"""Files as users have them."""

import io
import wave
import zipfile

import numpy as np
from PIL import Image


def picture(pixels, kind="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(np.asarray(pixels, np.uint8))
    image.save(saved := io.BytesIO(), kind, **options)
    return saved.getvalue()


def npy(array, **options):
    np.save(saved := io.BytesIO(), array, **options)
    return saved.getvalue()


def recording(samples, rate=16000):
    frames = np.asarray(samples, "<i2").reshape(len(samples), -1)
    with wave.open(saved := io.BytesIO(), "wb") as file:
        file.setparams((frames.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(frames.tobytes())
    return saved.getvalue()


def zipped(members, start=b""):
    saved = io.BytesIO(start)
    with zipfile.ZipFile(saved, "a", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return saved.getvalue()
