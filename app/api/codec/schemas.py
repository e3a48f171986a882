"""The shapes of requests and replies, as /docs shows them."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    SkipValidation,
    StrictBool,
    StrictInt,
    StrictStr,
)

from litesplit.engine.options import Precision, TargetName, TargetOptions
from litesplit.engine.results.partitions import Advice, Report
from litesplit.engine.results.runs import Comparison, PartitionRun
from litesplit.engine.tasks.settings import Resize

EXAMPLE_ID = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"
Count = Annotated[int, Field(ge=0, le=2**31)]


def _whole(value: Any) -> Any:
    """Many writers of JSON give 1.0 for 1. Past 2**53 a float may not be the integer that was meant."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


Whole = Annotated[StrictInt, BeforeValidator(_whole)]
Size = Annotated[StrictInt, Field(ge=0, le=2**40), BeforeValidator(_whole)]


class Closed(BaseModel):
    """A mistyped field is an error, and never ignored."""

    model_config = ConfigDict(extra="forbid")


class Error(BaseModel):
    detail: str = Field(examples=["No model has the id or name 'ssd': upload it, or list the models at /models."])
    code: str = Field(examples=["unknown_model"])


class V2Error(BaseModel):
    error: str


class Health(BaseModel):
    status: str = Field(examples=["ok"])


class Worker(BaseModel):
    pid: int | None = Field(description="Null until the process has started.")
    host: str
    device: str = Field(examples=["cuda:0"])
    role: Literal["inference", "inspection"]
    state: Literal["pending", "starting", "warming", "ready"]
    models: list[str]
    restarts: int
    memory_bytes: int
    gpu_memory_bytes: int
    name: str = Field(description="Stays the same when the process is replaced.", examples=["inference-0"])
    threads: int = Field(description="That it computes with. 0 until the process has started.")
    dropped_kernels: int = Field(description="litesplit's own kernels that failed or differed in this process.")
    problem: str | None = Field(description="Why Ray has not started a pending worker.", examples=[None])


class PlanFields(Closed):
    target: TargetName | None = Field(None, description="Defaults to the server's `--target`.")
    max_delegated_partitions: Count | None = Field(None, description="0 means no limit.")
    allow_quant_ops: bool | None = None
    opencl: bool = Field(True, description="False for a phone without OpenCL. Only `litert-gpu` reads it.")

    def target_options(self, default_target: str) -> TargetOptions:
        target = self.target.value if self.target else default_target
        return TargetOptions(target, self.max_delegated_partitions, self.allow_quant_ops, self.opencl)


@dataclass(frozen=True)
class ReportReply(Report):
    model_id: str


@dataclass(frozen=True)
class AdviceReply(Advice):
    model_id: str


class EncodedTensor(Closed):
    dtype: StrictStr | None = Field(None, examples=["float32"])
    shape: list[Size] | None = Field(None, max_length=32, examples=[[1, 2]])
    data: Any = Field(None, description="Flat or nested lists.", examples=[[[0.5, 0.25]]])
    b64: StrictStr | None = Field(None, description="Little-endian and row-major, in place of `data`.")


Inputs = dict[str, SkipValidation[EncodedTensor | list[Any] | float | bool | str]]


class RunFields(PlanFields):
    signature: StrictStr | None = Field(None, description="Needed where the model has several.")
    precision: Precision | None = None
    timeout_ms: float | None = Field(None, gt=0, description="The server's `--timeout` is the default and the most.")


class StepFields(RunFields):
    sequence_id: Annotated[StrictStr, Field(min_length=1, max_length=256)] | Whole | None = None
    sequence_start: StrictBool = False
    sequence_end: StrictBool = False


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


class FileFields(Closed):
    """Beside these and the JSON request's fields, send a file for each input, under the input's name."""

    mean: list[FiniteFloat] = Field([], description="A pixel p, from 0 to 255, becomes (p - mean) / std.")
    std: list[FiniteFloat] = Field([], description="Like `mean`, one number or one for each channel, with commas.")
    resize: Resize | None = Field(None, description="How a picture is fitted: `stretch`, `letterbox` or `crop`.")
    antialias: bool | None = Field(None, description="Smooth a picture as it is shrunk.")
    half_pixel: bool | None = Field(None, description="False resizes from the pixels' corners.")
    sample_rate: int = Field(0, ge=0, le=10**6, description="What a recording is resampled to, in Hz.")
    hop: FiniteFloat = Field(0, ge=0, description="Seconds from the start of one window of a recording to the next.")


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
