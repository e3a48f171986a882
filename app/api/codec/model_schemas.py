"""The shapes of the model routes' requests and replies."""

from pydantic import (
    BaseModel,
    Field,
)

from litesplit.api.codec.schemas import EXAMPLE_ID, Closed
from litesplit.engine.results import runs
from litesplit.engine.tasks import predictions
from litesplit.engine.tasks.settings import Task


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


class BundledModel(ModelReply):
    path: str = Field(
        description="Where it lies in the bundle.", examples=["hand_landmarker.task/hand_detector.tflite"]
    )


class Noted(BaseModel):
    notes: list[str] = Field([], description="On the saved settings of a name's last model. Absent if there are none.")


class UploadedModel(Noted, ModelReply):
    pass


class Bundle(Noted):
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
