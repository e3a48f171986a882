"""Predictions as a line of JSON each."""

from collections.abc import Iterable

from litesplit.bulk.sinks.rows import RowEncoder
from litesplit.engine.results.encoding import to_json
from litesplit.engine.tasks.predictions import Prediction


class JsonLinesEncoder(RowEncoder):
    def encode(self, results: Iterable[Prediction]) -> bytes:
        return b"".join(to_json(result) + b"\n" for result in results)


ENCODER = JsonLinesEncoder
