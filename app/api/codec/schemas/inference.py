"""The requests and replies of the routes that run a model."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, StrictBool, StrictStr

from litesplit.api.codec.schemas.common import EXAMPLE_ID, Closed, Count, PlanFields, Size, Whole
from litesplit.engine.options import FixTarget, Precision
from litesplit.engine.results.mobile import FixReport, Verification
from litesplit.engine.results.runs import Comparison, PartitionRun
from litesplit.engine.tasks import predictions
from litesplit.engine.tasks.settings import Settings, SettingSource, Task


class EncodedTensor(Closed):
    dtype: StrictStr | None = Field(None, examples=["float32"])
    shape: list[Size] | None = Field(None, max_length=32, examples=[[1, 2]])
    data: Any = Field(None, description="Flat or nested lists.", examples=[[[0.5, 0.25]]])
    b64: StrictStr | None = Field(None, description="Little-endian and row-major, in place of `data`.")


Inputs = dict[str, SkipValidation[EncodedTensor | list[Any] | float | bool | str]]
Timeout = Annotated[float | None, Field(gt=0, description="The server's `--timeout` is the default and the most.")]


class RunFields(PlanFields):
    signature: StrictStr | None = Field(None, description="Needed where the model has several.")
    precision: Precision | None = None
    timeout_ms: Timeout = None


class StepFields(RunFields):
    sequence_id: Annotated[StrictStr, Field(min_length=1, max_length=256)] | Whole | None = None
    sequence_start: StrictBool = False
    sequence_end: StrictBool = False


class PredictFields(StepFields):
    timestamp: float | None = Field(
        None,
        ge=0,
        allow_inf_nan=False,
        description="Of a sequence's frame, in seconds. By default 1/30 after the last.",
    )


class InferRequest(StepFields):
    model_id: StrictStr = Field(description="An id or a name.")
    inputs: Inputs
    output_encoding: Literal["list", "b64"] = "list"
    top_k: int | None = Field(None, ge=1, le=2**31, description="Adds the highest scores of each output, with labels.")


class CompareRequest(RunFields):
    model_config = ConfigDict(json_schema_extra={"examples": [{"precision": "fp16"}]})

    inputs: Inputs = Field({}, description="One sample. Without any, it is random.")
    seed: Count = Field(0, description="Of the random sample.")
    tolerance: float | None = Field(
        None, ge=0, allow_inf_nan=False, description="The relative error that still agrees."
    )


class Execution(BaseModel):
    target: str
    precision: Precision
    batch_size: int
    queue_ms: float
    compute_ms: float
    partitions: list[PartitionRun]


class Score(BaseModel):
    index: int
    label: str | None = Field(examples=["military uniform"])
    score: float | None = Field(description="Dequantised. Null where it is not finite.")


class InferReply(BaseModel):
    model_id: str = Field(description="The model that ran.", examples=[EXAMPLE_ID])
    outputs: dict[str, EncodedTensor]
    execution: Execution
    top: dict[str, list[Score] | list[list[Score]]] = Field(
        {}, description="With `top_k`. A batch has a list for each sample."
    )


@dataclass(frozen=True)
class ComparisonReply(Comparison):
    model_id: str


class VerifyRequest(Closed):
    model_config = ConfigDict(json_schema_extra={"examples": [{"precision": "fp16"}]})

    inputs: Inputs = Field({}, description="Without any, they are random.")
    signature: StrictStr | None = Field(None, description="Without it and `inputs`, every one is run.")
    precision: Literal["exact", "fp16"] | None = Field(None, description="Without it, float32 and then fp16.")
    seed: Count = Field(0, description="Of the random inputs.")
    tolerance: float | None = Field(None, ge=0, allow_inf_nan=False, description="The error that still agrees.")
    bisect: bool = Field(True, description="Whether to search for the first wrong node.")
    timeout_ms: Timeout = None


class FixRequest(Closed):
    model_config = ConfigDict(json_schema_extra={"examples": [{"target": "ml-drift", "name": "demo-live"}]})

    target: FixTarget = FixTarget.ML_DRIFT
    shapes: dict[str, list[Count]] = Field({}, description="The shape to fix for each dynamic input.")
    allow_io_changes: bool = Field(False, description="Allows int32 for int64 ends, and a tail as a second model.")
    verify: bool = Field(True, description="Whether to run the result on the real accelerator, where Vulkan is.")
    precision: Literal["exact", "fp16"] = Field("fp16", description="With `exact`, it need not be right in fp16.")
    name: StrictStr | None = Field(None, description="For the fixed model.")
    inputs: Inputs = Field({}, description="The result is checked on these too.")
    signature: StrictStr | None = Field(None, description="That of `inputs`.")
    timeout_ms: Timeout = None


@dataclass(frozen=True, kw_only=True)
class VerificationReply(Verification):
    model_id: str


@dataclass(frozen=True, kw_only=True)
class MemberVerification(VerificationReply):
    path: str


class BundleVerification(BaseModel):
    model_id: str
    compiles: bool
    whole: bool
    agrees: bool
    models: list[MemberVerification]


@dataclass(frozen=True, kw_only=True)
class FixReply(FixReport):
    model_id: str
    original_model_id: str
    tail_model_id: str | None


class PredictReply(BaseModel):
    model_id: str = Field(examples=[EXAMPLE_ID])
    task: Task
    settings: Settings = Field(description="Those that were used, less the task and the labels.")
    sources: dict[str, SettingSource] = Field(description="Where each came from, the task and the labels included.")
    unused: list[str] = Field(description="Settings that were given, and mean nothing for this model.")
    results: list[predictions.Prediction]
    execution: Execution
