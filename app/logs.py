"""One JSON object for each line, or plain text where a person is watching."""

import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

import orjson

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def printable(text: str) -> str:
    """Names come from files, and must not reach a terminal as control sequences."""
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


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Text() if sys.stderr.isatty() else _Json())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
