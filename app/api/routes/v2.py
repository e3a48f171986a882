"""The Open Inference Protocol, apart from inference itself."""

import asyncio
import base64
import tempfile
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Request, Response

from litesplit import __version__
from litesplit.api.codec.v2_schemas import IndexRequest, LoadRequest, datatype
from litesplit.api.http.bodies import TEMPORARY, off_loop_if_heavy, parse_json, read_body, validated
from litesplit.api.http.errors import DOCUMENTED_V2, json_response
from litesplit.api.routes import health
from litesplit.api.service import Signature, service_of, signature_of
from litesplit.api.uploads import add_file
from litesplit.api.usage import ModelUse
from litesplit.errors import MalformedRequest, UnknownModel
from litesplit.store.models import Record
from litesplit.store.objects import reported

router = APIRouter(prefix="/v2", tags=["open inference protocol"], responses=DOCUMENTED_V2)
VERSION = "1"
_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "sequence",
    "statistics",
)


def model_name(request: Request) -> str:
    name: str = request.path_params["name"]
    if request.path_params.get("version") not in (None, VERSION):
        raise UnknownModel(f"Every model has one version, which is {VERSION}: ask for that, or for none.")
    return name


async def _named(
    request: Request, name: Annotated[str, Path(description="A model's id or name.", examples=["demo"])]
) -> str:
    return model_name(request)


Name = Annotated[str, Depends(_named)]


def v2_signature(record: Record, key: str | None) -> Signature:
    """The protocol's clients cannot name a signature when they ask for metadata, so the first is the default."""
    return signature_of(record, record["signatures"][0]["key"] if key is None else key)


def takes_batches(signature: Signature) -> bool:
    tensors = signature["inputs"] + signature["outputs"]
    return bool(signature["inputs"]) and all(tensor["shape"][:1] in ([1], [-1]) for tensor in tensors)


@router.get("", summary="The server and its extensions")
async def server() -> Response:
    return json_response({"name": "litesplit", "version": __version__, "extensions": _EXTENSIONS})


@router.get("/health/live", summary="Whether the process lives")
async def live() -> Response:
    return json_response({"live": True})


@router.get("/health/ready", summary="Whether a worker can take work")
async def ready(request: Request) -> Response:
    await health.ready(request)
    return json_response({"live": True, "ready": True})


def _statistics(name: str, use: ModelUse) -> dict[str, Any]:
    def spent(count: float = 0, seconds: float = 0) -> dict[str, int]:
        return {"count": round(count), "ns": round(max(seconds, 0) * 1e9)}

    return {
        "name": name,
        "version": VERSION,
        "last_inference": round(use.last_used * 1000),
        "inference_count": round(use.samples),
        "execution_count": round(use.executions),
        "inference_stats": {
            "success": spent(use.successes, use.success_seconds),
            "fail": spent(use.failures, use.failure_seconds),
            "queue": spent(use.successes, use.queue_seconds),
            "compute_input": spent(use.successes),
            "compute_infer": spent(use.successes, use.compute_seconds),
            "compute_output": spent(use.successes),
            "cache_hit": spent(),
            "cache_miss": spent(),
        },
        "batch_stats": [],
    }


async def _every_name(request: Request) -> list[tuple[str, Record]]:
    models = await service_of(request).catalog.every()
    return [(name, model) for model in models for name in model["names"] or [model["id"]]]


@router.get("/models/stats", summary="Statistics of every model")
async def all_statistics(request: Request) -> Response:
    named, used = await _every_name(request), service_of(request).usage.totals().models
    return json_response(
        {"model_stats": [_statistics(name, used.get(model["id"], ModelUse())) for name, model in named]}
    )


@router.get("/models/{name}/stats", summary="A model's statistics")
@router.get("/models/{name}/versions/{version}/stats", include_in_schema=False)
async def statistics(request: Request, name: Name) -> Response:
    service = service_of(request)
    model_id = (await service.catalog.recent(name))["id"]
    return json_response({"model_stats": [_statistics(name, service.usage.totals().models.get(model_id, ModelUse()))]})


@router.get("/models/{name}", summary="A model's inputs and outputs")
@router.get("/models/{name}/versions/{version}", include_in_schema=False)
async def metadata(request: Request, name: Name, signature: str | None = None) -> Response:
    chosen = v2_signature(await service_of(request).catalog.recent(name), signature)
    lead = [-1] if takes_batches(chosen) else []
    tensors = {
        side: [
            {"name": t["name"], "datatype": datatype(t["dtype"]), "shape": lead + t["shape"][len(lead) :]}
            for t in chosen[side]
        ]
        for side in ("inputs", "outputs")
    }
    return json_response({"name": name, "versions": [VERSION], "platform": "tflite", **tensors})


@router.get("/models/{name}/config", summary="A model's configuration")
@router.get("/models/{name}/versions/{version}/config", include_in_schema=False)
async def configuration(request: Request, name: Name, signature: str | None = None) -> Response:
    service = service_of(request)
    chosen = v2_signature(await service.catalog.recent(name), signature)
    batches = takes_batches(chosen)

    def entry(tensor: dict[str, Any]) -> dict[str, Any]:
        kind = datatype(tensor["dtype"]).replace("BYTES", "STRING")
        return {"name": tensor["name"], "data_type": f"TYPE_{kind}", "dims": tensor["shape"][batches:]}

    tensors = {side: [entry(tensor) for tensor in chosen[f"{side}s"]] for side in ("input", "output")}
    batching = (
        {"max_batch_size": service.config.limits.max_samples, "dynamic_batching": {}}
        if batches
        else {"max_batch_size": 0}
    )
    return json_response({"name": name, "platform": "tflite", **tensors, **batching})


@router.get("/models/{name}/ready", summary="Whether a model can run now")
@router.get("/models/{name}/versions/{version}/ready", include_in_schema=False)
async def model_ready(request: Request, name: Name) -> Response:
    await service_of(request).runnable(name)
    await health.ready(request)
    return json_response({"name": name, "ready": True})


async def _json(request: Request) -> Any:
    body = await read_body(request)
    return await off_loop_if_heavy(len(body), lambda: parse_json(body or b"{}", service_of(request).config.limits))


@router.post("/repository/index", summary="List the models")
async def index(request: Request) -> Response:
    only_ready = validated(IndexRequest, await _json(request)).ready
    return json_response(
        [
            {
                "name": name,
                "version": VERSION,
                "state": "READY" if model["runnable"] else "UNAVAILABLE",
                "reason": model["problem"] or "",
            }
            for name, model in await _every_name(request)
            if model["runnable"] or not only_ready
        ]
    )


@router.post("/repository/models/{name}/load", summary="Upload a model, or check that a stored one can run")
async def load(request: Request, name: Name) -> Response:
    service, parameters = service_of(request), validated(LoadRequest, await _json(request)).parameters or {}
    files = [content for label, content in parameters.items() if label.startswith("file:")]
    if len(files) > 1:
        raise MalformedRequest(f"The request has {len(files)} files: send the .tflite alone.")
    if not files:
        await service.runnable(name)
        return json_response({})
    try:
        content = await asyncio.to_thread(base64.b64decode, files[0], validate=True)
    except (ValueError, TypeError) as error:
        raise MalformedRequest(f"The file is not base64: {error}.") from error
    with reported(TEMPORARY), tempfile.TemporaryFile() as file:
        await asyncio.to_thread(file.write, content)
        shown, _ = await add_file(service.catalog, file, name)
    if "id" in shown:
        await service.runnable(name)
    return json_response({})


@router.post("/repository/models/{name}/unload", summary="Free the workers' memory of a model, which stays stored")
async def unload(request: Request, name: Name) -> Response:
    service = service_of(request)
    service.pool.forget((await service.catalog.record(name))["id"])
    return json_response({})
