"""Random inputs, relative errors and timing, for tuning, comparing and benchmarks."""

import time
from collections.abc import Callable, Sequence
from statistics import median

import numpy as np

from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import Signature, TfliteModel

_TRIAL_LENGTH = 32


def random_sample(model: TfliteModel, signature: Signature, seed: int = 0) -> dict[str, Array]:
    """Random inputs for the signature. Unquantised integers but uint8 are mostly indices or masks, so are 0 or 1."""
    rng = np.random.default_rng(seed)
    sample = {}
    for name, index in signature.inputs.items():
        tensor = model.graphs[signature.subgraph].tensors[index]
        dtype = tensor.dtype.numpy
        shape = [n if n >= 0 else _TRIAL_LENGTH if axis else 1 for axis, n in enumerate(tensor.declared_shape)]
        if dtype.kind == "O":
            sample[name] = np.full(shape, b"a", object)
        elif dtype.kind in "iub":
            limits = (np.iinfo(dtype).min, np.iinfo(dtype).max) if tensor.quantization or dtype == "uint8" else (0, 1)
            sample[name] = np.asarray(rng.integers(*limits, shape, endpoint=True)).astype(dtype)
        else:
            sample[name] = np.asarray(rng.random(shape, np.float32)).astype(dtype)
    return sample


def relative_error(got: Array, wanted: Array) -> float:
    """The L2 norm of the difference over that of `wanted`. Equal infinities and NaNs do not count."""
    if got.shape != wanted.shape or got.dtype.kind in "OS":
        return 0 if np.array_equal(got, wanted) else np.inf
    wide = complex if got.dtype.kind == "c" else float
    got, wanted = got.astype(wide), wanted.astype(wide)
    differs = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
    # The floor keeps noise around zero from looking like a large error.
    scale = max(float(np.linalg.norm(wanted[np.isfinite(wanted)])), 0.01 * max(wanted.size, 1) ** 0.5)
    error = float(np.linalg.norm(got[differs] - wanted[differs])) / scale
    return np.inf if np.isnan(error) else error


def median_seconds(actions: Sequence[Callable[[], object]], seconds: float, rounds: int = 3) -> list[float]:
    return [median(taken) for taken in run_times(actions, seconds, rounds)]


def run_times(actions: Sequence[Callable[[], object]], seconds: float, rounds: int = 3) -> list[list[float]]:
    """The time of each run of each action. They are interleaved, so that other load on the machine slows them alike."""
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(rounds):
        for action, taken in zip(actions, times, strict=True):
            start = time.perf_counter()
            end = start + seconds / rounds
            while start < end:
                action()
                taken.append((now := time.perf_counter()) - start)
                start = now
    return times
