"""What wasteful and large bodies cost the HTTP process, and everyone else: `python -m benchmarks.bodies [WORD...]`.

Memory is the rise of that process's peak. Throughout, another client asks for `/healthz` every 10 ms.
"""

import base64
import json
import re
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from benchmarks.table import Reaches, print_hardware, print_row, print_table
from tests.graphs import GraphBuilder, packed
from tests.service.client import Client, own_server

LARGE = 260_000_000
V2 = "/v2/models/count/infer"
FORM = {"Content-Type": "multipart/form-data; boundary=b"}


class Case(NamedTuple):
    what: str
    route: str
    body: Callable[[], bytes]
    is_valid: bool = False
    headers: Mapping[str, str] = {}


def repeated(item: bytes, size: int) -> bytes:
    return (item + b",") * (size // (len(item) + 1) - 1) + item


def listing(item: bytes, size: int, model: str = "count", last: bytes = b"") -> bytes:
    return b'{"model_id":"%b","inputs":{"x":[%b%b]}}' % (model.encode(), repeated(item, size), last)


def fields(count: int) -> bytes:
    return b",".join(b'"%x":0' % n for n in range(count))


def encoded(size: int) -> bytes:
    text = base64.b64encode(bytes(size // 16 * 12))
    return b'{"model_id":"count","inputs":{"x":{"shape":[%d],"b64":"%b"}}}' % (size // 16 * 3, text)


def filling(count: int, **more: str) -> bytes:
    return json.dumps({"model_id": "fill", "inputs": {"x": [count]}, **more}).encode()


def filling_v2(count: int, is_binary: bool) -> bytes:
    given = {"name": "x", "datatype": "INT32", "shape": [1], "data": [count]}
    return json.dumps({"inputs": [given], "parameters": {"binary_data_output": is_binary}}).encode()


def part(name: bytes, content: bytes, filename: bytes = b'; filename="f"') -> bytes:
    return b'--b\r\nContent-Disposition: form-data; name="%b"%b\r\n\r\n%b\r\n' % (name, filename, content)


def form(*parts: bytes) -> bytes:
    return b"".join([part(b"model_id", b"count", b""), *parts, b"--b--\r\n"])


FLOAT = b"0.5488135039273248"
CASES = [
    Case("A million empty inputs, `/v2`", V2, lambda: b'{"inputs":[%b]}' % repeated(b"{}", 3_000_000)),
    Case("Two million unknown fields", "/infer", lambda: b"{%b}" % fields(2_000_000)),
    Case("Two million inputs", "/infer", lambda: b'{"model_id":"count","inputs":{%b}}' % fields(2_000_000)),
    Case("Two million fields, index", "/v2/repository/index", lambda: b"{%b}" % fields(2_000_000)),
    Case("A shape of 15 million axes", V2, lambda: b'{"inputs":[{"shape":[%b]}]}' % repeated(b"1", 30_000_000)),
    Case("Ten million empty lists, ragged", "/infer", lambda: listing(b"[]", 30_000_000, last=b",0")),
    Case("Ten million strings", "/infer", lambda: listing(b'"ab"', 50_000_000, "words")),
    Case("One long model id", "/infer", lambda: b'{"model_id":"%b"}' % (b"a" * LARGE)),
    Case("Floats, the last one `null`", "/infer", lambda: listing(FLOAT, LARGE, last=b",null")),
    Case("Zeros of a wrong shape", "/infer", lambda: listing(b"0", LARGE, "rows")),
    Case("A form of a million files", "/infer", lambda: form(part(b"x", b"") * 1_000_000), headers=FORM),
    Case("A form of line breaks", "/models", lambda: b"\r\n" * 15_000_000, headers=FORM),
    Case("A form with one large file", "/infer", lambda: form(part(b"x", bytes(LARGE))), headers=FORM),
    Case("A form with 17,000 files", "/infer", lambda: form(part(b"x", bytes(15_000)) * 17_000), headers=FORM),
    Case("A form of near boundaries", "/infer", lambda: form(part(b"x", b"\r\n--b-x" * (LARGE // 7))), headers=FORM),
    Case("Floats", "/infer", lambda: listing(FLOAT, LARGE), True),
    Case("Zeros", "/infer", lambda: listing(b"0", LARGE), True),
    Case("Rows of three", "/infer", lambda: listing(b"[0.25,0.5,1.0]", LARGE, "rows"), True),
    Case('Floats and `"NaN"`', "/infer", lambda: listing(FLOAT + b',"NaN"', LARGE), True),
    Case("Zeros, as int64", "/infer", lambda: listing(b"0", LARGE, "wide"), True),
    Case("Base64", "/infer", lambda: encoded(LARGE), True),
    Case("A reply as lists", "/infer", lambda: filling(50_000_000), True),
    Case("A reply as base64", "/infer", lambda: filling(100_000_000, output_encoding="b64"), True),
    Case("A reply as lists, `/v2`", "/v2/models/fill/infer", lambda: filling_v2(50_000_000, False), True),
    Case("A reply in binary, `/v2`", "/v2/models/fill/infer", lambda: filling_v2(100_000_000, True), True),
]


def upload_models(api: Client) -> None:
    """Models that compute next to nothing, so that the bodies are all of the cost."""
    for name, dtype in {"count": "float32", "rows": "float32", "wide": "int64", "words": "string"}.items():
        net, shape = GraphBuilder(), (-1, 3) if name == "rows" else (-1,)
        size = net.op("SHAPE", net.input(shape, dtype, name="x"), shape=(len(shape),), dtype="int32", out_type=2)
        api.upload(packed(net.graph(size)), name=name)
    net = GraphBuilder()
    filled = net.op("FILL", net.input((1,), "int32", name="x"), net.constant(0.125), shape=(-1,), dtype="float32")
    api.upload(packed(net.graph(filled)), name="fill")
    api.answer("count", {"x": [1]})


def memory(pid: int, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def exchange(port: int | None, case: Case, body: bytes) -> tuple[int, int, float]:
    """The reply's status and size, and the seconds from the body's first byte to the reply's last."""
    connection, start, size = HTTPConnection("127.0.0.1", port), time.perf_counter(), 0
    connection.request("POST", case.route, body, case.headers)
    reply = connection.getresponse()
    while piece := reply.read(1 << 20):
        size += len(piece)
    connection.close()
    return reply.status, size, time.perf_counter() - start


def main(words: list[str]) -> None:
    print_hardware()
    print_table(["Body", "MB", "Status", "Seconds", "Memory, times the MB", "Slowest `/healthz`, s"])
    reaches, waits, refusals = Reaches(), [], []
    growths: dict[bool, list[float]] = {False: [], True: []}
    for case in (case for case in CASES if all(word in case.what for word in words)):
        # A server of its own, since memory that an earlier case freed would be used again unseen.
        with own_server(target="cpu") as api, ThreadPoolExecutor(1) as sender:
            upload_models(api)
            pid = api.server.process.pid
            body, slowest = case.body(), 0.0
            Path(f"/proc/{pid}/clear_refs").write_text("5")
            before, sent = memory(pid, "VmRSS"), sender.submit(exchange, api.server.port, case, body)
            while not sent.done():
                start = time.perf_counter()
                api.http.get("/healthz").raise_for_status()
                slowest = max(slowest, time.perf_counter() - start)
                time.sleep(0.01)
            status, reply_size, seconds = sent.result()
            assert status == 200 if case.is_valid else 400 <= status < 500, (case.what, status)
            size = max(len(body), reply_size)
            growth = (memory(pid, "VmHWM") - before) / size
            print_row(case.what, f"{size / 1e6:.0f}", status, f"{seconds:.2f}", f"{growth:.1f}", f"{slowest:.2f}")
            waits.append(slowest)
            growths[case.is_valid].append(growth)
            refusals += [] if case.is_valid else [seconds]
    reaches.add("The slowest refusal", max(refusals, default=None), "at most", 1, " s")
    reaches.add("A refusal's memory", max(growths[False], default=None), "at most", 10)
    reaches.add("A valid body's memory", max(growths[True], default=None), "at most", 6)
    reaches.add("The slowest `/healthz`", max(waits), "at most", 0.5, " s")
    reaches.finish()


if __name__ == "__main__":
    main(sys.argv[1:])
