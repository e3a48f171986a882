"""A stage as one function for `torch.compile`, in a form that another process can compile without the weights."""

import hashlib
import runpy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch.nn import functional

from litesplit.engine.options import Precision
from litesplit.engine.runtime.backends.torch import cuda
from litesplit.engine.runtime.backends.torch.tiers.cuda_graph import StageFunction
from litesplit.engine.runtime.backends.torch.tracing.recording import Stage

_PRELUDE = """from math import inf, nan
import torch
from torch import device
import litesplit.engine.runtime.kernels.launch
import litesplit.engine.runtime.ops.routines.linear
import litesplit.engine.runtime.passes.fusion.attention
"""
# Without these, fused kernels round differently from eager ones, and an integer cast from a float can be off by one.
_EAGER_ROUNDING = ("emulate_precision_casts", "emulate_divison_rounding", "eager_numerics.division_rounding")


class Argument(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def zeros(self) -> torch.Tensor:
        blank = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        blank.as_strided((blank.untyped_storage().nbytes() // blank.itemsize,), (1,)).zero_()
        return blank


@dataclass(frozen=True)
class CompileJob:
    """All that the compiled code depends on."""

    # Calls into ATen, with numbers for arguments. No text of the model's gets here.
    source: str
    arguments: tuple[Argument, ...]
    precision: Precision
    threads: int
    hardware: str

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(f"{torch.__version__} {self!r}".encode()).hexdigest()


class CompilingFailed(Exception):
    pass


class Compiler(Protocol):
    def poll(self, job: CompileJob) -> Path | None:
        """The compiled function's file, or None while it is being made. May raise `CompilingFailed`."""


def export(
    stage: Stage, inputs: Sequence[torch.Tensor], precision: Precision, hardware: str
) -> tuple[CompileJob, list[torch.Tensor]]:
    """The mapped stage, unrolled into a function of its constants and then its inputs. Also gives those constants."""
    from torch.fx.experimental.proxy_tensor import make_fx

    decompositions: dict[Any, Any] = {torch.ops.aten.convolution.default: depthwise_as_sums} if inputs[0].is_cpu else {}
    module = make_fx(lambda tensors: stage.mapped(len(tensors[0]), *tensors), decompositions)(list(inputs))
    graph = torch.fx.Graph()
    constants: list[torch.Tensor] = []
    copies: dict[torch.fx.Node, torch.fx.Node] = {}
    for node in module.graph.find_nodes(op="get_attr"):
        copies[node] = graph.placeholder(f"constant_{len(constants)}")
        constants.append(getattr(module, node.target))
    graph.output(graph.graph_copy(module.graph, copies))
    source = _PRELUDE + graph.python_code("self").src.replace("(self, ", "(", 1)
    arguments = tuple(
        Argument(shape=tuple(x.shape), strides=x.stride(), dtype=x.dtype, device=x.device)
        for x in (*constants, *inputs)
    )
    return CompileJob(
        source=source, arguments=arguments, precision=precision, threads=torch.get_num_threads(), hardware=hardware
    ), constants


def example_arguments(job: CompileJob, source_file: Path) -> tuple[Callable[..., Any], tuple[torch.Tensor, ...]]:
    source_file.write_text(job.source)
    return runpy.run_path(str(source_file))["forward"], tuple(argument.zeros() for argument in job.arguments)


def compile_to(job: CompileJob, path: Path) -> None:
    """Compile the job into that file. This process must give torch as many threads as the job names."""
    from torch._inductor import list_options

    device = job.arguments[-1].device
    is_exact = job.precision is Precision.EXACT
    options: dict[str, Any] = dict.fromkeys(set(_EAGER_ROUNDING) & set(list_options()), True) if is_exact else {}
    # torch 2.11 has this off, and then lacks `aot_compile`.
    torch._dynamo.config.enable_aot_compile = True
    with cuda.settings(device, not is_exact) if device.type == "cuda" else nullcontext():
        function, arguments = example_arguments(job, path.with_suffix(".py"))
        compiled: Any = torch.compile(function, fullgraph=True, dynamic=False, options=options)
        ahead_of_time = compiled.aot_compile((arguments, {}))
        if device.type == "cuda" and "litesplit.launch" not in job.source:
            # Running it tunes its kernels, and leaves their choice in the cache. A CPU would trap on a divisor of zero,
            # and only the process that serves knows our own kernels by their keys.
            ahead_of_time(*arguments)
        ahead_of_time.save_compiled_function(str(path))


def load(path: Path, constants: Sequence[torch.Tensor]) -> StageFunction:
    with path.open("rb") as file:
        function: Any = torch.compiler.load_compiled_function(file, f_globals={"torch": torch})
    # The job's key already holds all that its guards would check on each call.
    function.disable_guard_check()
    return partial(function, *constants)


def import_compiler() -> None:
    """Imports torch's compiler, which takes seconds that are better spent before the first request."""
    import torch._dynamo.aot_compile
    import torch._inductor.compile_fx  # noqa: F401


_MAX_SUMMED_TAPS = 9


def _materialized(x: torch.Tensor) -> torch.Tensor:
    """A copy that `as_strided` makes the compiler write out. Otherwise each tap would mask or gather its loads."""
    copy = x.clone(memory_format=torch.contiguous_format)
    return copy.as_strided(copy.shape, copy.stride())


def depthwise_as_sums(
    x: torch.Tensor,
    weights: torch.Tensor,
    bias: torch.Tensor | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    is_transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
) -> Any:
    """A small depthwise `aten.convolution` as a sum over its taps, or `NotImplemented`, which leaves the call as it is.

    A CPU's compiler then fuses it with the steps around it. Through oneDNN, a mobile network spends more on the calls
    than on the arithmetic.
    """
    is_depthwise = x.dim() == 4 and not is_transposed and groups == x.shape[1] == len(weights) > 1
    if not is_depthwise or weights[0].numel() > _MAX_SUMMED_TAPS or x.dtype is not torch.float32:
        return NotImplemented
    # One number stands for both axes.
    (down, across), (step_down, step_across), (gap_down, gap_across) = (
        (pair[0], pair[-1]) for pair in (padding, strides, dilations)
    )
    pixels = _materialized(functional.pad(x.permute(0, 2, 3, 1), (0, 0, across, across, down, down)))
    taps = _materialized(weights[:, 0].permute(1, 2, 0))
    height = pixels.shape[1] - gap_down * (taps.shape[0] - 1)
    width = pixels.shape[2] - gap_across * (taps.shape[1] - 1)
    total = bias
    for row, column in product(*map(range, taps.shape[:2])):
        top, left = row * gap_down, column * gap_across
        term = pixels[:, top : top + height : step_down, left : left + width : step_across] * taps[row, column]
        total = term if total is None else total + term
    assert total is not None
    return total.permute(0, 3, 1, 2)
