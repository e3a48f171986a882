"""The requests and replies of /models and /names."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictStr

from litesplit.api.codec.schemas.common import EXAMPLE_ID, Closed
from litesplit.engine.results import runs
from litesplit.engine.results.partitions import Advice, Report
from litesplit.engine.tasks import predictions
from litesplit.engine.tasks.settings import Task


class MemberReference(BaseModel):
    path: str = Field(examples=["hand_detector.tflite"])
    id: str = Field(examples=[EXAMPLE_ID])


class ModelReply(BaseModel):
    id: str = Field(description="The SHA-256 of the bytes.", examples=[EXAMPLE_ID])
    names: list[str] = Field(examples=[["demo"]])
    size_bytes: int
    runnable: bool
    problem: str | None = Field(description="Why the model cannot run.", examples=[None])
    quarantined: bool = Field(description="It kept ending workers, and runs again once it is uploaded again.")
    signatures: list[runs.SignatureInfo]
    task: Task | None = Field(description="Null where the file does not tell it.")
    tasks: list[Task] = Field(description="Every task that the outputs fit.")
    takes: predictions.InputKind | None = Field(description="Null for a model with several signatures.")
    metadata: predictions.ModelMetadata | None = Field(description="What the file says of itself.")
    members: list[MemberReference] = Field([], description="Only for a bundle: its models.")
    landmarks: Literal["face", "hand", "pose"] | None = Field(None, description="Only for a bundle: what it finds.")


class BundledModel(ModelReply):
    path: str = Field(
        description="Where it lies in the bundle.", examples=["hand_landmarker.task/hand_detector.tflite"]
    )


class Noted(BaseModel):
    notes: list[str] = Field([], description="On the saved settings of a name's last model. Absent if there are none.")


class UploadedModel(Noted, ModelReply):
    pass


class UploadedBundle(UploadedModel):
    models: list[BundledModel]


class ModelPage(BaseModel):
    models: list[ModelReply]
    next: str | None = Field(description="Pass it as `after` for the next page.", examples=[None])


class PageQuery(Closed):
    limit: int = Field(100, ge=1, le=1000)
    after: str = Field("", description="Models are listed by id, from the first after this one.")


class DeleteQuery(Closed):
    force: bool = Field(False, description="Deletes a model that has several names, with all of them.")


class UploadQuery(Closed):
    name: str | None = Field(
        None,
        description="Works wherever the id does. Giving it to other bytes moves it, but never from a model that runs "
        "to one that cannot. A form may have it as a field.",
        examples=["demo"],
    )


class RollbackRequest(Closed):
    model_config = ConfigDict(json_schema_extra={"examples": [{}]})

    force: StrictBool = Field(False, description="Moves the name even to a model that the checks refuse.")
    warm: StrictBool = Field(True, description="False moves the name at once, and the first requests wait instead.")
    if_model_id: StrictStr | None = Field(
        None,
        pattern="^([0-9a-f]{64})?$",
        description="Moves the name only if it holds this id or, for an empty one, if it is new.",
    )


class MoveRequest(RollbackRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"model_id": "demo"}]})

    model_id: StrictStr = Field(description="An id, or another name.")


class HistoryEntryReply(BaseModel):
    model_id: str = Field(examples=[EXAMPLE_ID])
    at: str = Field(description="When the name came to this model, in UTC.", examples=["2026-01-31T09:30:00.000Z"])


class Name(BaseModel):
    name: str = Field(examples=["prod"])
    model_id: str = Field(examples=[EXAMPLE_ID])


class NameWithHistory(Name):
    history: list[HistoryEntryReply] = Field(description="Newest first, so the second is where a rollback goes.")


class MovedName(NameWithHistory):
    notes: list[str] = Field(description="What is not warm, or may surprise callers.", examples=[[]])


class NamePage(BaseModel):
    names: list[Name]
    next: str | None = Field(description="Pass it as `after` for the next page.", examples=[None])


class NamePageQuery(PageQuery):
    after: str = Field("", pattern="^[A-Za-z0-9._-]{0,63}$", description="The `next` of the page before.")


@dataclass(frozen=True)
class ReportReply(Report):
    model_id: str


@dataclass(frozen=True)
class AdviceReply(Advice):
    model_id: str


@dataclass(frozen=True)
class MemberReport(ReportReply):
    path: str


@dataclass(frozen=True)
class MemberAdvice(AdviceReply):
    path: str


class BundleReport(BaseModel):
    model_id: str
    whole: bool
    models: list[MemberReport]


class BundleAdvice(BaseModel):
    model_id: str
    models: list[MemberAdvice]
