"""How much memory a torch function holds at once, temporaries included, measured alike on every device."""

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode


class PeakMemory(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak_bytes = 0
        self._live: list[tuple[StorageWeakRef, int]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Guarding against the compiler would import it, which takes seconds."""
        return False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not (function.is_view or function._schema.is_mutable):
            live = dict(entry for entry in self._live if not entry[0].expired())
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if isinstance(tensor, torch.Tensor):
                    live[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
            self._live = list(live.items())
            self.peak_bytes = max(self.peak_bytes, sum(live.values()))
        return result
