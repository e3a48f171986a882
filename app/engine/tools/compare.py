"""One sample through a plan and through LiteRT's reference kernels, tensor by tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from litesplit.config import Limits
from litesplit.engine.backends.litert.segment import LiteRtSegment, needs_reference
from litesplit.engine.backends.loaded_model import LoadedModel
from litesplit.engine.dtypes import OPAQUE, PACKED, Array
from litesplit.engine.graph import ABSENT, Tensor
from litesplit.engine.measuring import random_sample, relative_error
from litesplit.engine.partition.constants import constant_nodes
from litesplit.engine.precision import Precision
from litesplit.engine.requests import Files
from litesplit.engine.tasks.values import dequantized
from litesplit.errors import InputMismatch

Json = dict[str, Any]
# LiteRT's own two sets of float kernels differ by up to 4e-4.
TOLERANCE = {Precision.EXACT: 1e-3, Precision.FAST: 1e-2, Precision.FP16: 1e-2}


def compare(
    loaded: LoadedModel,
    key: str,
    claimed: Sequence[int],
    precision: Precision,
    sample: Mapping[str, Array],
    tolerance: float | None = None,
) -> Json:
    """The outputs come from the plan as it serves. Handing out every tensor undoes fusion, so that is a second run."""
    signature, row = loaded.signatures[key], loaded.row(key, sample)
    graph = loaded.file.graphs[signature.subgraph]
    folded = constant_nodes(graph)
    writers = {
        tensor: node
        for node in (() if loaded.resident_because else graph.nodes)
        for tensor in node.outputs
        if node.origin not in folded and tensor != ABSENT and graph.tensors[tensor].dtype not in (*OPAQUE, *PACKED)
    }
    shown = {str(tensor): tensor for tensor in (*writers, *signature.outputs.values())}
    opened = replace(signature, outputs=shown) if writers else signature
    oracle = LoadedModel(loaded.file, loaded.device, loaded.threads, is_oracle=True).assemble(
        opened, (), Precision.EXACT
    )
    wanted = oracle.run_one(row).values
    served = loaded.assemble(signature, claimed, precision).run_one(row)
    inner = loaded.assemble(opened, claimed, precision).run_one(row).values
    limit = TOLERANCE[precision] if tolerance is None else tolerance

    def difference(got: Mapping[int, Array], index: int) -> Json:
        tensor = graph.tensors[index]
        must_equal = precision is Precision.EXACT and tolerance is None and tensor.dtype.numpy.kind in "iub"
        return _difference(got[index], wanted[index], tensor, 0 if must_equal else limit)

    tensors = [
        {"index": index, "name": graph.tensors[index].name, "node": node.origin, "op": node.op}
        | difference(inner, index)
        for index, node in writers.items()
    ]
    outputs = {name: difference(served.values, index) for name, index in signature.outputs.items()}
    pieces = [segment.piece for segment in oracle.segments if isinstance(segment, LiteRtSegment)]
    on_reference = all(needs_reference(loaded.lifted.model, piece, floats_too=True) for piece in pieces)
    return {
        "signature": key,
        "precision": precision.value,
        "tolerance": limit,
        "kernels": "reference" if on_reference else "optimised",
        "agrees": not any(output["diverges"] for output in outputs.values()),
        "first_divergence": next((tensor for tensor in tensors if tensor["diverges"]), None),
        "outputs": outputs,
        "tensors": tensors,
        "partitions": [ran.as_dict() for ran in served.ran],
    }


def one_sample(
    loaded: LoadedModel, key: str, inputs: Mapping[str, Array | Files] | None, limits: Limits, seed: int = 0
) -> Mapping[str, Array]:
    """A random one if there are no inputs."""
    if inputs is None:
        return random_sample(loaded.file, loaded.signatures[key], seed)
    rows = loaded.samples(key, inputs, limits).rows
    if len(rows) > 1:
        raise InputMismatch(f"The inputs hold {len(rows)} samples, but this takes one: send the first alone.")
    return rows[0]


def _unclamped(values: Array) -> Array:
    """The reference kernels clamp an infinity, such as an attention mask's, to the largest float. XNNPACK does not."""
    if values.dtype != np.float32:
        return values
    return np.where(np.abs(values) == np.finfo(np.float32).max, np.copysign(np.inf, values), values)


def _difference(got: Array, wanted: Array, tensor: Tensor, limit: float) -> Json:
    got, wanted = (_unclamped(dequantized(values, tensor)) for values in (got, wanted))
    error, largest = relative_error(got, wanted), np.inf
    if got.shape == wanted.shape and got.dtype.kind not in "OS":
        wide = complex if got.dtype.kind == "c" else float
        got, wanted = got.astype(wide), wanted.astype(wide)
        differs = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
        largest = float(np.abs(got[differs] - wanted[differs]).max(initial=0))
    return {
        "dtype": tensor.dtype.value,
        "shape": list(wanted.shape),
        "relative_error": error if np.isfinite(error) else None,
        "max_abs_error": largest if np.isfinite(largest) else None if error else 0,
        "diverges": bool(error > limit),
    }
