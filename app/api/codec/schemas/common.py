"""The field types that schemas share, and the replies of errors and health checks."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt

from litesplit.engine.options import TargetName, TargetOptions

EXAMPLE_ID = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"
Count = Annotated[int, Field(ge=0, le=2**31)]


def _whole(value: Any) -> Any:
    """A whole float as an integer, since many writers of JSON give 1.0 for 1. Past 2**53 it may be inexact."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


Whole = Annotated[StrictInt, BeforeValidator(_whole)]
Size = Annotated[StrictInt, Field(ge=0, le=2**40), BeforeValidator(_whole)]


class Closed(BaseModel):
    """A schema that refuses unknown fields, so that a mistyped one is never ignored."""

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
    role: Literal["inference", "inspection", "decoder"]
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
    target: TargetName | None = Field(
        None,
        description="Defaults to the server's `--target`, or else to `torch`. With no GPU, what computes takes `auto`.",
    )
    max_delegated_partitions: Count | None = Field(None, description="0 means no limit.")
    allow_quant_ops: bool | None = None
    opencl: bool = Field(True, description="False for a phone without OpenCL. Only `litert-gpu` reads it.")

    def target_options(self, default_target: str) -> TargetOptions:
        return TargetOptions(
            target=self.target.value if self.target else default_target,
            max_delegated_partitions=self.max_delegated_partitions,
            allow_quant_ops=self.allow_quant_ops,
            opencl=self.opencl,
        )
