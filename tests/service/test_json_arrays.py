"""The fast way through large JSON gives what the plain way gives, for arrays and for errors."""

import base64
import json
import random
import re

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import from_json

from litesplit.api.codec import json_scanner, replies
from litesplit.api.codec.json_scanner import JsonArray
from litesplit.api.codec.parsing import parse_json
from litesplit.api.codec.tensors import check_shape_early, decode_input, encode_output
from litesplit.config import DEFAULT_LIMITS
from litesplit.engine.tflite.dtypes import DType
from litesplit.errors import InputMismatch, LitesplitError, MalformedRequest

ODD = [True, None, "NaN", "],[", [], [1], {}, {"a": 1}, 1.0, 0.5, -1, 256, 1e39, 2**63, -(2**63) - 1, 10**30, np.nan]
TYPES = ["float32", "float16", "bfloat16", "uint8", "int64", "uint64", "bool", "complex64", "string"]


def outcome(given, dtype):
    try:
        array = decode_input("x", given, DType(dtype), DEFAULT_LIMITS)
    except LitesplitError as error:
        return str(error)
    return array.dtype, array.shape, array.tolist() if dtype == "string" else array.tobytes()


@pytest.mark.parametrize("indent", [None, 1])
def test_a_block_of_numbers_is_a_json_array(indent):
    x = np.random.default_rng(0).random((1, 40, 20, 3), np.float32)
    body = json.dumps({"id": "a,[b", "inputs": [{"shape": x.shape, "data": x.tolist()}]}, indent=indent).encode()
    (tensor,) = parse_json(body, DEFAULT_LIMITS)["inputs"]
    assert isinstance(tensor["data"], JsonArray) and tensor["shape"] == [1, 40, 20, 3]
    np.testing.assert_array_equal(decode_input("x", tensor["data"], DType.FLOAT32, DEFAULT_LIMITS), x)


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


@pytest.fixture
def tiny_pieces(monkeypatch):
    monkeypatch.setattr(json_scanner, "PIECE_BYTES", 16)
    monkeypatch.setattr(json_scanner, "_FIRST_WINDOW_BYTES", 4)
    monkeypatch.setattr(json_scanner, "_SHORT_VALUE", re.compile(rb"[\w.+-]+"))
    monkeypatch.setattr(json_scanner, "_SEARCHED_BYTES", 5)


def random_input(rng):
    shape = [rng.choice([0, 1, 1, 2, 2, 3, 7]) for _ in range(rng.randrange(4))]
    dtype, choices = rng.choice(
        [
            ("float32", [0.123456789, -3, "NaN", np.inf]),
            ("int8", [0, -128, 1.0]),
            ("uint64", [0, 2**64 - 1]),
            ("bool", [True, False, 1]),
            ("complex64", [1.5, 2]),
            ("string", ["", '],["{:', "\\", 'é😀\\"' * 9]),
        ]
    )
    data = np.array([rng.choice(choices) for _ in range(int(np.prod(shape)))], object).reshape(shape).tolist()
    if rng.random() < 0.15:
        size = rng.randrange(60)
        return "uint8", {"shape": [size], "b64": base64.encodebytes(rng.randbytes(size)).decode()}
    return dtype, data


def test_wherever_the_pieces_are_cut_and_the_text_is_damaged_the_outcome_is_the_plain_parsers(tiny_pieces):
    rng, accepted = random.Random(0), 0
    for _ in range(6000):
        dtype, data = random_input(rng)
        layout = {"indent": rng.choice([None, None, 9]), "ensure_ascii": rng.random() < 0.5}
        body = bytearray(json.dumps({"x": data, "y": 1} if rng.random() < 0.5 else {"x": data}, **layout).encode())
        for _ in range(rng.choice([0, 0, 1, 2])):
            at = rng.randrange(5, len(body))
            body[at : at + rng.randrange(2)] = rng.choice([b"", *(bytes([mark]) for mark in b'[],"{}\\1 =')])
        try:
            got = outcome(json_scanner.Scanner(bytes(body), DEFAULT_LIMITS, 1000).document().get("x"), dtype)
        except MalformedRequest as error:
            got = str(error)
        try:
            wanted = outcome(from_json(body).get("x"), dtype)
        except ValueError as error:
            wanted = str(error)
        accepted += not isinstance(wanted, str)
        assert isinstance(got, str) if isinstance(wanted, str) else got == wanted, body
    assert 2000 < accepted < 4000


@pytest.mark.parametrize("encoding", ["list", "b64"])
@pytest.mark.parametrize("shape", [(), (0,), (50,), (2, 30), (30, 2), (2, 3, 20), (40, 0), (0, 40)], ids=str)
def test_a_reply_in_pieces_is_the_whole_one(monkeypatch, shape, encoding):
    monkeypatch.setattr(replies, "_PIECE_VALUES", 8)
    monkeypatch.setattr(replies, "_PIECE_BYTES", 9)
    for values in np.array([0.5, np.nan, 2, -np.inf]), np.array([1j, 2]), np.array([b"a", "é".encode()], object):
        array = np.resize(values, shape)
        pieces = replies.json_pieces({"outputs": [replies.deferred_output("y", array, encoding), {}]})
        whole = {"outputs": [encode_output("y", array, encoding), {}]}
        assert b"".join(pieces) == orjson.dumps(whole, option=orjson.OPT_SERIALIZE_NUMPY)


def test_long_lists_of_a_wrong_shape_are_refused_before_their_values_are_read():
    data = parse_json(b"[%b0]" % (b"0," * (2**21 - 1)), DEFAULT_LIMITS)
    tensor = {"name": "x", "dtype": "float32", "shape": [1, 1024, 2048]}
    check_shape_early({"data": data, "shape": [1024, 2048]}, tensor, DEFAULT_LIMITS)
    check_shape_early(data, tensor | {"shape": [], "any_rank": True}, DEFAULT_LIMITS)
    for wrong, cause in (data, "the model takes"), ({"data": data, "shape": [1, 2]}, "needs 2"):
        with pytest.raises(InputMismatch, match=cause):
            check_shape_early(wrong, tensor, DEFAULT_LIMITS)


def test_an_unknown_field_ends_a_body_of_very_many():
    body = json.dumps(dict.fromkeys(map(str, range(20_000)))).encode()
    with pytest.raises(MalformedRequest, match="'1' is unknown"):
        parse_json(body, DEFAULT_LIMITS, known={"0"})
