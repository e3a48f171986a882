import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz import decoders, mutation

randoms = st.randoms(use_true_random=True)
scalars = (
    st.none() | st.booleans() | st.integers(0, 99) | st.integers() | st.floats() | st.text(max_size=4) | st.just("NaN")
)
nested = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3), max_leaves=8)
shapes = st.lists(st.integers(-1, 3) | st.integers(), max_size=3) | nested
typed = st.fixed_dictionaries(
    {"dtype": st.sampled_from([dtype.value for dtype in decoders.TYPES]), "shape": shapes},
    optional={"data": nested, "b64": st.sampled_from(["", "AQI=", "AAAAAA==", "é"]) | scalars},
)


@settings(max_examples=1000)
@given(randoms)
def test_the_reader_and_the_mobile_targets(rng):
    decoders.model(mutation.mutated_model(rng))


@settings(max_examples=1000)
@given(randoms)
def test_bundles(rng):
    decoders.bundle(mutation.damaged_bytes(rng.choice(mutation.bundles()), rng))


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@settings(max_examples=1000)
@given(randoms)
def test_files(rng):
    decoders.file(mutation.damaged_bytes(rng.choice(mutation.input_files()), rng))


@settings(max_examples=1000)
@given((nested | typed).map(lambda value: json.dumps(value).encode()) | st.binary(max_size=16))
def test_tensors(content):
    decoders.tensor(content)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize(
    ("target", "valid"),
    [
        (decoders.model, mutation.whole_models),
        (decoders.bundle, mutation.bundles),
        (decoders.file, mutation.input_files),
        (decoders.tensor, lambda: [b"[[1, 2], [3, 40], [5, 6]]", b"[1000000.5, 2000000, 3000000]"]),
    ],
    ids=["model", "bundle", "file", "tensor"],
)
def test_valid_bytes_are_accepted_and_damaged_ones_fall_on_both_sides(target, valid):
    # No input of floats takes the one array of strings.
    assert all(target(each) for each in valid() if b"<U1" not in each)
    rng = random.Random(0)
    accepted = sum(target(mutation.damaged_bytes(rng.choice(valid()), rng)) for _ in range(400))
    assert 8 <= accepted <= 392
