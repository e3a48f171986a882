"""Fourier transforms as matrix products, since a GPU delegate holds no complex numbers."""

from math import prod

import numpy as np

from litesplit.engine.mobile.fix.editing.site import Declined, Site, require
from litesplit.engine.mobile.fix.rewrites.registry import Cost, rewrites
from litesplit.engine.tflite.graph import ABSENT
from litesplit.engine.tflite.schema import RESHAPING

# The two matrices of this length take 17 MB.
_MAX_LENGTH = 2048


@rewrites("COMPLEX_ABS", "REAL", "IMAG", cost=Cost.MANY_NODES)
def spectrum_as_dense_layers(site: Site) -> int:
    """The real and imaginary parts of an RFFT2D over one axis are products with the transform's matrices."""
    spectrum = site[0]
    while (source := site.source(spectrum, *RESHAPING)) is not None:
        spectrum = source
    if (frames := site.source(spectrum, "RFFT2D")) is None:
        raise Declined
    height, length = site.ints(site.draft.writers[spectrum].inputs[1])
    *leading, width = site.shape(frames)
    require(height == leading[-1] == 1 and length <= _MAX_LENGTH and site.is_float(frames))
    rows = site.reshape(frames, (prod(leading), width))
    matrix = np.fft.rfft(np.eye(width), length).T

    def product(weights: np.ndarray) -> int:
        return site.emit("FULLY_CONNECTED", rows, site.constant(weights), ABSENT, shape=(prod(leading), len(matrix)))

    if site.node.op != "COMPLEX_ABS":
        return product(matrix.real if site.node.op == "REAL" else matrix.imag)
    squares = (site.apply("SQUARE", product(part)) for part in (matrix.real, matrix.imag))
    return site.apply("SQRT", site.apply("ADD", *squares))
