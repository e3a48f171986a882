"""Running a case on our own kernels, and holding it against LiteRT's reference kernels."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.counting import traced_with_kernels
from benchmarks.cross_compiling import ARCHITECTURES
from litesplit.engine.options import Precision
from tests.emulated_card.device import OneTile, emulated_device, launching
from tests.emulated_card.driver import select_card
from tests.engine.harness import Engine, assert_same, oracle_for
from tests.shared_models import relative_error

# LiteRT's reference SOFTMAX aborts the process on a row of this many equal codes.
_CLASSES_THAT_ABORT = 512
needs_interpreter = pytest.mark.usefixtures("interpreting_children")


def with_tile(device, position):
    return replace(device, kernels=OneTile(position=position))


def selector_of(engine):
    (trace,) = engine.executable.segments[0].program.traces.values()
    return trace.selector


def planned_launches(content, precision=Precision.EXACT):
    return [planned.launch for planned in traced_with_kernels(content, precision).planned]


def tile_positions(content, precision=Precision.EXACT):
    """Enough positions for `OneTile` to take every candidate of every launch."""
    return range(max(len(launch.kernel.tiles()) for launch in planned_launches(content, precision)))


def architecture_and_tile(turn):
    """Both change from one turn to the next, and every pair of them comes round."""
    lap, position = divmod(turn, len(ARCHITECTURES))
    return ARCHITECTURES[position], lap + position


def squeezed(sample, end, factor):
    """The sample with its 8-bit codes that many times nearer to their own `np.min` or `np.max`."""

    def moved(codes):
        edge = int(end(codes))
        return np.asarray(edge + np.trunc((codes.astype(int) - edge) / factor), codes.dtype)

    return {name: moved(x) if x.dtype in (np.int8, np.uint8) else x for name, x in sample.items()}


def with_extremes(samples, graph):
    """Adds codes from the bottom and from the top, and constant ones: a window of uniform codes hides its padding."""
    classes = (graph.tensors[node.inputs[0]].shape[-1] for node in graph.nodes if node.op == "SOFTMAX")
    factors = (4,) if max(classes, default=0) >= _CLASSES_THAT_ABORT else (4, 256)
    return [*samples, *(squeezed(samples[0], end, factor) for factor in factors for end in (np.min, np.max))]


@contextmanager
def filling_new_tensors():
    """Otherwise an output that a kernel leaves unwritten may hold the right values, from an earlier launch."""
    # The public function imports torch's compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def check(case, device, rows=None):
    """Runs the first `rows` of the case's samples and their extremes as one batch, and gives the engine."""
    engine = Engine(case.content, device, precision=case.precision)
    oracle = oracle_for(case.float_twin or case.content)
    samples = with_extremes(case.samples, engine.loaded.file.graphs[0])[:rows]
    with filling_new_tensors():
        done = engine.rows(samples)
    for row, sample in zip(done, samples, strict=True):
        got, wanted = engine.on_torch(row), oracle(sample)
        is_rounded = case.precision is not Precision.EXACT and any(x.dtype.kind == "f" for x in got.values())
        if is_rounded:
            assert max(relative_error(got[name], right) for name, right in wanted.items()) < 3e-3
        else:
            assert_same(got, wanted)
    assert (len(selector_of(engine).planned), done[0].ran[0].fused_nodes) == (case.launches, case.fused_nodes)
    assert device.kernels.dropped == 0
    return engine


def check_on_card(case, architecture, tile):
    for rows in 1, None:
        with launching(select_card(architecture), at_least=case.launches):
            check(case, emulated_device(architecture, tile), rows)
