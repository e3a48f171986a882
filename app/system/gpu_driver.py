"""Whether there may be a GPU, which a machine without one can tell long before torch would be imported."""

import ctypes
import sys


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
