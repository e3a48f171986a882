"""Makes a picture crash its decoder, exhaust its memory or hold it, by a word after the picture's end."""

import ctypes
import os
import time
from pathlib import Path

from PIL import Image

_open = Image.open


def _faulty_open(file, **options):
    content = file.getvalue()
    if content.endswith(b"CRASH"):
        ctypes.string_at(0)
    if content.endswith(b"GREEDY"):
        bytearray(1 << 40)
    if content.endswith(b"HOLD"):
        (held := Path(os.environ["HELD_FILE"])).touch()
        while held.exists():
            time.sleep(0.01)
    return _open(file, **options)


Image.open = _faulty_open
