"""Predictions as CSV that is safe to open in a spreadsheet."""

import codecs
import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from litesplit.bulk.sinks.landmark_columns import landmark_cells
from litesplit.bulk.sinks.rows import RowEncoder
from litesplit.engine.results.encoding import to_json, to_plain
from litesplit.engine.tasks.predictions import Prediction
from litesplit.engine.tasks.settings import Task
from litesplit.logs import printable

_BOX = ("x", "y", "width", "height")
_COLUMNS = {
    Task.CLASSIFICATION: ("index", "label", "score", "head"),
    Task.DETECTION: ("index", "label", "score", *_BOX, "keypoints"),
    Task.SEGMENTATION: ("index", "label", "share"),
    Task.KEYPOINTS: ("name", "x", "y", "score"),
    Task.LANDMARKS: ("index", "label", "score", *_BOX),
    Task.EMBEDDING: ("embedding",),
    Task.IMAGE: (),
}
# A spreadsheet computes a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@")


class CsvEncoder(RowEncoder):
    """A row for each class, box, keypoint, or thing with landmarks. A result with none still has one row."""

    holds_pictures = False

    @cached_property
    def _columns(self) -> tuple[str, ...]:
        return "input", *self.part_fields, *_COLUMNS[self.task], *self.further_fields, "error"

    def header(self) -> bytes:
        # Excel reads a file as UTF-8 only after this mark.
        return codecs.BOM_UTF8 * self.is_file + self._lines([list(map(self._cell, self._columns))])

    def encode(self, results: Iterable[Prediction]) -> bytes:
        rows = (row for result in results for row in _rows(to_plain(result)))
        if self.task is Task.LANDMARKS:
            rows = (row | dict(landmark_cells(row)) for row in rows)
        return self._lines([self._cell(row.get(column)) for column in self._columns] for row in rows)

    def _lines(self, rows: Iterable[Sequence[object]]) -> bytes:
        csv.writer(text := io.StringIO()).writerows(rows)
        return text.getvalue().encode()

    def _cell(self, value: object) -> object:
        if isinstance(value, list):
            return to_json(value).decode()
        if not isinstance(value, str):
            return value
        is_formula = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))
        return "'" * is_formula + (printable(value) if self.is_terminal else value)


def _rows(result: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for entry in result.get("classes") or result.get("detections") or result.get("keypoints") or [{}]:
        yield {**result, **entry, **dict(zip(_BOX, entry.get("box", ()), strict=False))}


ENCODER = CsvEncoder
