"""Running a case on our own kernels, and holding it against LiteRT's reference kernels."""

import os

import pytest

from benchmarks.counting import traced_with_kernels
from litesplit.engine.backends.torch.fused.own_kernels import OwnKernels
from litesplit.engine.precision import Precision
from tests.engine.harness import Engine, assert_same, oracle_for
from tests.shared_models import relative_error

needs_interpreter = pytest.mark.skipif("TRITON_INTERPRET" not in os.environ, reason="Triton compiles beside a GPU")


class OneTile(OwnKernels):
    """Takes one of a GPU's candidates, also under the interpreter."""

    position = 0

    def candidates(self, launch, rows):
        tiles = launch.kernel.tiles()
        return [tiles[self.position % len(tiles)]]


def with_tile(device, position):
    device.kernels = OneTile()
    device.kernels.position = position
    return device


def selector_of(engine):
    (trace,) = engine.executable.segments[0].program.traces.entries.values()
    return trace.selector


def planned_launches(content, precision=Precision.EXACT):
    return [planned.launch for planned in traced_with_kernels(content, precision).planned]


def check(case, device, rows):
    engine, samples = Engine(case.content, device, precision=case.precision), case.samples[:rows]
    done = engine.rows(samples)
    for row, sample in zip(done, samples, strict=True):
        got, wanted = engine.on_torch(row), oracle_for(case.float_twin or case.content)(sample)
        is_rounded = case.precision is not Precision.EXACT and any(x.dtype.kind == "f" for x in got.values())
        if is_rounded:
            assert max(relative_error(got[name], right) for name, right in wanted.items()) < 3e-3
        else:
            assert_same(got, wanted)
    assert (len(selector_of(engine).planned), done[0].ran[0].fused_nodes) == (case.launches, case.fused_nodes)
    return engine
