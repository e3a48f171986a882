"""What the target `auto` has measured, remembered in the store for every worker of the same kind."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version

import torch

from litesplit import __version__
from litesplit.engine.autotune import BATCH_ROWS, Tuned, tune
from litesplit.engine.backends.loaded_model import LoadedModel
from litesplit.engine.dtypes import Array
from litesplit.engine.precision import Precision
from litesplit.engine.requests import Choice
from litesplit.errors import DiskFull, StoreUnavailable
from litesplit.store.models import ModelStore

_VERSIONS = __version__, torch.__version__, version("ai-edge-litert")


def tuned(
    store: ModelStore,
    model_id: str,
    model: LoadedModel,
    signature: str,
    choice: Choice,
    precision: Precision,
    sample: Mapping[str, Array] | None = None,
) -> Tuned:
    """A store that is away or full costs only the remembering."""
    conditions: tuple[object, ...] = (
        _VERSIONS,
        model.device.description,
        model.threads,
        signature,
        tuple(choice),
        precision.value,
    )
    # What was measured on a GPU with other kernels, or on single samples alone, does not hold.
    if model.device.graph_api or model.device.kernels:
        conditions += (BATCH_ROWS, model.device.kernels is not None)
    key = hashlib.sha256(repr(conditions).encode()).hexdigest()
    with suppress(StoreUnavailable):
        if known := store.tuned(model_id, key):
            return known
    with model.device.preparing():
        measured = tune(model, signature, choice, precision, sample)
    with suppress(StoreUnavailable, DiskFull):
        # Another worker may have finished first, and all should run the plan that is shown.
        if known := store.tuned(model_id, key):
            return known
        store.remember_tuned(model_id, key, measured)
    return measured
