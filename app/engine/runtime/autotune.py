"""The target `auto`: time the plans that could win on this device, and keep the fastest that agrees with LiteRT."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import sqrt

from cachetools import LRUCache

from litesplit.engine.litert.kernel_sets import is_integer_op
from litesplit.engine.options import Precision, TargetName, TargetOptions
from litesplit.engine.partition.constants import constant_nodes
from litesplit.engine.partition.cost import model_cost, total
from litesplit.engine.partition.verdicts import DelegateCheck
from litesplit.engine.results.runs import TimedPlan, Timing
from litesplit.engine.runtime.backends.executable import Executable, Row, complete
from litesplit.engine.runtime.backends.loaded_model import LoadedModel
from litesplit.engine.runtime.backends.targets import plan_for
from litesplit.engine.runtime.backends.torch.device import CACHED_GRAPHS
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.runtime.ops.context import Refused
from litesplit.engine.tensors.measuring import median_seconds, relative_error
from litesplit.engine.tensors.tolerances import GROSS_ERROR, INTEGER_SPREAD, QUANTIZED_TOLERANCE, TOLERANCES
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import Signature, TfliteModel
from litesplit.errors import ExecutionFault, TorchFailed

log = logging.getLogger(__name__)
LITERT = "all on LiteRT"
# A partition with less than this share of the work may cost more to reach than it saves.
_SMALL_SHARES = (0.01, 0.1, 0.5)
# Noise must not move a model off LiteRT.
_MARGIN = 0.9
_SECONDS_EACH = 0.06
# A GPU gains most on a batch, so there a plan is also timed on one, unless a single sample takes longer than this.
BATCH_ROWS, _LONGEST_BATCHED_SECONDS = 32, 0.02


def conditions(
    loaded: LoadedModel, key: str, target_options: TargetOptions, precision: Precision
) -> tuple[object, ...]:
    """All that a timing depends on, apart from the model and the libraries' versions."""
    device = loaded.device
    verdicts = loaded.support.of_graph(loaded.signatures[key].subgraph)
    refused = tuple(position for position, verdict in enumerate(verdicts) if verdict)
    common = device.description, loaded.threads, key, tuple(target_options), precision.value, refused
    return (*common, BATCH_ROWS, device.kernels is not None) if device.graph_api or device.kernels else common


def candidates(model: TfliteModel, subgraph: int, target_options: TargetOptions) -> dict[str, list[int]]:
    """The nodes that each distinct plan delegates."""
    split = plan_for(model, target_options._replace(target=TargetName.TORCH)).splits[subgraph]
    work = model_cost(model, DelegateCheck())[subgraph].work
    folded = constant_nodes(model.graphs[subgraph])
    plans: dict[tuple[int, ...], str] = {(): LITERT}
    plans.setdefault(tuple(split.claimed), "all on torch")
    for share in _SMALL_SHARES:
        kept = [part for part in split.partitions if part.delegated and total(work, part.nodes) >= share * sum(work)]
        if computing := {node for part in kept for node in part.nodes} - folded:
            claimed = tuple(node for node in split.claimed if node in computing or node in folded)
            plans.setdefault(claimed, f"partitions with under {share:.0%} of the work on LiteRT")
    return {name: list(claimed) for claimed, name in plans.items()}


def tune(
    loaded: LoadedModel, key: str, target_options: TargetOptions, precision: Precision, sample: Mapping[str, Array]
) -> Timing:
    """Time each plan, strictly so that none wins through LiteRT's answer. Raises if LiteRT fails on the sample."""
    # A model and a cache of graphs of its own, so that the losers' weights go with them.
    device = replace(loaded.device, compiler=None, graphs=LRUCache(CACHED_GRAPHS))
    trial = LoadedModel(loaded.file, device, loaded.threads)
    signature = trial.signatures[key]
    row = trial.row(key, sample)
    has_gpu = trial.device.graph_api is not None
    plans = candidates(loaded.file, signature.subgraph, target_options)
    executables = {name: trial.assemble(signature, claimed, precision, strict=True) for name, claimed in plans.items()}
    runs = {name: partial(executable.run_one, row) for name, executable in executables.items()}

    answers = {LITERT: runs[LITERT]()}
    problems: dict[str, str] = {}
    bugs = set()
    for name, run in runs.items():
        try:
            *_, answers[name] = (run() for _ in range(RUNS_BEFORE_CAPTURE if has_gpu else 1))
        except (ExecutionFault, TorchFailed) as fault:
            problems[name] = str(fault)
            if isinstance(fault, TorchFailed) and not isinstance(fault.__cause__, Refused):
                log.error("The target auto leaves out the plan %r, for a bug in litesplit", name, exc_info=fault)
                bugs.add(name)
    differing = _disagreements(trial, signature, row, answers, precision)
    problems |= {name: str(disagreement) for name, disagreement in differing.items()}
    gross = [name for name, disagreement in differing.items() if disagreement.error > GROSS_ERROR]
    for name in gross:
        log.warning("The target auto leaves out the plan %r. %s", name, problems[name])
    sound = [name for name in runs if name not in problems] or [LITERT]
    seconds = dict(zip(sound, median_seconds([runs[name] for name in sound], _SECONDS_EACH), strict=True))
    # LiteRT runs a batch row by row.
    batched = dict(seconds)
    for name in sound if has_gpu else ():
        if name != LITERT and seconds[name] < _LONGEST_BATCHED_SECONDS:
            batched[name] = _seconds_per_row(executables[name], row)
    # By the geometric mean, since a server's batches may have any size.
    best = min(sound, key=lambda name: sqrt(seconds[name] * batched[name]) * (_MARGIN if name == LITERT else 1))

    def candidate(name: str) -> TimedPlan:
        ms, batched_ms = (round(1000 * times[name], 4) if name in times else None for times in (seconds, batched))
        return TimedPlan(
            name=name,
            delegated_nodes=len(plans[name]),
            ms=ms,
            chosen=name == best,
            problem=problems.get(name),
            batched_ms=batched_ms if has_gpu else None,
            torch_failed=name in bugs,
            differs_grossly=name in gross,
        )

    return _timing(loaded, key, precision, plans[best], tuple(map(candidate, plans)))


def check(timing: Timing, strict: bool) -> None:
    """Raise `TorchFailed` for a strict caller if torch failed on one of the timed plans."""
    if strict and timing.torch_failure:
        raise TorchFailed(timing.torch_failure)


def untimed(loaded: LoadedModel, key: str, precision: Precision, fault: ExecutionFault) -> Timing:
    """The timing of a model on whose random sample LiteRT itself fails. It stays on LiteRT."""
    problem = f"Nothing was timed, as a random input failed, so a real request will decide. {fault}"
    return _timing(
        loaded, key, precision, [], [TimedPlan(LITERT, delegated_nodes=0, ms=None, chosen=True, problem=problem)]
    )


@dataclass(frozen=True, slots=True)
class _Disagreement:
    error: float
    limit: float
    standard: str

    def __str__(self) -> str:
        return f"Its answer differs from {self.standard} by {self.error:.2g}, where {self.limit:.2g} is allowed."


def _disagreements(
    loaded: LoadedModel, signature: Signature, row: Row, answers: Mapping[str, Row], precision: Precision
) -> dict[str, _Disagreement]:
    """The plans whose answers are too far from LiteRT's, or from its reference kernels' where torch bears those out."""

    def errors_against(wanted: Row) -> dict[str, float]:
        outputs = signature.outputs.values()
        return {
            name: max((relative_error(got.values[t], wanted.values[t]) for t in outputs), default=0)
            for name, got in answers.items()
        }

    errors = errors_against(answers[LITERT])
    standard = "LiteRT's"
    limit = usual = QUANTIZED_TOLERANCE if _has_quantized_tensors(loaded.file) else TOLERANCES[precision].litert
    has_integers = any(is_integer_op(node, graph) for graph in loaded.file.graphs for node in graph.nodes)
    # The reference kernels are slow, so they are asked only where their answer can change the outcome.
    worst = max(errors.values())
    if worst > (limit if has_integers else GROSS_ERROR) and (reference := _reference(loaded, signature, row)):
        by_reference = errors_against(reference)
        if has_integers:
            limit = max(usual, min(2 * by_reference[LITERT], INTEGER_SPREAD))
        if any(errors[name] > max(limit, GROSS_ERROR) and by_reference[name] <= usual for name in answers):
            errors, limit, standard = by_reference, usual, "that of LiteRT's reference kernels, which torch shares,"
    return {name: _Disagreement(error, limit, standard) for name, error in errors.items() if error > limit}


def _reference(loaded: LoadedModel, signature: Signature, row: Row) -> Row | None:
    oracle = LoadedModel(loaded.file, loaded.device, loaded.threads, floats_on_reference=True)
    try:
        return oracle.assemble(signature, (), Precision.EXACT).run_one(row)
    except ExecutionFault as fault:
        log.warning("LiteRT's reference kernels cannot settle which plan of the target auto is right: %s", fault)
        return None


def _seconds_per_row(executable: Executable, row: Row) -> float:
    def run() -> None:
        complete(executable.run([Row(dict(row.values)) for _ in range(BATCH_ROWS)]))

    for _ in range(RUNS_BEFORE_CAPTURE):
        run()
    return median_seconds([run], _SECONDS_EACH)[0] / BATCH_ROWS


def _timing(
    loaded: LoadedModel, key: str, precision: Precision, claimed: Sequence[int], tried: Sequence[TimedPlan]
) -> Timing:
    return Timing(
        signature=key,
        subgraph=loaded.signatures[key].subgraph,
        precision=precision,
        device=loaded.device.description,
        ops_to_replace=tuple(claimed),
        candidates=tuple(tried),
    )


def _has_quantized_tensors(model: TfliteModel) -> bool:
    return any(tensor.quantization or tensor.blocks for graph in model.graphs for tensor in graph.tensors)
