"""Split a TFLite model between a GPU and the CPU, explain the split, and run it.

The names in `__all__` are public. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from litesplit.errors import FallbackWarning
from litesplit.errors import LitesplitError as Error

if TYPE_CHECKING:
    from ai_edge_litert.interpreter import OpResolverType, load_delegate

    from litesplit.engine.results.encoding import to_json
    from litesplit.engine.results.mobile import Fixed, FixReport, Verification
    from litesplit.engine.results.partitions import Advice, Report
    from litesplit.engine.results.runs import Comparison, PartitionRun, SignatureInfo, TensorInfo
    from litesplit.engine.tasks.predictions import (
        Category,
        Detection,
        Keypoint,
        ModelMetadata,
        Prediction,
        Predictions,
        Share,
        TaskInfo,
    )
    from litesplit.python.bundle import Bundle
    from litesplit.python.interpreter import Interpreter
    from litesplit.python.model import Model, load
    from litesplit.python.sequence import ModelSequence

__version__ = "0.3.0"
__all__ = [
    "Advice",
    "Bundle",
    "Category",
    "Comparison",
    "Detection",
    "Error",
    "FallbackWarning",
    "FixReport",
    "Fixed",
    "Interpreter",
    "Keypoint",
    "Model",
    "ModelMetadata",
    "ModelSequence",
    "OpResolverType",
    "PartitionRun",
    "Prediction",
    "Predictions",
    "Report",
    "Share",
    "SignatureInfo",
    "TaskInfo",
    "TensorInfo",
    "Verification",
    "load",
    "load_delegate",
    "to_json",
]

# A name comes from the first of these that has it, on first use, so that importing the package costs next to nothing.
_MODULES = (
    "litesplit.python.interpreter",
    "litesplit.python.model",
    "litesplit.engine.results.encoding",
    "litesplit.engine.results.mobile",
    "litesplit.engine.results.partitions",
    "litesplit.engine.results.runs",
    "litesplit.engine.tasks.predictions",
    "ai_edge_litert.interpreter",
    "litesplit.python.bundle",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return next(getattr(module, name) for module in map(import_module, _MODULES) if hasattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
