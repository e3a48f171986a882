"""The fast way through large JSON gives what the plain way gives, for arrays and for errors."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from litesplit.api.codec.json_arrays import JsonArray
from litesplit.api.codec.parsing import parse_json
from litesplit.api.codec.tensors import decode_input
from litesplit.config import DEFAULT_LIMITS
from litesplit.engine.dtypes import DType
from litesplit.errors import LitesplitError

ODD = [True, None, "NaN", "],[", [], [1], {}, {"a": 1}, 1.0, 0.5, -1, 256, 1e39, 2**63, -(2**63) - 1, 10**30, np.nan]
TYPES = ["float32", "float16", "bfloat16", "uint8", "int64", "uint64", "bool", "complex64", "string"]


def outcome(given, dtype):
    try:
        array = decode_input("x", given, DType(dtype), DEFAULT_LIMITS)
    except LitesplitError as error:
        return str(error)
    return array.dtype, array.shape, array.tobytes()


@pytest.mark.parametrize("indent", [None, 1])
def test_a_block_of_numbers_is_a_json_array(indent):
    x = np.random.default_rng(0).random((1, 40, 20, 3), np.float32)
    body = json.dumps({"id": "a,[b", "inputs": [{"shape": x.shape, "data": x.tolist()}]}, indent=indent).encode()
    (tensor,) = parse_json(body, DEFAULT_LIMITS)["inputs"]
    assert isinstance(tensor["data"], JsonArray) and tensor["shape"] == [1, 40, 20, 3]
    np.testing.assert_array_equal(tensor["data"].as_array(x.dtype), x)


@settings(max_examples=600)
@given(st.randoms(use_true_random=True))
def test_a_flaw_anywhere_has_the_plain_parsers_outcome(rng):
    shape, dtype = rng.choice([(3000,), (10, 300), (3, 500, 2)]), rng.choice(TYPES)
    rows = data = (np.arange(3000).reshape(shape) % 2).tolist()
    for _ in range(rng.randrange(len(shape))):
        rows = rows[rng.choice([0, -1])]
    flaw, at = rng.randrange(4), rng.choice([0, 1, -1])
    if flaw == 1 and isinstance(rows[at], list):
        # Ragged, with the right count of values.
        rows[at].append(rows[at - 1].pop())
    elif flaw:
        rows[at] = rng.choice(ODD)
    body = json.dumps({"x": data}).encode()
    assert outcome(parse_json(body, DEFAULT_LIMITS)["x"], dtype) == outcome(json.loads(body)["x"], dtype)
