import asyncio
import random

import httpx
import pytest

from litesplit.api.http import forms
from litesplit.errors import MalformedRequest

FILES = [("a", ('mon "été".png', b"\r\n--\r\n-b\r\n")), ("b", ("empty", b"")), ("a", ("long", bytes(range(256)) * 50))]
BODY = httpx.Request(
    "POST", "/", data={"x": "é"}, files=FILES, headers={"Content-Type": "multipart/form-data; boundary=b"}
).read()


def read(monkeypatch, body, size):
    async def chunks(*_):
        for start in range(0, len(body), size):
            yield body[start : start + size]

    async def parts():
        form = forms.Form(None)
        return [(part.name, b"".join([chunk async for chunk in form.content()])) async for part in form.parts()]

    monkeypatch.setattr(forms, "chunks", chunks)
    monkeypatch.setattr(forms, "header", lambda *_: b'multipart/form-data; charset=utf-8; boundary="b"')
    return asyncio.run(parts())


@pytest.mark.parametrize("size", [1, 2, 7, 100, 10**6])
@pytest.mark.parametrize(
    "body", [BODY, BODY.rstrip(), b"a preamble\r\n" + BODY + b"more"], ids=["usual", "bare", "wordy"]
)
def test_the_parts_are_the_same_however_the_body_arrives(monkeypatch, body, size):
    assert read(monkeypatch, body, size) == [("x", "é".encode()), *((name, file[1]) for name, file in FILES)]


def test_a_form_that_is_cut_short_is_refused(monkeypatch):
    for end in [*range(200), len(BODY) - 3, *random.Random(0).sample(range(len(BODY) - 3), 20)]:
        with pytest.raises(MalformedRequest, match="ends before"):
            read(monkeypatch, BODY[:end], 1000)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"\r\n" * 9000 + BODY, "8,192 bytes"),
        (b"--b\r\n" + b"X: y\r\n" * 9000, "8,192 bytes"),
        (b"--b\r\n\r\nx\r\n--b--", "no Content-Disposition"),
        (b"--b\r\nContent-Disposition: form-data; name=x\r\n\r\n\r\n" * 65, "64 fields"),
    ],
    ids=["preamble", "headers", "no name", "fields"],
)
def test_a_wasteful_form_is_refused(monkeypatch, body, cause):
    with pytest.raises(MalformedRequest, match=cause):
        read(monkeypatch, body, 1000)
