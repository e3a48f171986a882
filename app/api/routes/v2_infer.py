"""Inference in the Open Inference Protocol, with JSON and binary tensors."""

import asyncio
import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import orjson
from fastapi import APIRouter, Request, Response

from litesplit.api.codec.tensors import check_type, from_bytes, from_lists, to_bytes, to_lists, type_name
from litesplit.api.codec.v2_schemas import TensorParameters, V2Input, V2Parameters, V2Request, datatype
from litesplit.api.http.bodies import WINDOW_BITS, header, off_loop_if_heavy, parse_json, read_body, validated
from litesplit.api.http.disconnect import CancelOnDisconnect
from litesplit.api.http.errors import DOCUMENTED_V2
from litesplit.api.routes.v2 import VERSION, model_name, takes_batches, v2_signature
from litesplit.api.service import Signature, input_types, service_of
from litesplit.config import DEFAULT_LIMITS, Limits
from litesplit.engine.dtypes import Array, DType
from litesplit.errors import InputMismatch, MalformedRequest
from litesplit.workers.ipc.messages import Inferred

router = APIRouter(tags=["open inference protocol"], responses=DOCUMENTED_V2)
_JSON_LENGTH = "inference-header-content-length"
_KEPT_HEAD_BYTES = 4096
_NO_PARAMETERS, _PLAIN = V2Parameters.model_validate({}), TensorParameters.model_validate({})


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
        asked = _raw_request(v2_signature(record, None), body)
    elif length < min(len(body), _KEPT_HEAD_BYTES):
        asked = _binary_head(body[:length])
    else:
        asked = await off_loop_if_heavy(length, lambda: validated(V2Request, parse_json(body[:length], limits)))
    settings = _settings(asked.parameters) if asked.parameters else _NO_PARAMETERS
    signature = v2_signature(record, settings.signature)
    wanted = _wanted_outputs(asked, signature)
    inputs = await off_loop_if_heavy(
        length, lambda: _inputs(asked.inputs, signature, memoryview(body)[length:], limits)
    )
    top_k = max((output.classification for output in wanted.values()), default=0)
    with CancelOnDisconnect(request):
        inferred = await service.infer(record, signature, inputs, settings, top_k)

    def encode() -> tuple[bytes, dict[str, str]]:
        head = {"model_name": name, "model_version": VERSION} | ({} if asked.id is None else {"id": asked.id})
        return _encoded(head, inferred, wanted, settings.binary_data_output, bool(top_k) and takes_batches(signature))

    content, headers = await off_loop_if_heavy(sum(array.nbytes for array in inferred.outputs.values()), encode)
    # Clients that accept several encodings do so by default, and would only lose time by it.
    if (encoding := header(request, b"accept-encoding").lower()) in WINDOW_BITS:
        content = await asyncio.to_thread(zlib.compress, content, 1, WINDOW_BITS[encoding])
        headers["content-encoding"] = encoding.decode()
    return Response(content, headers=headers)


@lru_cache(256)
def _binary_head(head: bytes) -> V2Request:
    """A client of binary tensors sends the same JSON before each."""
    return validated(V2Request, parse_json(head, DEFAULT_LIMITS))


def _json_length(request: Request, body: bytes) -> int:
    stated = header(request, _JSON_LENGTH.encode()).strip()
    if stated and not (stated.isdigit() and len(stated) < 20 and int(stated) <= len(body)):
        raise MalformedRequest(
            f"Inference-Header-Content-Length is {stated[:30].decode('latin-1')!r}, but the body has {len(body)} bytes."
        )
    return int(stated) if stated else len(body)


def _raw_request(signature: Signature, body: bytes) -> V2Request:
    """The body is the model's only input, and its length settles the one dimension that may vary."""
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


def _settings(given: V2Parameters) -> V2Parameters:
    if given.timeout:
        given.timeout_ms = given.timeout / 1000
    if given.sequence_id == 0:
        given.sequence_id = None
    return given


def _wanted_outputs(asked: V2Request, signature: Signature) -> dict[str, TensorParameters]:
    offered = {tensor["name"]: _PLAIN for tensor in signature["outputs"]}
    wanted = {output.name: output.parameters or _PLAIN for output in asked.outputs or ()}
    if unknown := wanted.keys() - offered.keys():
        raise InputMismatch(f"The model has the outputs {list(offered)}, and {min(unknown)[:80]!r} is not among them.")
    return wanted or offered


def _inputs(given: Sequence[V2Input], signature: Signature, binary: memoryview, limits: Limits) -> dict[str, Array]:
    types = input_types(signature, [tensor.name for tensor in given])
    sizes = [(tensor.parameters or _PLAIN).binary_data_size for tensor in given]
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
            # The lists are freed here, off the loop. The JSON before binary tensors may be kept, and stays whole.
            data, tensor.data = [] if tensor.data is None else tensor.data, tensor.data if total else None
            arrays[name] = from_lists(name, data, dtype, limits, tensor.shape, null_is_nan=True)
        else:
            arrays[name], binary = from_bytes(name, binary[:size], dtype, tensor.shape), binary[size:]
    return arrays


def _classes(name: str, inferred: Inferred, count: int, is_batching: bool) -> Array:
    ranked = (inferred.top or {}).get(name)
    if ranked is None:
        raise InputMismatch(f"Output {name!r} holds no real numbers, so it cannot be classified.")
    is_batch = bool(ranked) and isinstance(ranked[0], list)
    texts = [
        [
            f"{entry['score']:f}:{entry['index']}{'' if entry['label'] is None else ':' + entry['label']}".encode()
            for entry in sample[:count]
        ]
        for sample in (ranked if is_batch else [ranked])
    ]
    return np.array(texts if is_batch or is_batching else texts[0], object)


def _encoded(
    head: dict[str, str],
    inferred: Inferred,
    wanted: Mapping[str, TensorParameters],
    binary_by_default: bool,
    is_batching: bool,
) -> tuple[bytes, dict[str, str]]:
    listed, binary = [], []
    for name, asked in wanted.items():
        array = (
            _classes(name, inferred, asked.classification, is_batching)
            if asked.classification
            else inferred.outputs[name]
        )
        entry: dict[str, Any] = {"name": name, "datatype": datatype(type_name(array)), "shape": array.shape}
        if binary_by_default if asked.binary_data is None else asked.binary_data:
            binary.append(to_bytes(array))
            entry["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            entry["data"] = to_lists(name, array.reshape(-1), not_a_number=None)
        listed.append(entry)
    # A parameter's value cannot be a list.
    ran, parts = inferred.execution.copy(), inferred.execution["partitions"]
    ran["partitions"] = ",".join([f"{part['backend']}/{part['device']}/{part['tier']}" for part in parts])
    ran["fused_nodes"] = sum([part["fused_nodes"] for part in parts])
    if notes := [part["note"] for part in parts if "note" in part]:
        ran["note"] = " ".join(notes)
    text = orjson.dumps({**head, "parameters": ran, "outputs": listed}, option=orjson.OPT_SERIALIZE_NUMPY)
    if not binary:
        return text, {"content-type": "application/json"}
    return b"".join([text, *binary]), {"content-type": "application/octet-stream", _JSON_LENGTH: str(len(text))}
