"""One sample through a target and through LiteRT's reference kernels, tensor by tensor."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from litesplit.engine.backends.litert.segment import LiteRtSegment, needs_reference
from litesplit.engine.backends.loaded_model import LoadedModel
from litesplit.engine.dtypes import OPAQUE, PACKED, Array
from litesplit.engine.graph import ABSENT, Tensor
from litesplit.engine.measuring import random_sample, relative_error
from litesplit.engine.partition.constants import constant_nodes
from litesplit.engine.precision import Precision
from litesplit.engine.requests import RunOptions
from litesplit.engine.results import Comparison, Difference, TensorDifference, json_fields
from litesplit.engine.runner import ModelRunner, Request
from litesplit.engine.tasks.values import dequantized
from litesplit.engine.tolerances import TOLERANCES
from litesplit.errors import InputMismatch


def one_sample(runner: ModelRunner, inputs: Mapping[str, Any] | None, options: RunOptions, seed: int = 0) -> Request:
    """A request of one sample, which without inputs is random."""
    arrays = random_sample(runner.model, runner.signature(options.signature), seed) if inputs is None else inputs
    request = runner.request(arrays, options)
    if len(request.rows) > 1:
        raise InputMismatch(f"The inputs hold {len(request.rows)} samples, but this takes one: send the first alone.")
    return request


def compare(runner: ModelRunner, request: Request, tolerance: float | None = None) -> Comparison:
    """Runs strictly. The outputs come from the plan as it serves, and the inner tensors from a second, unfused run."""
    signature, precision, (row,), loaded = request.signature, request.precision, request.rows, runner.loaded
    graph = runner.model.graphs[signature.subgraph]
    folded = constant_nodes(graph)
    writers = {
        tensor: (position, node.op)
        for position, node in enumerate(() if loaded.unliftable_because else graph.nodes)
        for tensor in node.outputs
        if position not in folded and tensor != ABSENT and graph.tensors[tensor].dtype not in (*OPAQUE, *PACKED)
    }
    every_tensor = {str(tensor): tensor for tensor in (*writers, *signature.outputs.values())}
    opened = replace(signature, outputs=every_tensor) if writers else signature
    reference = LoadedModel(runner.model, runner.device, loaded.threads, floats_on_reference=True)
    oracle = reference.assemble(opened, (), Precision.EXACT)
    wanted = oracle.run_one(row).values
    served, inner = (
        runner.assemble(each, request.choice, precision, partial(request.samples.sample, 0), strict=True).run_one(row)
        for each in (signature, opened)
    )
    limit = TOLERANCES[precision].reference if tolerance is None else tolerance

    def difference(got: Mapping[int, Array], index: int) -> Difference:
        tensor = graph.tensors[index]
        must_equal = precision is Precision.EXACT and tolerance is None and tensor.dtype.numpy.kind in "iub"
        return _difference(got[index], wanted[index], tensor, 0 if must_equal else limit)

    tensors = tuple(
        TensorDifference(
            **json_fields(difference(inner.values, i)), index=i, name=graph.tensors[i].name, node=node, op=op
        )
        for i, (node, op) in writers.items()
    )
    outputs = {name: difference(served.values, index) for name, index in signature.outputs.items()}
    pieces = [segment.piece for segment in oracle.segments if isinstance(segment, LiteRtSegment)]
    on_reference = all(needs_reference(loaded.lifted.model, piece, floats_too=True) for piece in pieces)
    return Comparison(
        target=request.choice.target,
        signature=signature.key,
        precision=precision,
        tolerance=limit,
        kernels="reference" if on_reference else "optimised",
        agrees=not any(output.diverges for output in outputs.values()),
        first_divergence=next((tensor for tensor in tensors if tensor.diverges), None),
        outputs=outputs,
        tensors=tensors,
        partitions=tuple(served.ran),
    )


def _unclamped(values: Array) -> Array:
    """With the largest floats as infinities. The reference kernels clamp an attention mask, and XNNPACK does not."""
    if values.dtype != np.float32:
        return values
    return np.where(np.abs(values) == np.finfo(np.float32).max, np.copysign(np.inf, values), values)


def _difference(got: Array, wanted: Array, tensor: Tensor, limit: float) -> Difference:
    got, wanted = (_unclamped(dequantized(values, tensor)) for values in (got, wanted))
    error, largest = relative_error(got, wanted), np.inf
    if got.shape == wanted.shape and got.dtype.kind not in "OS":
        wide = complex if got.dtype.kind == "c" else float
        got, wanted = got.astype(wide), wanted.astype(wide)
        differs = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
        largest = float(np.abs(got[differs] - wanted[differs]).max(initial=0))
    return Difference(
        dtype=tensor.dtype.value,
        shape=wanted.shape,
        relative_error=error if np.isfinite(error) else None,
        max_abs_error=largest if np.isfinite(largest) else None if error else 0,
        diverges=bool(error > limit),
    )
