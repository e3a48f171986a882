"""The models that a worker holds."""

from collections.abc import Sequence

from app.config import Config
from app.engine.runtime.device import Device
from app.engine.runtime.loaded import LoadedModel
from app.engine.runtime.lru import Lru
from app.engine.tflite.reader import read_model
from app.store.models import ModelStore

_CACHED_MODELS = 32


class ModelCache:
    def __init__(self, config: Config, device: Device, threads: int) -> None:
        self.store, self.device, self.threads = ModelStore(config.store), device, threads
        self.loaded: Lru[str, LoadedModel] = Lru(_CACHED_MODELS)

    @property
    def ids(self) -> Sequence[str]:
        return tuple(sorted(self.loaded.entries))

    def get(self, model_id: str) -> LoadedModel:
        return self.loaded.get(
            model_id, lambda: LoadedModel(read_model(self.store.content(model_id)), self.device, self.threads)
        )

    def forget(self, model_id: str) -> None:
        self.loaded.entries.pop(model_id, None)
