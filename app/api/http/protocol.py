"""uvicorn's HTTP protocol, with two copies fewer of a large body."""

from typing import Any

from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class HttpProtocol(HttpToolsProtocol):
    def on_body(self, body: bytes) -> None:
        """Take in a part of the body, a large one without copying it.

        uvicorn copies each part into a bytearray and out again, but adding one to empty bytes copies nothing.
        """
        cycle: Any = self.cycle
        if not cycle.body and len(body) > HIGH_WATER_LIMIT:
            cycle.body = b""
        elif type(cycle.body) is bytes:
            # Adding many small parts to bytes would take quadratic time.
            cycle.body = bytearray(cycle.body)
        super().on_body(body)
