"""The Open Inference Protocol's operations, as plain data that either of its transports, HTTP or gRPC, can send."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from litesplit import __version__
from litesplit.api.codec.parsing import parse_json
from litesplit.api.codec.schemas.v2 import (
    DEFAULT_TENSOR_PARAMETERS,
    TensorParameters,
    V2Parameters,
    V2Request,
    datatype,
)
from litesplit.api.service.inference import RawAnswer, Signature, signature_of
from litesplit.api.service.service import Service
from litesplit.api.service.usage import ModelUsage
from litesplit.config import Limits
from litesplit.engine.tflite.dtypes import Array
from litesplit.errors import InputMismatch, MalformedRequest, UnknownModel
from litesplit.store.models import Record

VERSION = "1"
_MAX_CONFIG_CHARACTERS = 1 << 20
_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "sequence",
    "statistics",
)
SERVER_METADATA = {"name": "litesplit", "version": __version__, "extensions": _EXTENSIONS}
_DEFAULT_PARAMETERS = V2Parameters.model_validate({})


def check_version(version: str | None) -> None:
    if version not in (None, VERSION):
        raise UnknownModel(f"Every model has one version, which is {VERSION}: ask for that, or for none.")


def v2_signature(record: Record, key: str | None) -> Signature:
    """The named signature, or else the first, since the protocol's clients cannot name one for metadata."""
    first = next((signature["key"] for signature in record["signatures"]), None)
    return signature_of(record, first if key is None else key)


def takes_batches(signature: Signature) -> bool:
    tensors = signature["inputs"] + signature["outputs"]
    return bool(signature["inputs"]) and all(tensor["shape"][:1] in ([1], [-1]) for tensor in tensors)


async def model_metadata(service: Service, name: str, signature_key: str | None) -> dict[str, Any]:
    chosen = v2_signature(await service.catalog.cached_record(name), signature_key)
    lead = [-1] if takes_batches(chosen) else []
    tensors = {
        side: [
            {"name": t["name"], "datatype": datatype(t["dtype"]), "shape": lead + t["shape"][len(lead) :]}
            for t in chosen[side]
        ]
        for side in ("inputs", "outputs")
    }
    return {"name": name, "versions": [VERSION], "platform": "tflite", **tensors}


async def model_config(service: Service, name: str, signature_key: str | None) -> dict[str, Any]:
    return _configuration(name, await service.catalog.cached_record(name), signature_key, service.config.limits)


def _configuration(name: str, record: Record, signature_key: str | None, limits: Limits) -> dict[str, Any]:
    chosen = v2_signature(record, signature_key)
    batches = takes_batches(chosen)

    def entry(tensor: dict[str, Any]) -> dict[str, Any]:
        kind = datatype(tensor["dtype"]).replace("BYTES", "STRING")
        return {"name": tensor["name"], "data_type": f"TYPE_{kind}", "dims": tensor["shape"][batches:]}

    tensors = {side: [entry(tensor) for tensor in chosen[f"{side}s"]] for side in ("input", "output")}
    batching: dict[str, Any] = {"max_batch_size": limits.max_samples if batches else 0}
    # A configuration has one scheduler at most.
    if record.get("stateful"):
        batching["sequence_batching"] = {"max_sequence_idle_microseconds": limits.sequence_idle_seconds * 1_000_000}
    elif batches:
        batching["dynamic_batching"] = {}
    return {"name": name, "platform": "tflite", **tensors, **batching}


def _statistics(name: str, use: ModelUsage) -> dict[str, Any]:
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


async def model_statistics(service: Service, name: str) -> dict[str, Any]:
    model_id = (await service.catalog.cached_record(name))["id"]
    return {"model_stats": [_statistics(name, service.usage.totals().models.get(model_id, ModelUsage()))]}


async def all_statistics(service: Service) -> dict[str, Any]:
    named = await _models_by_name(service)
    used = service.usage.totals().models
    return {"model_stats": [_statistics(name, used.get(model["id"], ModelUsage())) for name, model in named]}


async def _models_by_name(service: Service) -> list[tuple[str, Record]]:
    """Each model once for each of its names, or under its id if it has none."""
    models, _ = await service.catalog.list_page()
    return [(name, model) for model in models for name in model["names"] or [model["id"]]]


async def repository_index(service: Service, only_ready: bool) -> list[dict[str, str]]:
    named = await _models_by_name(service)
    totals = service.usage.totals()
    reasons = [
        (name, model["problem"] or ("unloaded" if totals.is_unloaded(model["id"], name) else ""))
        for name, model in named
    ]
    return [
        {"name": name, "version": VERSION, "state": "UNAVAILABLE" if reason else "READY", "reason": reason}
        for name, reason in reasons
        if not (reason and only_ready)
    ]


async def load(service: Service, name: str, content: bytes | None, config: Mapping[str, Any]) -> None:
    """Store `content`, if any, under the name, and check that the model of that name can run and has that `config`."""
    if config:
        record = await (service.runnable(name) if content is None else service.describe_bytes(content))
        _check_config(config, _configuration(name, record, None, service.config.limits))
    if content is not None:
        uploaded, _ = await service.upload_bytes(content, name)
        # A bundle's models get names of their own.
        if "id" not in uploaded:
            return
    service.usage.note_loaded((await service.runnable(name))["id"])


def request_settings(given: V2Parameters | None) -> V2Parameters:
    """A request's parameters, with the protocol's `timeout` and its empty sequence ids put in the service's terms."""
    if given is None:
        return _DEFAULT_PARAMETERS
    if given.timeout:
        given.timeout_ms = given.timeout / 1000
    if given.sequence_id in (0, ""):
        given.sequence_id = None
    return given


def requested_outputs(request: V2Request, signature: Signature) -> dict[str, TensorParameters]:
    offered = {tensor["name"]: DEFAULT_TENSOR_PARAMETERS for tensor in signature["outputs"]}
    wanted = {output.name: output.parameters or DEFAULT_TENSOR_PARAMETERS for output in request.outputs or ()}
    if unknown := wanted.keys() - offered.keys():
        raise InputMismatch(f"The model has the outputs {list(offered)}, and {min(unknown)[:80]!r} is not among them.")
    return wanted or offered


def output_array(name: str, answer: RawAnswer, parameters: TensorParameters, signature: Signature) -> Array:
    """An output's values or, under the classification extension, its best classes as "score:index:label"."""
    if not parameters.classification:
        return answer.outputs[name]
    ranked = (answer.top or {}).get(name)
    if ranked is None:
        raise InputMismatch(f"Output {name!r} holds no real numbers, so it cannot be classified.")
    is_batch = bool(ranked) and isinstance(ranked[0], list)
    texts = [
        [
            f"{entry['score']:f}:{entry['index']}{'' if entry['label'] is None else ':' + entry['label']}".encode()
            for entry in sample[: parameters.classification]
        ]
        for sample in (ranked if is_batch else [ranked])
    ]
    return np.array(texts if is_batch or takes_batches(signature) else texts[0], object)


def execution_parameters(answer: RawAnswer) -> dict[str, Any]:
    """The reply's `execution` as flat parameters, since a parameter's value cannot be a list."""
    flat = answer.execution.copy()
    parts = flat["partitions"]
    flat["partitions"] = ",".join([f"{part['backend']}/{part['device']}/{part['tier']}" for part in parts])
    flat["model_id"] = answer.model_id
    flat["fused_nodes"] = sum([part["fused_nodes"] for part in parts])
    if notes := [part["note"] for part in parts if "note" in part]:
        flat["note"] = " ".join(notes)
    return flat


def file_label(parameters: Mapping[str, Any]) -> str | None:
    """The name of the parameter that holds the model's file, if there is one. Raises for one that cannot be met."""
    labels = [label for label in parameters if label.startswith("file:")]
    if unknown := parameters.keys() - {"config", *labels}:
        raise MalformedRequest(f"The parameter {min(unknown)[:80]!r} is unknown: send only config and a file.")
    if len(labels) > 1:
        raise MalformedRequest(f"The request has {len(labels)} files: send the .tflite alone.")
    if labels and (version := re.match(r"file:(\d+)/", labels[0])) and version[1] != VERSION:
        raise MalformedRequest(
            f"The file is for version {version[1][:20]}, but every model has one version: "
            f"send it as file:{VERSION}/model.tflite."
        )
    return labels[0] if labels else None


def parse_config(text: object, limits: Limits) -> dict[str, Any]:
    """The fields that the parameter `config` sets."""
    if text is None or text == "":
        return {}
    config = None
    if isinstance(text, str) and len(text) <= _MAX_CONFIG_CHARACTERS:
        try:
            config = parse_json(text.encode(errors="replace"), limits)
        except MalformedRequest as error:
            raise MalformedRequest(
                'The parameter config is not JSON: send an object in a string, such as "{}".'
            ) from error
    if not isinstance(config, dict):
        raise MalformedRequest('The parameter config is not a JSON object in a string of up to 1 MiB: send "{}".')
    return config


def _check_config(asked: Mapping[str, Any], actual: Mapping[str, Any]) -> None:
    """Raise unless the model's configuration, which follows from its file, has all that is asked for."""
    known = {**actual, "backend": actual["platform"]}
    for field, value in asked.items():
        if not _holds(value, own := known.get(_snake_case(field))):
            present = "none" if own is None else orjson.dumps(own).decode()[:200]
            raise MalformedRequest(
                f"The config sets {field[:80]!r}, but a model's configuration follows from its file and cannot be "
                f"changed, and this one has {present}: leave the field out."
            )


def _holds(asked: Any, actual: Any) -> bool:
    """Whether a value in protobuf's JSON, which may give a number as a string, asks for nothing but what is so."""
    if actual is None:
        # An empty object is no default, since it switches a feature on.
        return not asked and asked != {}
    if isinstance(actual, dict):
        return isinstance(asked, dict) and all(_holds(x, actual.get(_snake_case(key))) for key, x in asked.items())
    if isinstance(actual, list):
        if not isinstance(asked, list) or len(asked) != len(actual):
            return False
        return all(map(_holds, _by_name(asked), _by_name(actual)))
    return asked in (actual, str(actual))


def _by_name(items: list[Any]) -> list[Any]:
    """Tensors in the order of their names. Any other list keeps its order."""
    return sorted(items, key=lambda item: str(item.get("name")) if isinstance(item, dict) else "")


def _snake_case(field: str) -> str:
    return re.sub(r"[A-Z]", lambda capital: f"_{capital[0].lower()}", field)
