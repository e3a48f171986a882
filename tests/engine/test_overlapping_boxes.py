import numpy as np
import pytest

from litesplit.engine.tasks.postprocess.detection.boxes import corners_of, suppressed
from litesplit.engine.tasks.settings import Settings


def iou(one, other):
    shared = (np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2])).clip(0).prod()
    return shared / ((one[2:] - one[:2]).prod() + (other[2:] - other[:2]).prod() - shared)


@pytest.mark.parametrize("count", [0, 1, 128, 400])
@pytest.mark.parametrize("top_k", [3, 1000])
@pytest.mark.parametrize("class_count", [None, 2])
def test_suppression_keeps_what_it_would_box_by_box(count, top_k, class_count):
    rng = np.random.default_rng(count)
    corners = corners_of(rng.random((count, 2)), rng.uniform(0.2, 0.4, (count, 2)))
    order = rng.permutation(count)
    classes = rng.integers(0, class_count or 1, count)
    kept = []
    for box in order:
        if all(classes[each] != classes[box] or iou(corners[each], corners[box]) <= 0.3 for each in kept):
            kept.append(box)
    got = suppressed(corners, order, Settings(top_k=top_k, iou=0.3), classes if class_count else None)
    assert got.tolist() == kept[:top_k]
