"""The shapes of the requests and replies of /names."""

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictStr

from litesplit.api.codec.schemas import EXAMPLE_ID, Closed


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


class HistoryEntry(BaseModel):
    model_id: str = Field(examples=[EXAMPLE_ID])
    at: str = Field(description="When the name came to this model, in UTC.", examples=["2026-01-31T09:30:00.000Z"])


class Name(BaseModel):
    name: str = Field(examples=["prod"])
    model_id: str = Field(examples=[EXAMPLE_ID])


class NameWithHistory(Name):
    history: list[HistoryEntry] = Field(description="Newest first, so the second is where a rollback goes.")


class MovedName(NameWithHistory):
    notes: list[str] = Field(description="What is not warm, or may surprise callers.", examples=[[]])


class NamePage(BaseModel):
    names: list[Name]
    next: str | None = Field(description="Pass it as `after` for the next page.", examples=[None])


class NamePageQuery(Closed):
    limit: int = Field(100, ge=1, le=1000)
    after: str = Field("", pattern="^[A-Za-z0-9._-]{0,63}$", description="The `next` of the page before.")
