"""Calls from inputs that may still be files. Python callers do not import this, as it loads the image decoder."""

from collections.abc import Mapping

from litesplit.config import Limits
from litesplit.engine.accelerator.jobs import Call
from litesplit.engine.accelerator.samples import given_calls, input_tensors, signature_of
from litesplit.engine.dtypes import Array
from litesplit.engine.graph import Model
from litesplit.engine.requests import Files
from litesplit.engine.tasks.files import check_settings_apply, decode_files
from litesplit.engine.tflite.metadata import read_metadata


def decoded_calls(model: Model, key: str | None, inputs: Mapping[str, Array | Files], limits: Limits) -> list[Call]:
    signature, metadata = signature_of(model, key), read_metadata(model)
    tensors = input_tensors(model, signature)
    files = {name: given for name, given in inputs.items() if isinstance(given, Files)}
    arrays = {
        name: decode_files(name, given, tensors[name], metadata.of(signature.subgraph, signature.inputs[name]), limits)
        for name, given in files.items()
    }
    check_settings_apply(files.values())
    return given_calls(model, key, {**inputs, **arrays}, limits)
