"""A kernel with the elementwise nodes that follow it, while launches are planned."""

from dataclasses import dataclass, field

from litesplit.engine.runtime.kernels.epilogue import Broadcast, Function
from litesplit.engine.runtime.kernels.spec import KernelSpec
from litesplit.engine.runtime.kernels.vectors import Copy
from litesplit.engine.tflite.graph import Node

# Each step's operands take registers.
_MAX_LINKS = 8


@dataclass(frozen=True, slots=True)
class EpilogueLink:
    """A step of an epilogue, with the slots of its tensors."""

    function: Function
    # The running value before and after it. A kernel's own activation has one slot for both.
    source: int
    result: int
    other: int | None = None
    broadcast: Broadcast | None = None
    is_swapped: bool = False
    table: int | None = None


@dataclass(eq=False)
class Chain:
    kernel: KernelSpec
    tensors: tuple[int, ...]
    result: int
    nodes: list[Node]
    links: list[EpilogueLink] = field(default_factory=list)

    def can_append(self, function: Function) -> bool:
        """Whether the function may join the epilogue. One that magnifies errors must not follow an inexact step."""
        is_exact = self.kernel.is_exact and all(link.function.is_exact for link in self.links)
        return len(self.links) < _MAX_LINKS and (is_exact or not function.magnifies_errors)

    @property
    def is_worthwhile(self) -> bool:
        """False for a chain of float elementwise nodes alone, where torch's own kernels are as fast."""
        return not isinstance(self.kernel, Copy) or any(link.function.is_quantized for link in self.links)
