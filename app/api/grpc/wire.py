"""The outermost fields of a protobuf message, read and written by hand.

protobuf would copy a tensor twice on its way in and three times on its way out, and has no limit on what it builds.
"""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from litesplit.api.codec.replies import Buffer
from litesplit.config import Limits
from litesplit.errors import MalformedRequest, TooLarge

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def not_a_message() -> MalformedRequest:
    return MalformedRequest("The message is not the protobuf that this method takes: use the protocol's own stubs.")


def parsed(kind: Any, message: bytes) -> Any:
    """The whole message, as protobuf's class `kind` reads it."""
    try:
        return kind.FromString(message)
    except DecodeError as error:
        raise not_a_message() from error


def _read_varint(message: memoryview, position: int) -> tuple[int, int]:
    """The number at that position, and the position after it."""
    value = 0
    for count, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise not_a_message()


def fields(message: memoryview, limits: Limits) -> Iterator[tuple[int, memoryview | None, memoryview]]:
    """Each field's number, its content if that is length-delimited, and the whole field."""
    start = count = 0
    while start < len(message):
        if (count := count + 1) > limits.max_json_fields:
            raise TooLarge(f"The message has more fields than {limits.named('max_json_fields')}: send each one once.")
        key, end = _read_varint(message, start)
        kind, content = key & 7, None
        if kind == _LENGTH_DELIMITED:
            length, position = _read_varint(message, end)
            content = message[position : (end := position + length)]
        elif kind == _VARINT:
            _, end = _read_varint(message, end)
        elif kind in _FIXED_BYTES:
            end += _FIXED_BYTES[kind]
        else:
            raise not_a_message()
        if end > len(message):
            raise not_a_message()
        yield key >> 3, content, message[start:end]
        start = end


def field(number: int, *pieces: Buffer) -> list[Buffer]:
    """The pieces of a length-delimited field that holds these pieces."""
    head = bytearray()
    for value in number << 3 | _LENGTH_DELIMITED, sum(map(len, pieces)):
        while value > 0x7F:
            head.append(value & 0x7F | 0x80)
            value >>= 7
        head.append(value)
    return [bytes(head), *pieces]
