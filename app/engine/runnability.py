"""Whether LiteRT can run a model, or all of a bundle, asked in this process or in a child that may crash."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from litesplit.config import Limits
from litesplit.engine.litert.description import describe
from litesplit.engine.results.runs import Description
from litesplit.engine.tflite.bundles import BundleContents, naming_member
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.reader import read_model
from litesplit.system.processes import CAN_FORK, Crashed, isolated

if TYPE_CHECKING:
    from litesplit.engine.tasks.landmarks.bundle import LandmarkBundle

T = TypeVar("T")


def ask_litert(function: Callable[[TfliteModel], T], model: TfliteModel, seconds: float | None) -> T:
    """Call a function that has LiteRT prepare the model. With `seconds` it runs in a child, and may raise `Crashed`."""
    if seconds is None:
        return function(model)
    if CAN_FORK:
        return isolated(partial(function, model), seconds)
    # A model is made of views of its file, which cannot be pickled.
    assert model.source
    return isolated(partial(_on_file, function, model.source), seconds)


def _on_file(function: Callable[[TfliteModel], T], content: bytes) -> T:
    return function(read_model(content, Limits.from_environment()))


def description_of(model: TfliteModel, seconds: float | None) -> Description:
    try:
        return ask_litert(describe, model, seconds)
    except Crashed as crash:
        problem = f"LiteRT {crash} while preparing the model: export it again."
        return replace(describe(model, prepare=False), runnable=False, problem=problem)


def runnable_bundle(bundle: BundleContents, seconds: float | None = None) -> "LandmarkBundle":
    """Raises unless it is a landmarker whose models all run."""
    from litesplit.engine.tasks.landmarks.bundle import landmark_bundle

    found = landmark_bundle(bundle)
    for path, model in bundle.models.items():
        with naming_member(path):
            description_of(model, seconds).check_runnable(None)
    return found
