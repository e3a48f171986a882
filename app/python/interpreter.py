"""LiteRT's `Interpreter`, with `invoke` and signature runners computed by litesplit."""

import mmap
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ai_edge_litert import interpreter as litert

from litesplit.engine.litert.workarounds import with_channel_scales
from litesplit.engine.options import RunOptions, TargetName
from litesplit.engine.results.runs import PartitionRun
from litesplit.engine.tflite.external_weights import read_model_file
from litesplit.engine.tflite.reader import names_external_buffers
from litesplit.errors import InvalidModel
from litesplit.python.options import RunnerSettings, library_limits, precision_of, target_options_of


class Interpreter(litert.Interpreter):  # type: ignore[misc]
    """Takes LiteRT's arguments, and after them those of `litesplit.load`.

    With no `target`, it is `torch` on a GPU. Without a GPU this is LiteRT's own interpreter, or `auto` if a
    `precision` is given. It is also LiteRT's own for a script that asks for delegates, for the reference kernels or
    for all tensors to be kept.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Any] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: Any = litert.OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        *more: Any,
        target: str | None = None,
        precision: str | None = None,
        device: object = "auto",
        kernels: str = "auto",
        strict: bool = False,
        **named: Any,
    ) -> None:
        if bool(model_path) != bool(model_content) and (repaired := _repaired(model_content or Path(model_path or ""))):
            model_path, model_content = None, repaired
        super().__init__(
            model_path,
            model_content,
            experimental_delegates,
            num_threads,
            experimental_op_resolver_type,
            experimental_preserve_all_tensors,
            *more,
            **named,
        )
        options = RunOptions(None, target_options_of(target or TargetName.TORCH), precision_of(precision))
        settings = RunnerSettings.checked(device, kernels, num_threads or 1, strict)
        asks_for_litert = (
            experimental_delegates
            or experimental_preserve_all_tensors
            or experimental_op_resolver_type is litert.OpResolverType.BUILTIN_REF
        )
        self._has_backend = not asks_for_litert and bool(target or precision or settings.has_gpu)
        if not self._has_backend:
            return
        from litesplit.python.interpreter_backend import InterpreterBackend

        options = options if target else settings.with_default_target(options)
        content = model_content or Path(model_path or "").read_bytes()
        self._interpreter: Any = InterpreterBackend(
            native=self._interpreter, content=bytes(content), settings=settings, options=options
        )

    def _safe_to_run(self) -> bool:
        """Whether no array views the tensors. LiteRT's own count of references would include a traceback's."""
        return not self._interpreter.has_views() if self._has_backend else bool(super()._safe_to_run())

    @property
    def last_run(self) -> Sequence[PartitionRun]:
        """What ran each partition in the latest call. Empty where LiteRT's own interpreter ran it all."""
        return self._interpreter.last_run if self._has_backend else ()


def _repaired(source: Path | bytes) -> bytes | None:
    """The model with its weights inside and its scales repaired, or None if LiteRT can take it as it is."""
    try:
        given = _mapped(source) if isinstance(source, Path) else source
        if not (isinstance(source, Path) and names_external_buffers(given)):
            return None if (repaired := with_channel_scales(given)) is given else repaired
    except (OSError, ValueError, InvalidModel):
        # LiteRT says what is wrong with such a file, as a script expects.
        return None
    return with_channel_scales(read_model_file(source, library_limits()))


def _mapped(path: Path) -> Any:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
