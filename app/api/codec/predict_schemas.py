"""The shapes of a request for predictions, of its reply, and of a model's saved settings."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, StrictBool, StrictFloat, StrictStr

from litesplit.api.codec.schemas import EXAMPLE_ID, Closed, Execution, RunFields, Whole
from litesplit.engine.tasks import predictions
from litesplit.engine.tasks.settings import Resize, Settings, SettingSource, Task

_MEANINGS = {name: each.metadata["description"] for name, each in Settings.__dataclass_fields__.items()}


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _setting(name: str) -> Any:
    return Field(None, description=_MEANINGS[name])


Numbers = Annotated[list[StrictFloat], BeforeValidator(_listed)]


class SettingsBody(Closed):
    """A setting that is left out, or null, is the model's own."""

    task: Task | None = _setting("task")
    top_k: Whole | None = _setting("top_k")
    threshold: StrictFloat | None = _setting("threshold")
    iou: StrictFloat | None = _setting("iou")
    labels: list[StrictStr] | None = _setting("labels")
    mean: Numbers | None = _setting("mean")
    std: Numbers | None = _setting("std")
    resize: Resize | None = _setting("resize")
    antialias: StrictBool | None = _setting("antialias")
    half_pixel: StrictBool | None = _setting("half_pixel")
    sample_rate: Whole | None = _setting("sample_rate")
    hop: StrictFloat | None = _setting("hop")

    def settings(self) -> Settings:
        return Settings(**{name: getattr(self, name) for name in _MEANINGS})


class PredictFields(RunFields, SettingsBody):
    """Send one or more `file` or `text` parts. A further input of the model is a file under that input's name."""


class PredictReply(BaseModel):
    model_id: str = Field(examples=[EXAMPLE_ID])
    task: Task
    settings: Settings = Field(description="Those that were used, less the task and the labels.")
    sources: dict[str, SettingSource] = Field(description="Where each came from, the task and the labels included.")
    unused: list[str] = Field(description="Settings that were given, and mean nothing for this model.")
    results: list[predictions.Prediction]
    execution: Execution
