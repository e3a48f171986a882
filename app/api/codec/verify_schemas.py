"""The shapes of the requests and replies of `verify` and `fix`."""

from dataclasses import dataclass
from typing import Literal

from pydantic import (
    ConfigDict,
    Field,
    StrictStr,
)

from litesplit.api.codec.schemas import Closed, Count, Inputs
from litesplit.engine.options import FixTarget
from litesplit.engine.results.mobile import FixReport, Verification


class VerifyRequest(Closed):
    model_config = ConfigDict(json_schema_extra={"examples": [{"precision": "fp16"}]})

    inputs: Inputs = Field({}, description="Without any, they are random.")
    signature: StrictStr | None = Field(None, description="Without it and `inputs`, every one is run.")
    precision: Literal["exact", "fp16"] = "exact"
    seed: Count = Field(0, description="Of the random inputs.")
    tolerance: float | None = Field(None, ge=0, allow_inf_nan=False, description="The error that still agrees.")
    bisect: bool = Field(True, description="Whether to search for the first wrong node.")
    timeout_ms: float | None = Field(None, gt=0, description="The server's `--timeout` is the default and the most.")


class FixRequest(Closed):
    model_config = ConfigDict(json_schema_extra={"examples": [{"target": "ml-drift", "name": "demo-live"}]})

    target: FixTarget = FixTarget.ML_DRIFT
    shapes: dict[str, list[Count]] = Field({}, description="The shape to fix for each dynamic input.")
    allow_io_changes: bool = Field(False, description="Allows int32 for int64 ends, and a tail as a second model.")
    verify: bool = Field(True, description="Whether to run the result on the real accelerator, where Vulkan is.")
    name: StrictStr | None = Field(None, description="For the fixed model.")
    inputs: Inputs = Field({}, description="The result is checked on these too.")
    signature: StrictStr | None = Field(None, description="That of `inputs`.")
    timeout_ms: float | None = Field(None, gt=0, description="The server's `--timeout` is the default and the most.")


@dataclass(frozen=True, kw_only=True)
class VerificationReply(Verification):
    model_id: str


@dataclass(frozen=True, kw_only=True)
class FixReply(FixReport):
    model_id: str
    original_model_id: str
    tail_model_id: str | None
