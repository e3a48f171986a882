"""The highest scores of each output, with their labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from litesplit.engine.dtypes import Array
from litesplit.engine.graph import Model, Signature
from litesplit.engine.runner import ModelRunner, Request
from litesplit.engine.tasks.values import dequantized
from litesplit.engine.tflite.metadata import Metadata

Ranking = list[dict[str, Any]]


def top_of_request(runner: ModelRunner, request: Request, count: int) -> dict[str, Any]:
    """For each output its ranking, or one ranking for each of several samples."""
    samples = request.sample_outputs()
    ranked = [top_scores(runner.model, runner.metadata, request.signature, sample, count) for sample in samples]
    return {name: [sample[name] for sample in ranked] for name in ranked[0]} if request.samples.is_batch else ranked[0]


def top_scores(
    model: Model, metadata: Metadata, signature: Signature, outputs: Mapping[str, Array], count: int
) -> dict[str, Ranking]:
    """The ranking of each output of one sample. An index counts through the whole output."""
    tensors = model.graphs[signature.subgraph].tensors
    described = {name: metadata.of(signature.subgraph, index) for name, index in signature.outputs.items()}
    # A detector lists its boxes' classes in one output and their scores in another.
    classes = next((name for name in outputs if described[name].value_labels), None)
    top = {}
    for name, stored in outputs.items():
        if stored.dtype.kind in "OSc":
            continue
        scores = dequantized(stored, tensors[signature.outputs[name]]).astype(np.float64).reshape(-1)
        width = stored.shape[-1] if stored.ndim else 1
        labels = described[name].axis_labels or (metadata.loose_labels if len(metadata.loose_labels) == width else ())
        best = np.argsort(-scores, kind="stable")[:count]
        positions = best % max(width, 1) if len(labels) == width else best
        if classes and not labels and outputs[classes].shape == stored.shape:
            labels, positions = described[classes].value_labels, outputs[classes].reshape(-1)[best]
        top[name] = [
            {"index": int(index), "label": _label(labels, position), "score": float(scores[index])}
            for index, position in zip(best, positions, strict=True)
        ]
    return top


def _label(labels: Sequence[str], position: float) -> str | None:
    return labels[int(position)] if 0 <= position < len(labels) else None
