"""The shapes of requests and replies, as /docs shows them."""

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

from litesplit.engine.precision import Precision
from litesplit.engine.requests import Choice, TargetName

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
    state: Literal["starting", "ready"]
    models: list[str]
    restarts: int
    memory_bytes: int
    gpu_memory_bytes: int
    name: str = Field(description="Stays the same when the process is replaced.", examples=["inference-0"])
    threads: int = Field(description="That it computes with. 0 until the process has started.")
    dropped_kernels: int = Field(description="litesplit's own kernels that failed or differed in this process.")


class Quantization(BaseModel):
    scale: list[float | None] = Field(description="Null where the file holds no finite number.")
    zero_point: list[int]
    axis: int


class TensorInfo(BaseModel):
    name: str = Field(examples=["image"])
    dtype: str = Field(description="NumPy's name, or `string`.", examples=["float32"])
    shape: list[int] = Field(description="-1 stands for any length.", examples=[[1, 32, 32, 3]])
    quantization: Quantization | None


class Signature(BaseModel):
    key: str = Field(examples=["default"])
    subgraph: int
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]


class Model(BaseModel):
    id: str = Field(description="The SHA-256 of the bytes.", examples=[EXAMPLE_ID])
    names: list[str] = Field(examples=[["demo"]])
    size_bytes: int
    runnable: bool
    problem: str | None = Field(description="Why the model cannot run.", examples=[None])
    quarantined: bool = Field(description="It kept ending workers, and runs again once it is uploaded again.")
    signatures: list[Signature]


class BundledModel(Model):
    path: str = Field(
        description="Where it lies in the bundle.", examples=["hand_landmarker.task/hand_detector.tflite"]
    )


class Bundle(BaseModel):
    models: list[BundledModel]


class ModelPage(BaseModel):
    models: list[Model]
    next: str | None = Field(description="Pass it as `after` for the next page.", examples=[None])


class PageQuery(Closed):
    limit: int = Field(100, ge=1, le=1000)
    after: str = Field("", description="Models are listed by id, from the first after this one.")


class UploadQuery(Closed):
    name: str | None = Field(None, description="Works wherever the id does. Giving it to other bytes moves it.")


class PlanFields(Closed):
    target: TargetName | None = Field(None, description="Defaults to the server's `--target`.")
    max_delegated_partitions: Count | None = Field(None, description="0 means no limit.")
    allow_quant_ops: bool | None = None
    opencl: bool = Field(True, description="False for a phone without OpenCL. Only `litert-gpu` reads it.")

    def choice(self, default_target: str) -> Choice:
        target = self.target.value if self.target else default_target
        return Choice(target, self.max_delegated_partitions, self.allow_quant_ops, self.opencl)


class Settings(BaseModel):
    max_delegated_partitions: int
    allow_quant_ops: bool
    opencl: bool


class PlanWarning(BaseModel):
    code: str = Field(examples=["dynamic_tensor"])
    message: str
    subgraph: int
    node: int | None
    tensor: int | None


class Summary(BaseModel):
    delegate_applies: bool = Field(description="False where a phone would refuse the delegate for the main subgraph.")
    nodes: int
    delegated_nodes: int
    delegated_partitions: int
    macs: int
    delegated_macs: int
    boundary_bytes: int = Field(description="What enters and leaves the delegated partitions on each run.")
    work_percent: float = Field(description="The delegated share of the work, and 0 where the delegate is refused.")


class Partition(BaseModel):
    delegated: bool
    nodes: list[int]
    inputs: list[int]
    outputs: list[int]
    macs: int
    bytes: int
    boundary_bytes: int


class Node(BaseModel):
    index: int
    op: str = Field(examples=["GATHER_ND"])
    version: int
    inputs: list[int]
    outputs: list[int]
    supported: bool
    delegated: bool
    reason: str | None = Field(examples=["GATHER_ND has no GPU kernel in this delegate"])
    macs: int
    bytes: int


class Tensor(BaseModel):
    index: int
    name: str
    dtype: str
    shape: list[int]
    constant: bool
    bhwc: list[int] | None
    gpu_dtype: str


class Subgraph(BaseModel):
    index: int
    name: str
    delegate_applies: bool
    inputs: list[int]
    outputs: list[int]
    ops_to_replace: list[int]
    supported_partitions: int = Field(description="How many partitions would be delegated with no limit.")
    partitions: list[Partition]
    nodes: list[Node]
    tensors: list[Tensor]


class Candidate(BaseModel):
    name: str = Field(examples=["all on torch"])
    delegated_nodes: int
    ms: float | None = Field(description="The median time of one sample, or null if it was not timed.")
    batched_ms: float | None = Field(None, description="On a GPU, the time for each sample of a batch of 32.")
    chosen: bool
    problem: str | None


class Timing(BaseModel):
    signature: str
    subgraph: int
    precision: Precision
    device: str
    ops_to_replace: list[int]
    candidates: list[Candidate]


class Overview(BaseModel):
    model_id: str
    target: str
    settings: Settings
    warnings: list[PlanWarning]
    summary: Summary
    timings: list[Timing] = Field(default_factory=list, description="Only for the target `auto`.")


class Report(Overview):
    subgraphs: list[Subgraph]


class Outcome(BaseModel):
    work_percent: float
    delegated_nodes: int
    delegated_partitions: int
    boundary_bytes: int


class LimitOutcome(Outcome):
    max_delegated_partitions: int


class NodePlace(BaseModel):
    subgraph: int
    index: int
    op: str


class AdviceItem(BaseModel):
    cause: str = Field(examples=["operator"])
    message: str = Field(
        examples=["With these 3 GATHER_ND nodes supported, one partition holds 98% of the work, not 61%."]
    )
    reason: str = Field(description="Of the first of the nodes.")
    remedy: str | None
    nodes: list[NodePlace]
    gain_percent: float
    after: Outcome
    work_percent_with_those_above: float = Field(description="Some causes pay only when they are mended together.")


class Advice(Overview):
    advice: list[AdviceItem]
    limits: list[LimitOutcome]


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
    model_config = ConfigDict(json_schema_extra={"examples": [{"model_id": "demo", "inputs": {"x": [[1.0, 2.0]]}}]})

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
    sample_rate: int = Field(0, ge=0, le=10**6, description="What a recording is resampled to, in Hz.")


class RanPartition(BaseModel):
    backend: Literal["torch", "litert"]
    device: str
    tier: Literal["eager", "graph", "compiled"]
    mapped: bool = Field(description="Several rows ran as one call.")
    nodes: int
    fused_nodes: int = Field(description="How many of the file's nodes litesplit's own kernels computed.")
    note: str | None = Field(None, description="Why it did not run as planned.")


class Execution(BaseModel):
    target: str
    precision: Precision
    batch_size: int
    queue_ms: float
    compute_ms: float
    partitions: list[RanPartition]


class Score(BaseModel):
    index: int
    label: str | None = Field(examples=["military uniform"])
    score: float | None = Field(description="Dequantised. Null where it is not finite.")


class InferReply(BaseModel):
    outputs: dict[str, EncodedTensor]
    execution: Execution
    top: dict[str, list[Score] | list[list[Score]]] = Field(
        {}, description="With `top_k`. A batch has a list for each sample."
    )


class Difference(BaseModel):
    dtype: str
    shape: list[int]
    relative_error: float | None = Field(description="Null where the shapes differ, or only one side is finite.")
    max_abs_error: float | None
    diverges: bool


class TensorDifference(Difference):
    index: int
    name: str
    node: int
    op: str


class Comparison(BaseModel):
    model_id: str
    target: str
    signature: str
    precision: Precision
    tolerance: float
    kernels: Literal["reference", "optimised"] = Field(description="Optimised where a reference kernel is lacking.")
    agrees: bool = Field(description="No output diverges.")
    first_divergence: TensorDifference | None
    outputs: dict[str, Difference]
    tensors: list[TensorDifference]
    partitions: list[RanPartition]
