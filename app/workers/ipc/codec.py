"""Messages as MessagePack, for local and Ray workers alike.

Unlike a pickle, a message names no code. It can build only plain values, arrays, and the records and errors that
`messages` declares.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec.msgpack import Decoder, Encoder, Ext

from litesplit import errors
from litesplit.engine.tasks.settings import Settings
from litesplit.engine.tflite.dtypes import Array, DType, Shape
from litesplit.workers.ipc import messages
from litesplit.workers.ipc.messages import Job, Message, Reply

T = TypeVar("T")
# Where an array lies outside its message. Each kind of channel gives the two numbers its own meaning.
Location = tuple[int, int]
Buffer = bytes | bytearray | memoryview
_ARRAY, _STRINGS, _ERROR = range(3)
_DTYPE_NAMES = {dtype.numpy: dtype.numpy.name for dtype in DType if dtype.numpy.kind != "O"}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}
_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (*vars(errors).values(), *vars(messages).values())
    if isinstance(kind, type) and issubclass(kind, Exception)
}
_encode = Encoder().encode
_decode_array = Decoder(tuple[str, Shape, bytearray | Location]).decode
_decode_strings = Decoder(tuple[Shape, list[bytes]]).decode
_decode_error = Decoder(tuple[str, list[str | bool]]).decode
_decode_settings = Decoder(tuple[Settings, Settings]).decode


class MalformedMessage(Exception):
    """What arrived is no message of this version of litesplit."""


def raw_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class Codec:
    def __init__(self, place: Callable[[Array], Location | None], find: Callable[[Location], Any]) -> None:
        """`place` puts an array outside the message, or declines. `find` gives a buffer that starts with it again."""
        self._place = place
        self._find = find
        self._encoder = Encoder(enc_hook=self._extension)
        self._decoder: Decoder[Message] = Decoder(Message, ext_hook=self._value)
        # Those of all arrays in the message that was last decoded.
        self.array_bytes = 0

    def encode(self, message: Message) -> bytes:
        return self._encoder.encode(message)

    def decode(self, body: Buffer) -> Message:
        self.array_bytes = 0
        try:
            return self._decoder.decode(body)
        except (msgspec.DecodeError, ValueError, TypeError, LookupError) as error:
            raise MalformedMessage(repr(error)[:200]) from error

    def close(self) -> None:
        """Let go of the channel, whose shared memory would otherwise wait for the garbage collector."""
        del self._place, self._find

    def _extension(self, value: Any) -> Ext:
        if isinstance(value, np.ndarray):
            if value.dtype.kind in "OS":
                return Ext(_STRINGS, _encode((value.shape, value.ravel().tolist())))
            return Ext(
                _ARRAY, _encode((_DTYPE_NAMES[value.dtype], value.shape, self._place(value) or raw_bytes(value)))
            )
        # An error of the engine's own crosses as the public one that it derives from.
        kind = next((kind for kind in type(value).__mro__ if _ERRORS.get(kind.__name__) is kind), None)
        if kind is None:
            raise TypeError(f"A {type(value).__name__} cannot be sent to or from a worker")
        args = [x if isinstance(x, bool) else str(x).encode(errors="backslashreplace").decode() for x in value.args]
        return Ext(_ERROR, _encode((kind.__name__, args)))

    def _value(self, code: int, data: memoryview) -> Any:
        if code == _ARRAY:
            dtype, shape, content = _decode_array(data)
            array = np.ndarray(shape, _DTYPES[dtype], self._find(content) if isinstance(content, tuple) else content)
            self.array_bytes += array.nbytes
            return array
        if code == _STRINGS:
            shape, strings = _decode_strings(data)
            return np.array(strings, object).reshape(shape)
        name, args = _decode_error(data)
        return _ERRORS[name](*args)


_SELF_CONTAINED = Codec(place=lambda _: None, find=bytes)


def result_of(job: Job, reply: Reply) -> Any:
    """The reply's result, as the type that the job gives."""
    return reply.result if job.gives is None else msgspec.convert(reply.result, job.gives)


def packed(value: object) -> bytes:
    """Plain data with its arrays inside, as bytes that other processes keep and pass on without reading them."""
    return _SELF_CONTAINED._encoder.encode(value)


def unpacked(content: bytes, kind: type[T]) -> T:
    return msgspec.msgpack.decode(content, type=kind, ext_hook=_SELF_CONTAINED._value)


def packed_settings(request: Settings, saved: Settings) -> bytes:
    """The settings as bytes, by which a decoder finds their pipeline without reading them again."""
    return _encode((request, saved))


def unpacked_settings(packed: bytes) -> tuple[Settings, Settings]:
    settings: tuple[Settings, Settings] = _decode_settings(packed)
    return settings
