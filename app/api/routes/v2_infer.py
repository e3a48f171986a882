"""Inference in the Open Inference Protocol, with JSON and binary tensors."""

import asyncio
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from math import prod
from typing import Any

import orjson
from fastapi import APIRouter, Request, Response

from litesplit.api.codec.offload import LARGE_BYTES, in_thread, in_thread_if_large
from litesplit.api.codec.parsing import parse_json, read_json, validated
from litesplit.api.codec.replies import Buffer, Lists, compressed, encoded_size, json_pieces, slices
from litesplit.api.codec.schemas.v2 import DEFAULT_TENSOR_PARAMETERS, TensorParameters, V2Input, V2Request, datatype
from litesplit.api.codec.tensors import (
    check_shape_early,
    check_type,
    from_bytes,
    from_lists,
    to_bytes,
    to_lists,
    type_name,
)
from litesplit.api.http.errors import V2_ERROR_RESPONSES
from litesplit.api.http.openapi import request_body
from litesplit.api.http.replying import CancelOnDisconnect, DirectRoute, StreamedResponse
from litesplit.api.http.requests.bodies import WINDOW_BITS, read_body
from litesplit.api.http.requests.state import delivery_of, header, service_of
from litesplit.api.routes.v2 import model_name
from litesplit.api.service import inference, open_inference
from litesplit.api.service.inference import RawAnswer, Signature, input_types
from litesplit.config import DEFAULT_LIMITS, Limits
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.errors import InputMismatch, MalformedRequest

router = APIRouter(tags=["open inference protocol"], responses=V2_ERROR_RESPONSES, route_class=DirectRoute)
_JSON_LENGTH = "inference-header-content-length"
_JSON_HEADERS = {"content-type": "application/json"}
_CACHED_HEAD_BYTES = 4096
# A byte of short strings takes about as long to decode as this many of JSON.
_STRING_COST = 8
_ListEncoder = Callable[[str, Array, None], Any]
# A reply's JSON, and the binary tensors that follow it.
_Content = tuple[dict[str, Any], list[Buffer]]


def _documented() -> dict[str, Any]:
    parameters = [{"name": "name", "in": "path", "required": True, "schema": {"type": "string", "examples": ["demo"]}}]
    replies: dict[str, Any] = {"200": {"content": {"application/octet-stream": {}}}}
    return {"parameters": parameters, "responses": replies} | request_body(V2Request)


@router.post("/v2/models/{name}/infer", openapi_extra=_documented(), summary="Run a model")
@router.post("/v2/models/{name}/versions/{version}/infer", include_in_schema=False)
async def infer(request: Request) -> Response:
    service = service_of(request)
    limits = service.config.limits
    name = model_name(request)
    body = await read_body(request)
    # An unknown model is reported before a malformed body.
    await service.catalog.cached_record(name)
    length = _json_length(request, body)
    if length == 0 and header(request, _JSON_LENGTH.encode()):
        parsed = _raw_request(open_inference.v2_signature(await service.runnable(name), None), body)
    elif length < min(len(body), _CACHED_HEAD_BYTES):
        parsed = _binary_head(body[:length])
    else:
        parsed = validated(V2Request, await read_json(body[:length], limits))
    settings = open_inference.request_settings(parsed.parameters)
    delivery = delivery_of(request)
    record = await service.model_for(name, settings, delivery.caller)
    signature = open_inference.v2_signature(record, settings.signature)
    wanted = open_inference.requested_outputs(parsed, signature)
    binary = memoryview(body)[length:] if length < len(body) else memoryview(b"")
    # Binary numbers are used where they lie, and strings are each copied out.
    has_strings = "BYTES" in [tensor.datatype for tensor in parsed.inputs]
    inputs = await in_thread_if_large(
        _STRING_COST * len(body) if has_strings else length, lambda: _inputs(parsed.inputs, signature, binary, limits)
    )
    del body
    top_k = max((output.classification for output in wanted.values()), default=0)
    with CancelOnDisconnect(request):
        answer = await inference.infer(service, name, record, signature, inputs, settings, delivery, top_k)

    def reply(lists: _ListEncoder) -> _Content:
        head = {"model_name": name, "model_version": open_inference.VERSION} | (
            {} if parsed.id is None else {"id": parsed.id}
        )
        listed, tensors = _outputs(answer, wanted, signature, settings.binary_data_output, lists)
        return {**head, "parameters": open_inference.execution_parameters(answer), "outputs": listed}, tensors

    # Clients that accept several encodings do so by default, and would only lose time by it.
    encoding = header(request, b"accept-encoding").lower()
    headers = {"content-encoding": encoding.decode()} if encoding in WINDOW_BITS else {}
    if (size := encoded_size(answer.outputs.values())) > LARGE_BYTES:
        pieces, described = await in_thread(lambda: _in_pieces(*reply(Lists)))
        if headers:
            pieces = compressed(pieces, WINDOW_BITS[encoding])
            described.pop("content-length", None)
        return StreamedResponse(pieces, size, headers | described)
    content, tensors = reply(to_lists)
    text = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    whole = b"".join([text, *tensors])
    if headers:
        whole = await asyncio.to_thread(zlib.compress, whole, 1, WINDOW_BITS[encoding])
    return Response(whole, headers=headers | (_binary_headers(len(text)) if tensors else _JSON_HEADERS))


def _binary_headers(json_length: int) -> dict[str, str]:
    return {"content-type": "application/octet-stream", _JSON_LENGTH: str(json_length)}


def _in_pieces(content: dict[str, Any], tensors: list[Buffer]) -> tuple[Iterator[Buffer], dict[str, str]]:
    """A large reply and its headers. JSON that precedes binary tensors is written twice, first to learn its length."""
    if not tensors:
        return json_pieces(content), dict(_JSON_HEADERS)
    length = sum(map(len, json_pieces(content)))
    headers = _binary_headers(length) | {"content-length": str(length + sum(map(len, tensors)))}
    return chain(json_pieces(content), slices(tensors)), headers


@lru_cache(256)
def _binary_head(head: bytes) -> V2Request:
    """The parsed JSON that precedes binary tensors. It is cached, since a client sends the same each time."""
    return validated(V2Request, parse_json(head, DEFAULT_LIMITS))


def _json_length(request: Request, body: bytes) -> int:
    stated = header(request, _JSON_LENGTH.encode()).strip()
    if stated and not (stated.isdigit() and len(stated) < 20 and int(stated) <= len(body)):
        raise MalformedRequest(
            f"Inference-Header-Content-Length is {stated[:30].decode('latin-1')!r}, but the body has {len(body)} bytes."
        )
    return int(stated) if stated else len(body)


def _raw_request(signature: Signature, body: bytes) -> V2Request:
    """The request that a body without JSON stands for.

    The body is the model's only input, and its length settles the one dimension that may vary.
    """
    tensors = signature["inputs"]
    if len(tensors) != 1 or tensors[0]["shape"][1:].count(-1) > 1:
        raise InputMismatch("A body without JSON needs a model with one input, and one free dimension at most.")
    declared, dtype = tensors[0]["shape"], DType(tensors[0]["dtype"])
    shape = [abs(size) for size in declared]
    if -1 in declared and dtype.bits:
        last_free = len(shape) - 1 - declared[::-1].index(-1)
        shape[last_free] = len(body) // max(prod(shape) * dtype.numpy.itemsize, 1)
    given = {
        "name": tensors[0]["name"],
        "datatype": datatype(dtype),
        "shape": shape,
        "parameters": {"binary_data_size": len(body)},
    }
    return validated(V2Request, {"inputs": [given], "parameters": {"binary_data_output": True}})


def _inputs(given: Sequence[V2Input], signature: Signature, binary: memoryview, limits: Limits) -> dict[str, Array]:
    types = input_types(signature, [tensor.name for tensor in given])
    sizes = [(tensor.parameters or DEFAULT_TENSOR_PARAMETERS).binary_data_size for tensor in given]
    if (total := sum(filter(None, sizes))) != len(binary):
        raise MalformedRequest(
            f"The inputs' binary_data_size add up to {total}, but {len(binary)} bytes follow the JSON."
        )
    arrays = {}
    for tensor, size in zip(given, sizes, strict=True):
        name, dtype = tensor.name, types[tensor.name]
        check_type(name, tensor.datatype, datatype(dtype))
        if size is not None and tensor.data is not None:
            raise MalformedRequest(f"Input {name!r} has both data and binary_data_size: send one.")
        if size is None:
            data = [] if tensor.data is None else tensor.data
            # Let go of the body's text, unless the request has binary tensors and so may be cached.
            if not total:
                tensor.data = None
            declared = next(each for each in signature["inputs"] if each["name"] == name)
            check_shape_early({"data": data, "shape": tensor.shape}, declared, limits)
            arrays[name] = from_lists(name, data, dtype, limits, tensor.shape, null_is_nan=True)
        else:
            arrays[name] = from_bytes(name, binary[:size], dtype, tensor.shape, limits)
            binary = binary[size:]
    return arrays


def _outputs(
    answer: RawAnswer,
    wanted: Mapping[str, TensorParameters],
    signature: Signature,
    binary_by_default: bool,
    lists: _ListEncoder,
) -> tuple[list[dict[str, Any]], list[Buffer]]:
    """The outputs' entries in the JSON, with their data from `lists`, and the binary tensors that follow it."""
    listed, binary = [], []
    for name, output in wanted.items():
        array = open_inference.output_array(name, answer, output, signature)
        entry: dict[str, Any] = {"name": name, "datatype": datatype(type_name(array)), "shape": array.shape}
        if binary_by_default if output.binary_data is None else output.binary_data:
            binary.append(to_bytes(array))
            entry["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            entry["data"] = lists(name, array.reshape(-1), None)
        listed.append(entry)
    return listed, binary
