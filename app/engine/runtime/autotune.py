"""The target `auto`: time the plans that could win on this device, and keep the fastest that agrees with LiteRT."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import sqrt

from cachetools import LRUCache

from litesplit.engine.litert.kernel_sets import is_integer_op
from litesplit.engine.options import Precision, TargetName, TargetOptions
from litesplit.engine.partition.constants import constant_nodes
from litesplit.engine.partition.cost import model_cost, total
from litesplit.engine.partition.verdicts import DelegateCheck
from litesplit.engine.results.runs import TimedPlan, Timing
from litesplit.engine.runtime.backends.batch import Batch
from litesplit.engine.runtime.backends.executable import Executable, complete
from litesplit.engine.runtime.backends.loaded_model import LoadedModel
from litesplit.engine.runtime.backends.targets import plan_for
from litesplit.engine.runtime.backends.torch.device import CACHED_GRAPHS
from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.runtime.ops.context import Refused
from litesplit.engine.runtime.ops.families.suppression import SUPPRESSIONS
from litesplit.engine.tensors.measuring import relative_error, run_times
from litesplit.engine.tensors.tolerances import GROSS_ERROR, INTEGER_SPREAD, QUANTIZED_TOLERANCE, TOLERANCES
from litesplit.engine.tflite.custom_operators import DETECTION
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
    single = Batch.of_sample({signature.inputs[name]: array for name, array in sample.items()})
    has_gpu = trial.device.graph_api is not None
    plans = candidates(loaded.file, signature.subgraph, target_options)
    executables = {name: trial.assemble(signature, claimed, precision, strict=True) for name, claimed in plans.items()}
    runs = {name: partial(executable.run_one, single) for name, executable in executables.items()}

    answers = {LITERT: runs[LITERT]()}
    tried = {
        name: TimedPlan(name, delegated_nodes=len(claimed), ms=None, chosen=False, problem=None)
        for name, claimed in plans.items()
    }
    for name, run in runs.items():
        try:
            *_, answers[name] = (run() for _ in range(RUNS_BEFORE_CAPTURE if has_gpu else 1))
        except (ExecutionFault, TorchFailed) as fault:
            is_bug = isinstance(fault, TorchFailed) and not isinstance(fault.__cause__, Refused)
            tried[name] = replace(tried[name], problem=str(fault), torch_failed=is_bug)
            if is_bug:
                log.error("The target auto leaves out the plan %r, for a bug in litesplit", name, exc_info=fault)
    for name, error, problem in _disagreements(trial, signature, single, answers, precision):
        is_gross = error > GROSS_ERROR and not _may_reorder_boxes(loaded.file, precision)
        tried[name] = replace(tried[name], problem=problem, differs_grossly=is_gross)
        if is_gross:
            log.warning("The target auto leaves out the plan %r. %s", name, problem)
    sound = [name for name, plan in tried.items() if plan.problem is None] or [LITERT]
    # The fastest run, since one library's threads go on spinning into the first runs of the other's turn.
    seconds = dict(zip(sound, map(min, run_times([runs[name] for name in sound], _SECONDS_EACH)), strict=True))
    # LiteRT runs a batch row by row.
    batched = dict(seconds)
    for name in sound if has_gpu else ():
        if name != LITERT and seconds[name] < _LONGEST_BATCHED_SECONDS:
            batched[name] = _seconds_per_row(executables[name], single)
    # By the geometric mean, since a server's batches may have any size.
    best = min(sound, key=lambda name: sqrt(seconds[name] * batched[name]) * (_MARGIN if name == LITERT else 1))
    for name in sound:
        ms, batched_ms = (round(1000 * times[name], 4) for times in (seconds, batched))
        tried[name] = replace(tried[name], ms=ms, batched_ms=batched_ms if has_gpu else None, chosen=name == best)
    return _timing(loaded, key, precision, plans[best], tuple(tried.values()))


def untimed(loaded: LoadedModel, key: str, precision: Precision, fault: ExecutionFault) -> Timing:
    """The timing of a model on whose random sample LiteRT itself fails. It stays on LiteRT."""
    problem = f"Nothing was timed, as a random input failed, so a real request will decide. {fault}"
    plan = TimedPlan(LITERT, delegated_nodes=0, ms=None, chosen=True, problem=problem)
    return _timing(loaded, key, precision, [], [plan])


def _disagreements(
    loaded: LoadedModel, signature: Signature, single: Batch, answers: Mapping[str, Batch], precision: Precision
) -> Iterator[tuple[str, float, str]]:
    """The name, error and problem of each plan that is too far from LiteRT, or from its reference kernels.

    Those are the standard where torch bears them out.
    """

    def errors_against(wanted: Batch) -> dict[str, float]:
        outputs = signature.outputs.values()
        return {
            name: max((relative_error(got.values[t], wanted.values[t]) for t in outputs), default=0)
            for name, got in answers.items()
        }

    errors = errors_against(answers[LITERT])
    standard = "LiteRT's"
    limit = usual = QUANTIZED_TOLERANCE if _is_quantized(loaded.file) else TOLERANCES[precision].litert
    has_integers = any(is_integer_op(node, graph) for graph in loaded.file.graphs for node in graph.nodes)
    # The reference kernels are slow, so they are asked only where their answer can change the outcome.
    is_in_doubt = max(errors.values()) > (limit if has_integers else GROSS_ERROR)
    if loaded.device.graph_api is None and _may_reorder_boxes(loaded.file, precision):
        # Their siding with torch would be chance, and would take the model off LiteRT's far faster integer kernels.
        is_in_doubt = False
    if is_in_doubt and (reference := _reference(loaded, signature, single)):
        by_reference = errors_against(reference)
        if has_integers:
            limit = max(usual, min(2 * by_reference[LITERT], INTEGER_SPREAD))
        if any(errors[name] > max(limit, GROSS_ERROR) and by_reference[name] <= usual for name in answers):
            errors, limit, standard = by_reference, usual, "that of LiteRT's reference kernels, which torch shares,"
    for name, error in errors.items():
        if error > limit:
            yield name, error, f"Its answer differs from {standard} by {error:.2g}, where {limit:.2g} is allowed."


def _is_quantized(model: TfliteModel) -> bool:
    return any(tensor.quantization or tensor.blocks for graph in model.graphs for tensor in graph.tensors)


def _may_reorder_boxes(model: TfliteModel, precision: Precision) -> bool:
    """Whether one code of a score can swap whole boxes in the outputs, so that two right answers lie far apart."""
    picks_boxes = any(node.op in (DETECTION, *SUPPRESSIONS) for graph in model.graphs for node in graph.nodes)
    return picks_boxes and precision is not Precision.EXACT and _is_quantized(model)


def _reference(loaded: LoadedModel, signature: Signature, single: Batch) -> Batch | None:
    oracle = LoadedModel(loaded.file, loaded.device, loaded.threads, floats_on_reference=True)
    try:
        return oracle.assemble(signature, (), Precision.EXACT).run_one(single)
    except ExecutionFault as fault:
        log.warning("LiteRT's reference kernels cannot settle which plan of the target auto is right: %s", fault)
        return None


def _seconds_per_row(executable: Executable, single: Batch) -> float:
    def run() -> None:
        complete(executable.run([Batch.of_sample(single.sample(), BATCH_ROWS)]))

    for _ in range(RUNS_BEFORE_CAPTURE):
        run()
    return min(run_times([run], _SECONDS_EACH)[0]) / BATCH_ROWS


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
