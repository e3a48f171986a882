"""A caller's inputs as what a predictor runs. One that is bad becomes a failed result, and the others go on."""

from collections.abc import Iterable, Iterator

from litesplit.engine.media.audio import Source
from litesplit.engine.results.predictions import Prediction
from litesplit.engine.tasks.file_inputs import decoded
from litesplit.engine.tasks.inputs import Decoded
from litesplit.engine.tasks.predictor import Predictor, Prepared
from litesplit.errors import InvalidModel, InvalidSettings, LitesplitError

_MAX_NAME = 200


def text_name(text: str) -> str:
    """What a result calls a text: its start."""
    return (text if len(text) <= _MAX_NAME else text[: _MAX_NAME - 3] + "...").encode(errors="replace").decode()


def prepared_inputs(
    predictor: Predictor, inputs: Iterable[tuple[str, Source | Decoded]]
) -> Iterator[Prepared | Prediction]:
    """Each input is a name, with a file's bytes or path, or what is already decoded."""
    for name, given in inputs:
        try:
            if isinstance(given, Source):
                for each in decoded(name, given, predictor, predictor.runner.limits):
                    yield predictor.prepare(name, each)
            else:
                yield predictor.prepare(name, given)
        except (InvalidSettings, InvalidModel):
            raise
        except LitesplitError as error:
            if isinstance(error, predictor.fatal_errors):
                raise
            yield Prediction.failed(name, error)
