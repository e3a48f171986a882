"""What `Model.sequence` gives."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from litesplit.engine.options import RunOptions
from litesplit.engine.tasks.predictions import Predictions
from litesplit.errors import SequenceLost, UnknownSequence
from litesplit.python.forking import never_free, register_after_fork
from litesplit.python.options import SettingArguments, settings_of, warn_of_fallbacks

if TYPE_CHECKING:
    from litesplit.engine.runtime.runner import SequenceState
    from litesplit.engine.tasks.landmarks.tracking import Tracking
    from litesplit.python.model import Model


class ModelSequence:
    """What `Model.sequence` gives. A step that fails leaves the state as it was, or else the next one raises."""

    def __init__(self, model: "Model") -> None:
        self._model = model
        # Both are None before the first step.
        self._state: SequenceState | None = None
        self._tracking: Tracking | None = None
        # Those of the first step, since a sequence keeps its target and precision.
        self._options: RunOptions | None = None
        self._is_lost = self._is_closed = False
        register_after_fork(self)

    def _after_fork(self) -> None:
        # State that is no array lies inside one of the parent's interpreters.
        if self._state and not all(isinstance(value, np.ndarray) for value in (self._state.values or {}).values()):
            never_free(self._state)
            self._is_lost = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, inputs: Mapping[str, Any] | Any, signature: str | None = None) -> dict[str, Any]:
        """One step, of one sample. All signatures share the state."""
        from litesplit.engine.runtime.runner import SequenceState

        with self._model._lock:
            self._check_open()
            options = self._options or self._model._options_to_run(inputs)
            result = self._model._run(inputs, signature, options, self._state or SequenceState())
            self._state = result.state
            self._options = options
        return result.outputs

    def predict(self, frame: Any, timestamp: float | None = None, **settings: Unpack[SettingArguments]) -> Predictions:
        """A bundle's landmarks in the next frame of a live stream, tracked from the last.

        The `timestamp` is in seconds, and by default a thirtieth after the last frame's.
        """
        with self._model._lock:
            self._check_open()
            found, self._tracking = self._model._track(frame, self._tracking, timestamp, settings_of(settings))
        warn_of_fallbacks(found.partitions, stacklevel=2)
        return found

    def _check_open(self) -> None:
        if self._is_closed:
            raise UnknownSequence("The sequence has ended: begin another with model.sequence().")
        if self._is_lost:
            raise SequenceLost("This model's state cannot follow a fork: begin the sequence in the child.")

    def close(self) -> None:
        self._is_closed = True
        self._state = self._tracking = None
