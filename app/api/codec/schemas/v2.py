"""The Open Inference Protocol's requests and type names. It ignores the keys that it does not know."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictStr

from litesplit.api.codec.schemas.common import Size, Whole
from litesplit.api.codec.schemas.inference import StepFields

_DATATYPES = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16", "string": "BYTES"}


def datatype(dtype: str) -> str:
    return _DATATYPES.get(dtype) or dtype.upper()


class TensorParameters(BaseModel):
    binary_data_size: Size | None = None
    binary_data: StrictBool | None = None
    classification: Size = 0
    shared_memory_region: None = Field(None, description="Shared memory is not offered.")


DEFAULT_TENSOR_PARAMETERS = TensorParameters.model_validate({})


class V2Input(BaseModel):
    name: StrictStr
    shape: list[Size] = Field(max_length=32)
    datatype: StrictStr = Field(examples=["FP32"])
    data: Any = None
    parameters: TensorParameters | None = None


class V2Output(BaseModel):
    name: StrictStr
    parameters: TensorParameters | None = None


class V2Parameters(StepFields):
    model_config = ConfigDict(extra="ignore")

    sequence_id: Annotated[StrictStr, Field(max_length=256)] | Whole | None = Field(
        None, description="0 and the empty string mean no sequence."
    )
    binary_data_output: StrictBool = False
    timeout: Size = Field(0, description="In microseconds.")


class V2Request(BaseModel):
    id: StrictStr | None = None
    inputs: list[V2Input] = Field(fail_fast=True)
    outputs: Annotated[list[V2Output], Field(fail_fast=True)] | None = None
    parameters: V2Parameters | None = None


class IndexRequest(BaseModel):
    ready: StrictBool = False


class LoadRequest(BaseModel):
    parameters: dict[str, Any] | None = None
