"""Inference in the Open Inference Protocol, with JSON and binary tensors."""

import asyncio
import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import orjson
from fastapi import APIRouter, Request, Response

from litesplit.api.codec.offload import in_thread_if_large
from litesplit.api.codec.parsing import parse_json, validated
from litesplit.api.codec.tensors import check_type, from_bytes, from_lists, to_bytes, to_lists, type_name
from litesplit.api.codec.v2_schemas import TensorParameters, V2Input, V2Request, datatype
from litesplit.api.http.bodies import WINDOW_BITS, read_body
from litesplit.api.http.direct_route import DirectRoute
from litesplit.api.http.disconnect import CancelOnDisconnect
from litesplit.api.http.errors import V2_ERROR_RESPONSES
from litesplit.api.http.request_state import header, service_of
from litesplit.api.open_inference import (
    DEFAULT_TENSOR_PARAMETERS,
    VERSION,
    execution_parameters,
    output_array,
    request_settings,
    requested_outputs,
    takes_batches,
    v2_signature,
)
from litesplit.api.routes.v2 import model_name
from litesplit.api.service import Signature, input_types
from litesplit.config import DEFAULT_LIMITS, Limits
from litesplit.engine.dtypes import Array, DType
from litesplit.errors import InputMismatch, MalformedRequest
from litesplit.workers.ipc.messages import Inferred

router = APIRouter(tags=["open inference protocol"], responses=V2_ERROR_RESPONSES, route_class=DirectRoute)
_JSON_LENGTH = "inference-header-content-length"
_CACHED_HEAD_BYTES = 4096


def _documented(*path: str) -> dict[str, Any]:
    parameters = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in path]
    body = {"required": True, "content": {"application/json": {"schema": {"$ref": "#/components/schemas/V2Request"}}}}
    replies: dict[str, Any] = {"200": {"content": {"application/octet-stream": {}}}}
    return {"parameters": parameters, "requestBody": body, "responses": replies}


@router.post("/v2/models/{name}/infer", openapi_extra=_documented("name"), summary="Run a model")
@router.post("/v2/models/{name}/versions/{version}/infer", include_in_schema=False)
async def infer(request: Request) -> Response:
    service, name = service_of(request), model_name(request)
    limits, body = service.config.limits, await read_body(request)
    record, length = await service.runnable(name), _json_length(request, body)
    if length == 0 and header(request, _JSON_LENGTH.encode()):
        parsed = _raw_request(v2_signature(record, None), body)
    elif length < min(len(body), _CACHED_HEAD_BYTES):
        parsed = _binary_head(body[:length])
    else:
        parsed = await in_thread_if_large(length, lambda: validated(V2Request, parse_json(body[:length], limits)))
    settings = request_settings(parsed.parameters)
    signature = v2_signature(record, settings.signature)
    wanted = requested_outputs(parsed, signature)
    inputs = await in_thread_if_large(
        length, lambda: _inputs(parsed.inputs, signature, memoryview(body)[length:], limits)
    )
    top_k = max((output.classification for output in wanted.values()), default=0)
    with CancelOnDisconnect(request):
        inferred = await service.infer(record, signature, inputs, settings, top_k)

    def encode() -> tuple[bytes, dict[str, str]]:
        head = {"model_name": name, "model_version": VERSION} | ({} if parsed.id is None else {"id": parsed.id})
        return _encoded(head, inferred, wanted, settings.binary_data_output, bool(top_k) and takes_batches(signature))

    content, headers = await in_thread_if_large(sum(array.nbytes for array in inferred.outputs.values()), encode)
    # Clients that accept several encodings do so by default, and would only lose time by it.
    if (encoding := header(request, b"accept-encoding").lower()) in WINDOW_BITS:
        content = await asyncio.to_thread(zlib.compress, content, 1, WINDOW_BITS[encoding])
        headers["content-encoding"] = encoding.decode()
    return Response(content, headers=headers)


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
            # Drop the lists here, off the event loop, unless the request has binary tensors and so may be cached.
            data, tensor.data = [] if tensor.data is None else tensor.data, tensor.data if total else None
            arrays[name] = from_lists(name, data, dtype, limits, tensor.shape, null_is_nan=True)
        else:
            arrays[name], binary = from_bytes(name, binary[:size], dtype, tensor.shape), binary[size:]
    return arrays


def _encoded(
    head: dict[str, str],
    inferred: Inferred,
    wanted: Mapping[str, TensorParameters],
    binary_by_default: bool,
    is_batching: bool,
) -> tuple[bytes, dict[str, str]]:
    listed, binary = [], []
    for name, output in wanted.items():
        array = output_array(name, inferred, output, is_batching)
        entry: dict[str, Any] = {"name": name, "datatype": datatype(type_name(array)), "shape": array.shape}
        if binary_by_default if output.binary_data is None else output.binary_data:
            binary.append(to_bytes(array))
            entry["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            entry["data"] = to_lists(name, array.reshape(-1), not_a_number=None)
        listed.append(entry)
    parameters = execution_parameters(inferred)
    text = orjson.dumps({**head, "parameters": parameters, "outputs": listed}, option=orjson.OPT_SERIALIZE_NUMPY)
    if not binary:
        return text, {"content-type": "application/json"}
    return b"".join([text, *binary]), {"content-type": "application/octet-stream", _JSON_LENGTH: str(len(text))}
