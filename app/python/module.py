"""A model's signature as a `torch.nn.Module`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.tflite.graph import Signature
from litesplit.errors import InputMismatch

if TYPE_CHECKING:
    from litesplit.python.model import Model


class ModelModule(torch.nn.Module):
    """A module with no parameters: the file's weights are constants, and gradients flow to the inputs alone."""

    _place: torch.Tensor

    def __init__(self, model: "Model", signature: Signature) -> None:
        super().__init__()
        self._model = model
        self._key = signature.key
        self._input_names = tuple(signature.inputs)
        # `to` moves this empty buffer, and the model follows it. As an integer it is not touched by `half`.
        self.register_buffer("_place", torch.empty(0, dtype=torch.uint8, device=model.device), persistent=False)

    @property
    def last_run(self) -> Sequence[PartitionRun]:
        return self._model.last_run

    def extra_repr(self) -> str:
        options = self._model._options
        precision = options.precision or options.target_options.default_precision
        return f"signature={self._key!r}, target={options.target_options.target}, precision={precision}"

    # A program that compiles the module around this one must not trace into litesplit's own tracer.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, /, *ordered: torch.Tensor, **named: torch.Tensor) -> dict[str, Any]:
        inputs = dict(zip(self._input_names, ordered, strict=False))
        if len(ordered) > len(inputs) or inputs.keys() & named.keys():
            raise InputMismatch(f"The model takes the inputs {list(self._input_names)}: give each once.")
        self._model = self._model._on(self._place.device)
        return self._model._run(inputs | named, self._key, self._model._options).outputs
