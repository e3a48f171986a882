"""Calls from inputs that may still be files. Python callers do not import this, as it loads the image decoder."""

from collections.abc import Mapping

from litesplit.config import Limits
from litesplit.engine.mobile.samples import SignatureCall, given_calls, signature_of
from litesplit.engine.tasks.preprocess.files import decode_inputs
from litesplit.engine.tasks.settings import Files
from litesplit.engine.tasks.task_detection import TaskDetection
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.metadata import read_metadata


def decoded_calls(
    model: TfliteModel, key: str | None, inputs: Mapping[str, Array | Files], limits: Limits
) -> list[SignatureCall]:
    detection = TaskDetection(model, signature_of(model, key), read_metadata(model))
    return given_calls(model, key, decode_inputs(detection, inputs, limits), limits)
