"""The Open Inference Protocol's HTTP routes, apart from inference itself."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path, Request, Response

from litesplit.api.codec.offload import in_thread
from litesplit.api.codec.schemas.v2 import IndexRequest, LoadRequest
from litesplit.api.codec.tensors import from_base64
from litesplit.api.http.errors import V2_ERROR_RESPONSES
from litesplit.api.http.replying import json_response
from litesplit.api.http.requests.bodies import read_fields
from litesplit.api.http.requests.state import service_of
from litesplit.api.service import open_inference

router = APIRouter(prefix="/v2", tags=["open inference protocol"], responses=V2_ERROR_RESPONSES)


def model_name(request: Request) -> str:
    name: str = request.path_params["name"]
    open_inference.check_version(request.path_params.get("version"))
    return name


async def _named(
    request: Request, name: Annotated[str, Path(description="A model's id or name.", examples=["demo"])]
) -> str:
    return model_name(request)


Name = Annotated[str, Depends(_named)]


@router.get("", summary="The server and its extensions")
async def server() -> Response:
    return json_response(open_inference.SERVER_METADATA)


@router.get("/health/live", summary="Whether the process lives")
async def live() -> Response:
    return json_response({"live": True})


@router.get("/health/ready", summary="Whether a worker can take work")
async def ready(request: Request) -> Response:
    service_of(request).check_ready()
    return json_response({"live": True, "ready": True})


@router.get("/models/stats", summary="Statistics of every model")
async def all_statistics(request: Request) -> Response:
    return json_response(await open_inference.all_statistics(service_of(request)))


@router.get("/models/{name}/stats", summary="A model's statistics")
@router.get("/models/{name}/versions/{version}/stats", include_in_schema=False)
async def statistics(request: Request, name: Name) -> Response:
    return json_response(await open_inference.model_statistics(service_of(request), name))


@router.get("/models/{name}", summary="A model's inputs and outputs")
@router.get("/models/{name}/versions/{version}", include_in_schema=False)
async def metadata(request: Request, name: Name, signature: str | None = None) -> Response:
    return json_response(await open_inference.model_metadata(service_of(request), name, signature))


@router.get("/models/{name}/config", summary="A model's configuration")
@router.get("/models/{name}/versions/{version}/config", include_in_schema=False)
async def configuration(request: Request, name: Name, signature: str | None = None) -> Response:
    return json_response(await open_inference.model_config(service_of(request), name, signature))


@router.get("/models/{name}/ready", summary="Whether a model can run now")
@router.get("/models/{name}/versions/{version}/ready", include_in_schema=False)
async def model_ready(request: Request, name: Name) -> Response:
    await service_of(request).check_model_ready(name)
    return json_response({"name": name, "ready": True})


@router.post("/repository/index", summary="List the models")
async def index(request: Request) -> Response:
    only_ready = (await read_fields(request, IndexRequest)).ready
    return json_response(await open_inference.repository_index(service_of(request), only_ready))


@router.post("/repository/models/{name}/load", summary="Upload a model, or check that a stored one can run")
async def load(request: Request, name: Name) -> Response:
    service = service_of(request)
    parameters = (await read_fields(request, LoadRequest)).parameters or {}
    label = open_inference.file_label(parameters)
    config = open_inference.parse_config(parameters.get("config"), service.config.limits)
    content = await in_thread(lambda: from_base64(parameters.pop(label), "The file")) if label else None
    await open_inference.load(service, name, content, config)
    return json_response({})


@router.post("/repository/models/{name}/unload", summary="Free the workers' memory of a model, which stays stored")
async def unload(request: Request, name: Name) -> Response:
    await service_of(request).unload(name)
    return json_response({})
