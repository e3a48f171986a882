"""The unary methods: the Open Inference Protocol's, with Triton's extensions."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from google.protobuf.json_format import ParseDict
from google.protobuf.message_factory import GetMessageClass
from tritonclient.grpc import service_pb2

from litesplit.api.codec.offload import in_thread_if_large
from litesplit.api.codec.replies import Buffer
from litesplit.api.grpc import wire
from litesplit.api.grpc.calls import Answer, GrpcCall, Method
from litesplit.api.grpc.inference import infer, parse_request, plain_parameters
from litesplit.api.service import open_inference
from litesplit.errors import LitesplitError, MalformedRequest

INFERENCE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
METHODS: dict[Method, Answer] = {}
_Function = Callable[[GrpcCall, Any], Awaitable[dict[str, Any]]]


def _method(name: str, **traits: bool) -> Callable[[_Function], None]:
    """Register a function from a request's message to its response as plain data."""
    described = INFERENCE.methods_by_name[name]
    request, response = GetMessageClass(described.input_type), GetMessageClass(described.output_type)

    def register(function: _Function) -> None:
        async def answer(call: GrpcCall, message: bytes) -> list[Buffer]:
            # Counts the fields before protobuf builds an object for each.
            list(wire.fields(memoryview(message), call.service.config.limits))
            parsed = await in_thread_if_large(len(message), lambda: wire.parsed(request, message))
            # A type that the protocol lacks, such as complex64, becomes TYPE_INVALID.
            return [ParseDict(await function(call, parsed), response(), ignore_unknown_fields=True).SerializeToString()]

        METHODS[Method(f"/{INFERENCE.full_name}/{name}", **traits)] = answer

    return register


def _model_name(request: Any) -> str:
    open_inference.check_version(request.version or None)
    return str(request.name)


@_method("ServerLive", is_health=True)
async def _live(call: GrpcCall, request: Any) -> dict[str, Any]:
    return {"live": True}


@_method("ServerReady", is_health=True)
async def _ready(call: GrpcCall, request: Any) -> dict[str, Any]:
    return {"ready": call.service.is_ready}


@_method("ServerMetadata")
async def _server(call: GrpcCall, request: Any) -> dict[str, Any]:
    return open_inference.SERVER_METADATA


@_method("ModelReady")
async def _model_ready(call: GrpcCall, request: Any) -> dict[str, Any]:
    # Clients raise on an error here, so whatever HTTP answers with an error is only "not ready".
    with suppress(LitesplitError):
        await call.service.check_model_ready(_model_name(request))
        return {"ready": True}
    return {"ready": False}


@_method("ModelMetadata")
async def _metadata(call: GrpcCall, request: Any) -> dict[str, Any]:
    return await open_inference.model_metadata(call.service, _model_name(request), call.metadata.get("signature"))


@_method("ModelConfig")
async def _config(call: GrpcCall, request: Any) -> dict[str, Any]:
    name, signature = _model_name(request), call.metadata.get("signature")
    return {"config": await open_inference.model_config(call.service, name, signature)}


@_method("ModelStatistics")
async def _statistics(call: GrpcCall, request: Any) -> dict[str, Any]:
    if name := _model_name(request):
        return await open_inference.model_statistics(call.service, name)
    return await open_inference.all_statistics(call.service)


@_method("RepositoryIndex")
async def _index(call: GrpcCall, request: Any) -> dict[str, Any]:
    return {"models": await open_inference.repository_index(call.service, request.ready)}


@_method("RepositoryModelLoad", needs_admin=True)
async def _load(call: GrpcCall, request: Any) -> dict[str, Any]:
    label, given = open_inference.file_label(request.parameters), plain_parameters(request.parameters)
    config = open_inference.parse_config(given.get("config"), call.service.config.limits)
    if label and not isinstance(given.get(label), bytes):
        raise MalformedRequest("The file is not in bytes_param: send its bytes there, without base64.")
    await open_inference.load(call.service, request.model_name, given[label] if label else None, config)
    return {}


@_method("RepositoryModelUnload", needs_admin=True)
async def _unload(call: GrpcCall, request: Any) -> dict[str, Any]:
    await call.service.unload(request.model_name)
    return {}


async def _infer(call: GrpcCall, message: bytes) -> list[Buffer]:
    request = await parse_request(message, call.service.config.limits)
    return await infer(call.service, request, call.delivery, call.context.time_remaining())


METHODS[Method(f"/{INFERENCE.full_name}/ModelInfer", is_frequent=True)] = _infer
