"""Files as users have them."""

import base64
import io
import struct
import wave
import zipfile

import numpy as np
from PIL import Image

from litesplit.engine.tflite.archives import bundled_files, is_model

# 32 by 16 pixels, red on the left and blue on the right, to be shown turned clockwise. The decoder cannot write one.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAcdtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAAADRpbG9jAAAA"
    "AERAAAIAAQAAAAAB6wABAAAAAAAAANUAAgAAAAACwAABAAAAAAAAACQAAAA4aWluZgAAAAAAAgAAABVpbmZlAgAAAAABAABodmMxAAAAABVpbmZl"
    "AgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAABBmlwcnAAAADlaXBjbwAAAHVodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH/"
    "/wNwAAADAJAAAAMAAAMAHroCQGEAAQApQgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbqrprm4CGgwIAAAAyAAAADAIRiAAEABkQBwXPBiQAAABNjb2xy"
    "bmNseAABAA0ABoAAAAAUaXNwZQAAAAAAAABAAAAAQAAAAChjbGFwAAAAIAAAAAEAAAAQAAAAAf///+AAAAAC////0AAAAAIAAAAQcGl4aQAAAAAD"
    "CAgIAAAACWlyb3QDAAAAGWlwbWEAAAAAAAAAAQABBoECAwWEhgAAABppcmVmAAAAAAAAAA5jZHNjAAIAAQABAAABAW1kYXQAAADRKAGvCchn/No5"
    "I1d//96Df//bZWh/Wqrit/+tQb7+pDb//IGT+U6/0MmqLsInxOGbo12rp72MDeTDEGNmG104/Sg0NrrWwEOn1AQ8G9X9reQOE8Zyf1/V1r0/C0YF"
    "KW2bZ3b6suKoBLVmfOyDzPr9rpteMVXhZUOq6QQf3AKYt2EYsLa5rBLXCYmu+kHMPj7IuDknoWtcPAVrGKo8nyAWVCrQeZ9fta0WS8cYaKZguvl+"
    "z20rZtdAB7h1tA6a7vRZ+uwkVUgYPeO4xjH+zhkI4igAAAAGRXhpZgAATU0AKgAAAAgAAQESAAMAAAABAAYAAAAAAAA="
)


def icc_profile(gamma, primaries=None):
    """A display's profile: of greys, or of colours whose red, green and blue have these X, Y and Z."""

    def xyz(*values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(65536 * each) for each in values))

    white = xyz(0.9642, 1, 0.8249)
    curve = b"curv\0\0\0\0" + struct.pack(">IH2x", 1, round(256 * gamma))
    tags = {b"wtpt": white} | ({} if primaries else {b"kTRC": curve})
    for letter, primary in zip((b"r", b"g", b"b"), primaries or (), strict=False):
        tags |= {letter + b"XYZ": xyz(*primary), letter + b"TRC": curve}
    table, content = struct.pack(">I", len(tags)), b""
    start = 132 + 12 * len(tags)
    for name, value in tags.items():
        table += struct.pack(">4sII", name, start + len(content), len(value))
        content += value
    kinds = b"mntr" + (b"RGB " if primaries else b"GRAY") + b"XYZ "
    header = struct.pack(">I4xI12s12x4s28x12s48x", start + len(content), 0x02100000, kinds, b"acsp", white[8:])
    return header + table + content


# ProPhoto's primaries and curve.
WIDE_GAMUT = icc_profile(1.8, [(0.7977, 0.2880, 0), (0.1352, 0.7119, 0), (0.0313, 0.0001, 0.8249)])
LINEAR_GREY = icc_profile(1)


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


def bundled_models(content, limits):
    return {path: inner for path, inner in bundled_files(content, limits).items() if is_model(inner)}
