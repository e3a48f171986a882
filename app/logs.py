"""Logging: one JSON object for each line, or plain text on a terminal."""

import logging
import os
import re
import sys
import threading
from contextvars import ContextVar
from datetime import UTC, datetime
from random import getrandbits
from typing import Any, TextIO

import orjson

from litesplit.errors import LitesplitError

log = logging.getLogger(__name__)
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
_VALID_REQUEST_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)


def begin_request(given_id: str) -> str:
    """Set and return this context's `request_id`: the client's own if it is plain and short, or else a new one."""
    identifier = given_id if _VALID_REQUEST_ID.fullmatch(given_id) else f"{getrandbits(64):016x}"
    request_id.set(identifier)
    return identifier


def printable(text: str) -> str:
    """The text with its control characters escaped, since names from model files must not control a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "pid": record.process,
            "message": printable(record.getMessage()),
            "request_id": request_id.get(),
            **getattr(record, "fields", {}),
            "trace": record.exc_info and "\n".join(_trace(self, record)),
        }
        return orjson.dumps({name: value for name, value in fields.items() if value is not None}).decode()


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        tag = f" [{request_id.get()}]" if request_id.get() else ""
        line = f"{self.formatTime(record)} {record.levelname} {printable(record.getMessage())}{tag}"
        return "\n".join([line, *_trace(self, record)])


def _trace(formatter: logging.Formatter, record: logging.LogRecord) -> list[str]:
    return [*map(printable, formatter.formatException(record.exc_info).split("\n"))] if record.exc_info else []


def configure_logging(stream: TextIO = sys.stderr) -> None:
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Text() if stream.isatty() else _Json())
    logging.basicConfig(level=logging.INFO, handlers=[handler])


def log_pipe(source: str) -> int:
    """A descriptor whose lines are logged, for native code, whose output is unformatted and holds models' names."""

    def copy() -> None:
        with os.fdopen(reading, encoding="utf-8", errors="replace") as lines:
            for line in lines:
                if line.strip() and not line.startswith("INFO: "):
                    log.warning("%s: %s", source, line.rstrip())

    reading, writing = os.pipe()
    threading.Thread(target=copy, name=source, daemon=True).start()
    return writing


def log_request(method: str, path: str, status: int, seconds: float, code: str | None) -> None:
    """Write a line of the access log. `code` is that of the error, if there was one."""
    fields = {"method": method, "path": path, "status": status, "ms": round(1000 * seconds, 2), "code": code}
    log.info("%s %s %d", method, path, status, extra={"fields": fields})


def log_internal_error(error: Exception) -> LitesplitError:
    """Log an unexpected exception with its trace, and return the error that the caller gets in its place."""
    log.error("A request met a bug in litesplit", exc_info=error)
    return LitesplitError(
        f"litesplit failed with {type(error).__name__}, which is its own bug: the server's log has the trace."
    )
