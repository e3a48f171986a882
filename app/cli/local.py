"""A model in the command's own process."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from litesplit.cli.options import EXIT_BAD_FILE, limits_from_environment, read_file, reported, tile_cache
from litesplit.engine.dtypes import Array
from litesplit.engine.graph import Model
from litesplit.engine.requests import Choice, File, Files, Kernels
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import NotRunnable, UnknownSignature
from litesplit.workers.isolated_analysis import Inspected
from litesplit.workers.threads import use_threads

if TYPE_CHECKING:
    from litesplit.engine.backends.loaded_model import LoadedModel

PREPARE_SECONDS = 60


def runnable_model(path: Path) -> Model:
    with reported(EXIT_BAD_FILE):
        model = read_model(read_file(path), limits_from_environment())
        if problem := Inspected(model, PREPARE_SECONDS).description()["problem"]:
            raise NotRunnable(problem)
        return model


def signature_key(model: Model, key: str | None) -> str:
    keys: Sequence[str] = [signature.key for signature in model.entry_points]
    if key in keys or (key is None and len(keys) == 1):
        return keys[0] if key is None else key
    raise UnknownSignature(f"The model has the signatures {keys}: name one with --signature.")


def load(model: Model, device: str, kernels: Kernels, threads: int | None) -> "LoadedModel":
    threads = use_threads(threads)
    from litesplit.engine.backends.loaded_model import LoadedModel
    from litesplit.engine.backends.torch.device import open_device, resolve_devices

    with reported():
        opened = open_device(resolve_devices(device)[0], threads, kernels, tile_cache())
    return LoadedModel(model, opened, threads)


def read_sample(
    loaded: "LoadedModel", key: str, path: Path | None, decoding: Files, seed: int = 0
) -> Mapping[str, Array]:
    from litesplit.engine.tasks.files import files_by_input
    from litesplit.engine.tools.compare import one_sample

    limits, inputs = limits_from_environment(), None
    if path:
        parts = files_by_input(File(path.name, read_file(path)), loaded.signatures[key].inputs, limits)
        inputs = {name: decoding._replace(files=[part]) for name, part in parts.items()}
    return one_sample(loaded, key, inputs, limits, seed)


def timings(model: Model, choice: Choice, device: str, kernels: Kernels, threads: int | None) -> list[dict[str, Any]]:
    loaded, precision = load(model, device, kernels, threads), choice.default_precision
    from litesplit.engine.autotune import tune, tune_each

    return tune_each(loaded, precision, lambda key: tune(loaded, key, choice, precision))
