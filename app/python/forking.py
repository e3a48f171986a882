"""Keeping models usable in a forked child, which has its parent's thread pools but none of their threads."""

import ctypes
import os
import sys
from typing import Protocol
from weakref import WeakSet

_OMP_PAUSE_SOFT = 1


class ForkAware(Protocol):
    def _after_fork(self) -> None:
        """Called in the child, to replace locks and whatever holds threads or a GPU."""


_registered: WeakSet[ForkAware] = WeakSet()


def register_after_fork(holder: ForkAware) -> None:
    _registered.add(holder)


def never_free(inherited: object) -> None:
    """Leak the object. Freeing it in a child would wait for absent threads, or call the parent's CUDA context."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _end_openmp_threads() -> None:
    """End torch's idle threads, for which a child would wait for ever. Each process then starts its own."""
    extension = getattr(sys.modules.get("torch._C"), "__file__", None)
    if extension and (pause := getattr(ctypes.CDLL(extension), "omp_pause_resource_all", None)):
        pause(_OMP_PAUSE_SOFT)


def _renew_in_child() -> None:
    for holder in _registered:
        holder._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_openmp_threads, after_in_child=_renew_in_child)
