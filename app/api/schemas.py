"""The shapes of requests and replies, as /docs shows them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, StrictBool, StrictInt, StrictStr

from app.engine.precision import Precision
from app.engine.requests import Choice, TargetName

EXAMPLE_ID = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"
Count = Annotated[int, Field(ge=0, le=2**31)]


class Closed(BaseModel):
    """A mistyped field is an error, and never ignored."""

    model_config = ConfigDict(extra="forbid")


class Error(BaseModel):
    detail: str = Field(examples=["No model has the id or name 'ssd': upload it, or list the models at /models."])
    code: str = Field(examples=["unknown_model"])


class Health(BaseModel):
    status: str = Field(examples=["ok"])


class Worker(BaseModel):
    pid: int | None = Field(description="Null until the process has started.")
    host: str
    device: str = Field(examples=["cuda:0"])
    role: Literal["inference", "inspection"]
    state: Literal["starting", "ready"]
    models: list[str]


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
    signatures: list[Signature]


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


class Overview(BaseModel):
    model_id: str
    target: str
    settings: Settings
    warnings: list[PlanWarning]
    summary: Summary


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
    shape: list[Annotated[StrictInt, Field(ge=0, le=2**31)]] | None = Field(None, max_length=32, examples=[[1, 2]])
    data: Any = Field(None, description="Flat or nested lists.", examples=[[[0.5, 0.25]]])
    b64: StrictStr | None = Field(None, description="Little-endian and row-major, in place of `data`.")


class InferRequest(PlanFields):
    model_config = ConfigDict(json_schema_extra={"examples": [{"model_id": "demo", "inputs": {"x": [[1.0, 2.0]]}}]})

    model_id: StrictStr = Field(description="An id or a name.")
    inputs: dict[str, SkipValidation[EncodedTensor | list[Any] | float | bool | str]]
    signature: StrictStr | None = Field(None, description="Needed where the model has several.")
    precision: Precision | None = None
    output_encoding: Literal["list", "b64"] = "list"
    timeout_ms: float | None = Field(None, gt=0, description="The server's `--timeout` is the default and the most.")
    sequence_id: Annotated[StrictStr, Field(min_length=1, max_length=256)] | StrictInt | None = None
    sequence_start: StrictBool = False
    sequence_end: StrictBool = False


class RanPartition(BaseModel):
    backend: Literal["torch", "litert"]
    device: str
    tier: Literal["eager", "graph", "compiled"]
    mapped: bool = Field(description="Several rows ran as one call.")
    nodes: int
    note: str | None = Field(None, description="Why it did not run as planned.")


class Execution(BaseModel):
    target: str
    precision: Precision
    batch_size: int
    queue_ms: float
    compute_ms: float
    partitions: list[RanPartition]


class InferReply(BaseModel):
    outputs: dict[str, EncodedTensor]
    execution: Execution
