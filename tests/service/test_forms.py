import asyncio
import io
import random
from dataclasses import replace
from unittest.mock import Mock

import httpx
import pytest
from pydantic import Field

from benchmarks.bodies import FORM, part
from litesplit.api.http.requests import forms
from litesplit.api.http.requests.forms import FormField, FormLayout, FormPart
from litesplit.config import Limits
from litesplit.errors import MalformedRequest, TooLarge
from tests.graphs import scaler
from tests.service.client import ok, refused

NEAR_BOUNDARIES = b"\r\n--\r\n-b\r\n--b-x\r\n--b\rx\r\n--bb\r\n--b-\r\n"
FILES = [("a", ("mon été.png", NEAR_BOUNDARIES)), ("b", ("empty", b"")), ("a", ("long", bytes(range(256)) * 50))]
BODY = httpx.Request("POST", "/", data={"x": "é"}, files=FILES, headers=FORM).read()
END = b"--b--\r\n"
LAYOUT = FormLayout(
    values={"x": Field()},
    texts={"long": FormField(max_bytes=10), "text": FormField(repeats=True)},
    files={"a": FormField(repeats=True), "b": FormField(), "long": FormField(max_bytes=10)},
)


def text(name, content):
    return part(name, content, b"")


@pytest.fixture
def read(monkeypatch):
    def read(body, size=1000, layout=LAYOUT, upload=None):
        async def chunks(*_, is_upload):
            for start in range(0, len(body), size):
                yield body[start : start + size]

        monkeypatch.setattr(forms, "chunks", chunks)
        headers = {b"content-type": b'multipart/form-data; charset=utf-8; boundary="b"'}
        state = {"headers": headers, "service": Mock(config=Mock(limits=Limits(max_samples=3)))}
        return asyncio.run(forms.read_form(Mock(scope={"state": state}), layout, upload))

    return read


@pytest.mark.parametrize("size", [1, 2, 7, 100, 10**6])
@pytest.mark.parametrize(
    "body", [BODY, BODY.rstrip(), b"a preamble\r\n" + BODY + b"more"], ids=["usual", "bare", "wordy"]
)
def test_the_parts_are_the_same_however_the_body_arrives(read, body, size):
    assert read(body, size) == ({"x": "é"}, [(name, *file) for name, file in FILES])


@pytest.mark.parametrize("size", [3, 50_000])
def test_an_upload_goes_to_its_file_and_is_not_kept(read, size):
    content, file = NEAR_BOUNDARIES * size, io.BytesIO()
    form = read(part(b"b", content) + text(b"x", b"1") + END, size, upload=file)
    assert (form, file.getvalue()) == (({"x": "1"}, [("b", "f", b"")]), content)


def test_a_form_that_is_cut_short_is_refused(read):
    for end in [*range(200), len(BODY) - 3, *random.Random(0).sample(range(len(BODY) - 3), 20)]:
        with pytest.raises(MalformedRequest, match="ends before"):
            read(BODY[:end])


def test_blank_fields_are_left_out_but_for_a_text_that_is_an_input(read):
    blanks = text(b"x", b" \r\n") + text(b"long", b"") + text(b"a", b"") + part(b"b", b"", b'; filename=""')
    assert read(blanks + text(b"text", b"") + END) == ({}, [("text", None, b"")])


def test_a_value_loses_its_byte_order_mark_and_line_end(read):
    assert read(text(b"x", "\ufeffé\r\n".encode()) + END).values == {"x": "é"}


def test_a_text_and_files_may_share_a_name(read):
    layout = replace(LAYOUT, files={}, other_files=FormField(repeats=True))
    form = read(text(b"long", b"1") + part(b"long", b"2") + END, layout=layout)
    assert form.parts == [FormPart("long", None, b"1"), FormPart("long", "f", b"2")]


@pytest.mark.parametrize(
    ("start", "error", "cause"),
    [
        pytest.param(b"\r\n" * 20_000, MalformedRequest, "32,768 bytes", id="preamble"),
        pytest.param(b"--b\r\n" + b"X: y\r\n" * 100, MalformedRequest, "header count", id="many headers"),
        pytest.param(b"--b\r\nX: " + b"y" * 9000, MalformedRequest, "header size", id="long header"),
        pytest.param(b"--b\r\n\r\n", MalformedRequest, "no Content-Disposition", id="no name"),
        pytest.param(text(b"x", b"") * 65, MalformedRequest, "64 fields", id="many fields"),
        pytest.param(part(b"a", b"") * 4, TooLarge, "LITESPLIT_MAX_SAMPLES", id="many inputs"),
        pytest.param(text(b"y", b""), MalformedRequest, "'y' is unknown: use one of a, b, .* put @", id="unknown"),
        pytest.param(part(b"x", b""), MalformedRequest, "'x' takes no file", id="file for a text"),
        pytest.param(text(b"a", b"a.png") * 2, MalformedRequest, "no file: .* a=@", id="text for a file"),
        pytest.param(text(b"x", b"1") * 2, MalformedRequest, "'x' is given twice", id="two values"),
        pytest.param(part(b"b", b"") * 2, MalformedRequest, "'b' is given twice", id="two files"),
        pytest.param(text(b"long", b"1") + part(b"long", b""), MalformedRequest, "twice", id="text and file"),
        pytest.param(text(b"x", b"1" * 70_000), MalformedRequest, "65,536 bytes", id="long value"),
        pytest.param(part(b"long", b"1" * 11), TooLarge, "10 bytes", id="long file"),
        pytest.param(text(b"x", b"caf\xe9") * 2, MalformedRequest, "'x' is not in UTF-8", id="Latin-1"),
    ],
)
def test_a_form_that_breaks_a_rule_is_refused_before_its_end(read, start, error, cause):
    with pytest.raises(error, match=cause):
        read(start)


def test_a_file_may_have_a_name_in_another_encoding(api):
    body = part(b"file", scaler(), b'; filename="caf\xe9.tflite"') + END
    model = ok(api.http.post("/models", content=body, headers=FORM))["id"]
    assert model == api.upload(scaler())
    body = text(b"model_id", model.encode()) + part(b"x", b"?", b'; filename="caf\xe9.npy"') + END
    refused(api.http.post("/infer", content=body, headers=FORM), 422, "unreadable_file", "xe9.npy")
