from fractions import Fraction
from math import cos, floor, sin

import numpy as np
import pytest
import torch

from litesplit.engine.runtime.backends.batch import Batch
from litesplit.engine.runtime.backends.executable import complete
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.tasks.landmarks.crops import Crop, cut
from litesplit.engine.tasks.landmarks.device_crops import DeviceCrops
from litesplit.engine.tasks.landmarks.regions import PixelRegion, pair
from litesplit.engine.tasks.landmarks.windows import windows_of
from tests.engine.harness import Engine
from tests.graphs import scaler

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 41, 4), np.uint8)
# Within the picture, over its corner, upright and around it, and far outside.
REGIONS = [(20.3, 14.1, 17.7, 11.2, 0.4), (2.2, 3.1, 25.3, 25.3, -2.5), (20.5, 15, 41, 41, 0), (-1e6, 9, 7, 7, 1)]
SIZE = 11, 7
SCALING = 127.5, 127.5
AMPLE = 1 << 30


def crop_at(x, y, width, height, angle, is_padded=False, pixels=PIXELS):
    return Crop(pixels, PixelRegion(pair(x, y), pair(width, height), angle), is_padded)


def sampled_by_hand(x, y, width, height, angle, is_padded):
    def at(column, row):
        inside = min(max(row, 0), 29), min(max(column, 0), 40)
        return PIXELS[inside][:3].astype(object) * (not is_padded or inside == (row, column))

    def pixel(u, v):
        across, down = (u / SIZE[0] - 0.5) * width, (v / SIZE[1] - 0.5) * height
        places = x + across * cos(angle) - down * sin(angle), y + across * sin(angle) + down * cos(angle)
        (left, s), (top, t) = (divmod(Fraction(round(32 * each), 32), 1) for each in places)
        rows = [(1 - s) * at(left, row) + s * at(left + 1, row) for row in (top, top + 1)]
        return [floor(value + Fraction(1, 2)) for value in (1 - t) * rows[0] + t * rows[1]]

    return [[pixel(u, v) for u in range(SIZE[0])] for v in range(SIZE[1])]


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("region", REGIONS)
def test_a_crop_is_sampled_at_thirty_seconds_of_a_pixel_and_rounded(region, is_padded):
    wanted = np.array([sampled_by_hand(*region, is_padded)])
    assert np.array_equal(cut(crop_at(*region, is_padded), SIZE, None), wanted)
    assert np.allclose(cut(crop_at(*region, is_padded), SIZE, SCALING), wanted / 127.5 - 1, atol=1e-6)


def drawn_crops(count, seed=0, is_padded=False):
    """Of two pictures. Every third is upright and on whole pixels, where positions are rounded from ties."""
    rng = np.random.default_rng(seed)
    regions = rng.uniform((-10, -10, 0.1, 0.1, -4), (50, 40, 45, 45, 4), (count, 5))
    regions[::3] = np.ceil(regions[::3]) * (1, 1, 1, 1, 0)
    pictures = PIXELS, PIXELS[5:, 9:].copy()
    return [crop_at(*region, is_padded, pictures[n % 2]) for n, region in enumerate(regions)]


def deferred(crops, scaling=SCALING, room=AMPLE):
    return DeviceCrops(windows_of(crops, SIZE, scaling, room))


def on_host(crops, scaling=SCALING):
    return np.stack([cut(crop, SIZE, scaling) for crop in crops])


@pytest.mark.parametrize("room", [0, 20_000, AMPLE])
@pytest.mark.parametrize("scaling", [SCALING, None])
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_device_cuts_the_same_bits_from_the_windows_of_several_requests(device, is_padded, scaling, room):
    crops = [*(crop_at(*region, is_padded) for region in REGIONS), *drawn_crops(300, is_padded=is_padded)]
    first, rest = deferred(crops[:50], scaling, room), deferred(crops[50:], scaling, room)
    batch = DeviceCrops.computed([first, rest[:1], rest[1:]], device.torch_device)
    wanted = on_host(crops, scaling)
    assert batch.device == device.torch_device
    assert np.array_equal(batch.cpu(), wanted)
    assert (first.shape, first.nbytes) == (wanted[:50].shape, wanted[:50].nbytes)


def test_cutting_reads_no_value_on_the_host():
    batch = DeviceCrops.computed([deferred(drawn_crops(3))], torch.device("meta"))
    assert (batch.is_meta, batch.shape) == (True, (3, 1, 7, 11, 3))


def test_only_a_crops_window_is_sent_and_only_while_that_is_cheaper_than_cutting():
    large = np.zeros((1100, 1000, 4), np.uint8)
    small, whole = crop_at(500, 600, 20, 10, 0, pixels=large), crop_at(500, 550, 1100, 1100, 0, pixels=large)
    windows = windows_of([small, whole, small, small], SIZE, None, room=600)
    assert windows.boxes.tolist() == [[490, 595, 22, 12], [0, 0, *SIZE], [490, 595, 22, 12], [0, 0, *SIZE]]
    assert windows_of([whole], SIZE, None, AMPLE).pixels.size == 11 * 7


def run(engine, pieces):
    batches = [Batch({engine.signature.inputs["x"]: piece}, piece.shape[0]) for piece in pieces]
    return batches, engine.executable.run(batches)


def doubled(engine, batches):
    return np.concatenate([batch.values[engine.signature.outputs["y"]] for batch in batches])


def test_crops_share_a_replayed_graph_with_plain_tensors_while_another_batch_is_in_flight(capturing):
    engine = Engine(scaler(shape=(1, 7, 11, 3)), capturing)
    for turn in range(RUNS_BEFORE_CAPTURE):
        crops = drawn_crops(9, turn)
        pieces = deferred(crops[:2]), deferred(crops[2:3]), on_host(crops[3:4]), deferred(crops[4:5])
        runs = run(engine, pieces), run(engine, [deferred(crops[5:])])
        assert [next(work) for _, work in runs] == [None, None]
        for _, work in runs:
            complete(work)
        batches = [batch for own, _ in runs for batch in own]
        assert np.array_equal(doubled(engine, batches), 2 * on_host(crops))
    assert {(ran.backend, ran.tier, ran.mapped) for x in batches for ran in x.ran} == {("torch", "graph", True)}


def test_a_partition_on_litert_reads_the_same_crops():
    engine = Engine(scaler(shape=(1, 7, 11, 3)), target="cpu")
    batches, work = run(engine, [deferred(crops := drawn_crops(5))])
    complete(work)
    assert np.array_equal(doubled(engine, batches), 2 * on_host(crops))
    assert [ran.backend for ran in batches[0].ran] == ["litert"]
