"""Inference over gRPC: from a `ModelInferRequest`'s bytes to a `ModelInferResponse`'s."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from litesplit.api.codec.offload import in_thread_if_large
from litesplit.api.codec.parsing import validated
from litesplit.api.codec.replies import Buffer, encoded_size
from litesplit.api.codec.schemas.v2 import V2Input, V2Request, datatype
from litesplit.api.codec.tensors import check_type, from_bytes, to_bytes, type_name
from litesplit.api.grpc import wire
from litesplit.api.service import inference, open_inference
from litesplit.api.service.inference import Signature, input_types
from litesplit.api.service.service import Service
from litesplit.config import Limits
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.errors import InputMismatch, MalformedRequest, TooLarge
from litesplit.workers.pool.link import Delivery

_ID, _RAW_INPUT = ModelInferRequest.ID_FIELD_NUMBER, ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_CACHED_HEAD_BYTES = 4096
# A byte of typed contents or of strings takes about this many times the time and memory of a raw number's.
_TYPED_COST = 8
# For each datatype, its field in `InferTensorContents` and that field's own type.
_CONTENTS: dict[str, tuple[str, type]] = {
    "BOOL": ("bool_contents", np.bool_),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", np.int32)),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", np.uint32)),
    "INT64": ("int64_contents", np.int64),
    "UINT64": ("uint64_contents", np.uint64),
    "FP32": ("fp32_contents", np.float32),
    "FP64": ("fp64_contents", np.float64),
    "BYTES": ("bytes_contents", np.object_),
}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param"}


class GrpcInferRequest(NamedTuple):
    model_name: str
    model_version: str
    # An input's `data` is its `InferTensorContents`, if it has any.
    head: V2Request
    id: str
    raw_inputs: list[memoryview]
    size: int


async def parse_request(message: bytes, limits: Limits) -> GrpcInferRequest:
    identifier = memoryview(b"")
    raw_inputs, others = [], []
    for number, content, whole in wire.fields(memoryview(message), limits):
        if number == _RAW_INPUT and content is not None:
            raw_inputs.append(content)
        elif number == _ID and content is not None:
            identifier = content
        else:
            others.append(whole)
    cost = _TYPED_COST * sum(map(len, others))
    if cost > limits.max_request_bytes:
        raise TooLarge(
            f"Besides its raw contents, the message has over an eighth of {limits.named('max_request_bytes')}: "
            "send the tensors in raw_input_contents."
        )
    head = b"".join(others)
    try:
        if raw_inputs and len(head) < _CACHED_HEAD_BYTES:
            name, version, fields = _cached_head(head)
        else:
            name, version, fields = await in_thread_if_large(cost, lambda: _parsed_head(head))
        return GrpcInferRequest(
            model_name=name,
            model_version=version,
            head=fields,
            id=str(identifier, "utf-8"),
            raw_inputs=raw_inputs,
            size=len(message),
        )
    except (DecodeError, UnicodeDecodeError) as error:
        raise wire.not_a_message() from error


def plain_parameters(given: Mapping[str, Any]) -> dict[str, Any]:
    choices = ((name, value, value.WhichOneof("parameter_choice")) for name, value in given.items())
    return {name: getattr(value, choice) for name, value, choice in choices if choice}


def _parsed_head(head: bytes) -> tuple[str, str, V2Request]:
    message = ModelInferRequest.FromString(head)
    inputs = [
        {
            "name": tensor.name,
            "datatype": tensor.datatype,
            # Enough for the schema to refuse a shape that is too long.
            "shape": tensor.shape[:64],
            "parameters": plain_parameters(tensor.parameters),
            "data": tensor.contents if tensor.contents.ListFields() else None,
        }
        for tensor in message.inputs
    ]
    outputs = [{"name": tensor.name, "parameters": plain_parameters(tensor.parameters)} for tensor in message.outputs]
    fields = {"inputs": inputs, "outputs": outputs, "parameters": plain_parameters(message.parameters)}
    return message.model_name, message.model_version, validated(V2Request, fields)


# A client sends the same each time, apart from the id and the raw contents.
_cached_head = lru_cache(256)(_parsed_head)


async def infer(
    service: Service, request: GrpcInferRequest, delivery: Delivery, seconds: float | None, in_stream: bool = False
) -> list[Buffer]:
    """The pieces of the response. `seconds` is the time that the call has left."""
    name = request.model_name
    open_inference.check_version(request.model_version or None)
    settings = open_inference.request_settings(request.head.parameters)
    if seconds is not None and seconds * 1000 < (settings.timeout_ms or service.config.timeout * 1000):
        settings = settings.model_copy(update={"timeout_ms": max(seconds * 1000, 0.001)})
    record = await service.model_for(name, settings, delivery.caller)
    signature = open_inference.v2_signature(record, settings.signature)
    wanted = open_inference.requested_outputs(request.head, signature)
    is_copied = not request.raw_inputs or "BYTES" in [tensor.datatype for tensor in request.head.inputs]
    inputs = await in_thread_if_large(
        _TYPED_COST * request.size * is_copied, lambda: _inputs(request, signature, service.config.limits)
    )
    top_k = max((output.classification for output in wanted.values()), default=0)
    answer = await inference.infer(service, name, record, signature, inputs, settings, delivery, top_k)

    def response() -> list[Buffer]:
        head = ModelInferResponse(model_name=name, model_version=open_inference.VERSION, id=request.id)
        parameters = head.parameters
        contents = []
        for key, value in open_inference.execution_parameters(answer).items():
            setattr(parameters[key], _PARAMETER_FIELDS.get(type(value), "string_param"), value)
        if in_stream:
            parameters["triton_final_response"].bool_param = True
        for output, asked in wanted.items():
            array = open_inference.output_array(output, answer, asked, signature)
            head.outputs.add(name=output, datatype=datatype(type_name(array)), shape=array.shape)
            contents += wire.field(ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, to_bytes(array))
        return [head.SerializeToString(), *contents]

    return await in_thread_if_large(encoded_size(answer.outputs.values()), response)


def _inputs(request: GrpcInferRequest, signature: Signature, limits: Limits) -> dict[str, Array]:
    given, raw = request.head.inputs, request.raw_inputs
    types = input_types(signature, [tensor.name for tensor in given])
    if raw and (len(raw) != len(given) or any(tensor.data is not None for tensor in given)):
        raise MalformedRequest(
            f"The request has {len(given)} inputs and {len(raw)} raw_input_contents: "
            "send one for each input and no contents, or contents alone."
        )
    arrays = {}
    for position, tensor in enumerate(given):
        dtype = types[tensor.name]
        check_type(tensor.name, tensor.datatype, datatype(dtype))
        content = raw[position] if raw else memoryview(to_bytes(_typed_contents(tensor, dtype, limits)))
        arrays[tensor.name] = from_bytes(tensor.name, content, dtype, tensor.shape, limits)
    return arrays


def _typed_contents(tensor: V2Input, dtype: DType, limits: Limits) -> Array:
    """The input's `contents` as a flat array of the model's type."""
    if tensor.datatype not in _CONTENTS:
        raise InputMismatch(f"Input {tensor.name!r} is {tensor.datatype}: send it in raw_input_contents.")
    field, wide = _CONTENTS[tensor.datatype]
    values: Sequence[Any] = () if tensor.data is None else getattr(tensor.data, field)
    if len(values) != prod(tensor.shape):
        raise InputMismatch(
            f"Input {tensor.name!r} has {len(values)} values in its {field}, "
            f"but its shape {tensor.shape} needs {prod(tensor.shape)}."
        )
    if wide is np.object_:
        # One more than the limit is enough to be refused.
        return np.array(values[: limits.max_strings + 1], object)
    array: Array = np.fromiter(values, wide, len(values))
    narrowed = array.astype(dtype.numpy, copy=False)
    if narrowed is not array and (lost := narrowed != array).any():
        raise InputMismatch(
            f"Input {tensor.name!r} holds {array[lost.argmax()]}, which is no value of the model's type {dtype}."
        )
    return narrowed
