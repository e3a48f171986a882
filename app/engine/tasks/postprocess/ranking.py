"""The highest scores of each output, with their labels."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np

from litesplit.engine.tensors.outputs import BatchOutputs
from litesplit.engine.tensors.quantization import dequantized
from litesplit.engine.tflite.dtypes import Array, Shape
from litesplit.engine.tflite.graph import Signature, TfliteModel
from litesplit.engine.tflite.metadata import Metadata

Ranking = list[dict[str, Any]]
_BOX_ROWS = 4


class Ranker:
    """Ranks the outputs of one signature. `shapes` are those of one sample's inputs, by name."""

    def __init__(self, model: TfliteModel, signature: Signature, metadata: Metadata) -> None:
        tensors = model.graphs[signature.subgraph].tensors
        self._metadata = metadata
        self._tensors = {name: tensors[index] for name, index in signature.outputs.items()}
        self._described = {name: metadata.of(signature.subgraph, index) for name, index in signature.outputs.items()}
        self._batched = [name for name, index in signature.inputs.items() if tensors[index].declared_shape[:1] == (-1,)]

    def ranking(
        self, outputs: BatchOutputs, shapes: Mapping[str, Shape], count: int, is_batch: bool
    ) -> Generator[None, None, dict[str, Any]]:
        """Work that returns each output's ranking, or a list of them for a batch or a model's own batch axis."""
        rankings: dict[str, list[Ranking]] = {}
        for row in range(outputs.rows):
            for name, ranked in self._rank_sample(outputs.sample(row), shapes, count).items():
                rankings.setdefault(name, []).extend(ranked)
            yield
        return {name: each if is_batch or len(each) > 1 else each[0] for name, each in rankings.items()}

    def entries(self, outputs: BatchOutputs, shapes: Mapping[str, Shape], count: int) -> int:
        """How many scores `ranking` gives at most."""
        return outputs.rows * sum(
            min(stored.size, count * self._batch_rows(name, stored.shape, shapes))
            for name, stored in outputs.sample().items()
        )

    def _batch_rows(self, name: str, shape: Shape, shapes: Mapping[str, Shape]) -> int:
        """The length of the output's batch axis, or 1. That is a leading axis which follows the inputs' leading -1."""
        given = [shapes[key] for key in self._batched]
        # From a vector to a vector, the axis is more likely time or classes.
        follows = any(len(each) + len(shape) > 2 and each[:1] == shape[:1] for each in given)
        # Some converters leave a stale 1 or no shape on an output, so only a stated length rules the axis out.
        is_fixed = self._tensors[name].declared_shape[:1] == shape[:1]
        return max(shape[0], 1) if follows and not is_fixed else 1

    def _rank_sample(
        self, outputs: Mapping[str, Array], shapes: Mapping[str, Shape], count: int
    ) -> dict[str, list[Ranking]]:
        """A ranking for each row of each output of one sample. An index counts through the whole row."""
        described = self._described
        # A detector lists its boxes' classes in one output and their scores in another.
        classes = next((name for name in outputs if described[name].value_labels), None)
        top = {}
        for name, stored in outputs.items():
            if stored.dtype.kind in "OSc":
                continue
            rows = self._batch_rows(name, stored.shape, shapes)
            scores = dequantized(stored, self._tensors[name]).astype(np.float64).reshape(rows, -1)
            best = np.argsort(-scores, kind="stable")[:, :count]
            row_shape = (1, *stored.shape[1:]) if rows > 1 else stored.shape
            labels, positions = _labels(self._metadata, described[name].axis_labels, row_shape, best)
            if classes and not labels and outputs[classes].shape == stored.shape:
                labels = described[classes].value_labels
                positions = np.take_along_axis(outputs[classes].reshape(rows, -1), best, 1)
            top[name] = [
                [
                    {"index": int(index), "label": _label(labels, position), "score": float(row[index])}
                    for index, position in zip(indices, places, strict=True)
                ]
                for row, indices, places in zip(scores, best, positions, strict=True)
            ]
        return top


def _labels(metadata: Metadata, own: Sequence[str], shape: Shape, indices: Array) -> tuple[Sequence[str], Array]:
    """An output's labels, and the position among them of each of these indices."""
    width = max(shape[-1], 1) if shape else 1
    if not own and metadata.detector_labels and len(shape) == 3:
        # Masks and keypoints add rows. An output with a row for each box has more rows than columns.
        rows = _BOX_ROWS + len(metadata.detector_labels)
        if shape[1] == rows or rows < shape[1] < width:
            return metadata.detector_labels, indices // width - _BOX_ROWS
    labels = own or (metadata.loose_labels if len(metadata.loose_labels) == width else ())
    return labels, indices % width if len(labels) == width else indices


def _label(labels: Sequence[str], position: float) -> str | None:
    return labels[int(position)] if 0 <= position < len(labels) else None
