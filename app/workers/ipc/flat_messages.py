"""Inference calls and replies as built-in types.

Pickle imports every class and function that it meets, at both ends. For the named tuples, enums and arrays of one
request, that is most of what sending it costs.
"""

from collections.abc import Callable, Mapping
from pickle import PickleBuffer
from typing import Any

import numpy as np

from litesplit.engine.media.formats import File
from litesplit.engine.options import Precision, TargetOptions
from litesplit.engine.tasks.settings import Files
from litesplit.workers.ipc.messages import Call, Infer, Inferred, Reply

_OTHER, _CALL, _REPLY = range(3)
_PLAIN_TYPES = frozenset(map(np.dtype, "?bBhHiIqQefd"))
Flat = tuple[Any, ...]


def flattened(message: Any) -> Flat:
    """The message as a tuple that `restored` turns back."""
    if type(message) is Call and type(message.job) is Infer:
        model_id, signature, inputs, (target, *settings), precision, *rest = message.job
        job = model_id, signature, _flat_arrays(inputs), (str(target), *settings), str(precision), *rest
        return _CALL, message.call_id, job, *message[2:]
    if type(message) is Reply and type(message.result) is Inferred and message.error is None:
        return _REPLY, message.call_id, _flat_arrays(message.result.outputs), *message.result[1:]
    return _OTHER, message


def restored(flat: Flat) -> Any:
    if flat[0] == _CALL:
        model_id, signature, inputs, target_options, precision, *rest = flat[2]
        job = Infer(model_id, signature, _arrays(inputs), TargetOptions(*target_options), Precision(precision), *rest)
        return Call(flat[1], job, *flat[3:])
    if flat[0] == _REPLY:
        return Reply(flat[1], Inferred(_arrays(flat[2]), *flat[3:]))
    return flat[1]


def _flat_arrays(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: (x.shape, x.dtype.str, PickleBuffer(x)) if _is_plain(x) else _with_contents(x, PickleBuffer)
        for name, x in values.items()
    }


def _with_contents(value: Any, convert: Callable[[Any], Any]) -> Any:
    """The value with each file's content converted. Only as a `PickleBuffer` does it cross in shared memory."""
    if type(value) is not Files:
        return value
    return value._replace(files=[File(name, convert(content)) for name, content in value.files])


def _is_plain(value: Any) -> bool:
    """Whether it is an array that its shape, its type's code and its bytes describe."""
    return type(value) is np.ndarray and value.dtype in _PLAIN_TYPES and value.flags.c_contiguous


def _arrays(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: np.ndarray(*x) if type(x) is tuple else _with_contents(x, bytes) for name, x in values.items()}
