"""Calls from inputs that may still be files. Python callers do not import this, as it loads the image decoder."""

from collections.abc import Mapping

from litesplit.config import Limits
from litesplit.engine.mobile.verify.jobs import SignatureCall
from litesplit.engine.mobile.verify.samples import given_calls, input_tensors, signature_of
from litesplit.engine.options import Files
from litesplit.engine.tasks.files import check_settings_apply, decode_files
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.metadata import read_metadata


def decoded_calls(
    model: TfliteModel, key: str | None, inputs: Mapping[str, Array | Files], limits: Limits
) -> list[SignatureCall]:
    signature, metadata = signature_of(model, key), read_metadata(model)
    tensors = input_tensors(model, signature)
    files = {name: given for name, given in inputs.items() if isinstance(given, Files)}
    arrays = {
        name: decode_files(name, given, tensors[name], metadata.of(signature.subgraph, signature.inputs[name]), limits)
        for name, given in files.items()
    }
    check_settings_apply(files.values())
    return given_calls(model, key, {**inputs, **arrays}, limits)
