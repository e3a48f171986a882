import asyncio
from collections.abc import Callable
from typing import TypeVar

from fastapi import APIRouter, Request, Response

from app.api import schemas
from app.api.bodies import capped, parse_json, validated
from app.api.errors import json_response
from app.api.service import input_types, service_of
from app.api.tensors import decode_input, encode_output
from app.errors import MalformedRequest

T = TypeVar("T")
router = APIRouter(tags=["inference"])
# Past this many bytes, coding would hold up health checks and other callers.
_HEAVY_BYTES = 4 << 20
_BODY = {"required": True, "content": {"application/json": {"schema": {"$ref": "#/components/schemas/InferRequest"}}}}


async def off_loop_if_heavy(size: int, work: Callable[[], T]) -> T:
    return await asyncio.to_thread(work) if size > _HEAVY_BYTES else work()


@router.post("/infer", response_model=schemas.InferReply, openapi_extra={"requestBody": _BODY}, summary="Run a model")
async def infer(request: Request) -> Response:
    service = service_of(request)
    if request.scope["query_string"]:
        raise MalformedRequest("/infer takes no query: put its fields in the body.")
    body = await capped(request, service.config.limits, "max_request_bytes").body()
    asked = await off_loop_if_heavy(len(body), lambda: validated(schemas.InferRequest, parse_json(body)))
    record, signature = await service.runnable(asked.model_id, asked.signature)
    types = input_types(signature, asked.inputs)
    inputs = await off_loop_if_heavy(
        len(body), lambda: {name: decode_input(name, asked.inputs.pop(name), dtype) for name, dtype in types.items()}
    )
    inferred = await service.infer(record, signature, inputs, asked)

    def reply() -> Response:
        outputs = {name: encode_output(name, array, asked.output_encoding) for name, array in inferred.outputs.items()}
        return json_response({"outputs": outputs, "execution": inferred.execution})

    return await off_loop_if_heavy(sum(array.nbytes for array in inferred.outputs.values()), reply)
