"""The target `auto`: time the plans that could win on this device, and keep the fastest that agrees with LiteRT."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import sqrt
from typing import Any

from litesplit.engine.backends.batch_row import Row, complete
from litesplit.engine.backends.executable import Executable
from litesplit.engine.backends.loaded_model import LoadedModel
from litesplit.engine.backends.targets import plan_for
from litesplit.engine.backends.torch.device import CACHED_GRAPHS
from litesplit.engine.backends.torch.tiers.tiered_trace import RUNS_BEFORE_CAPTURE
from litesplit.engine.dtypes import Array
from litesplit.engine.graph import Model
from litesplit.engine.lru import Lru
from litesplit.engine.measuring import median_seconds, random_sample, relative_error
from litesplit.engine.partition.constants import constant_nodes
from litesplit.engine.partition.cost import model_cost, total
from litesplit.engine.partition.delegate_check import DelegateCheck
from litesplit.engine.precision import Precision
from litesplit.engine.requests import Choice, TargetName
from litesplit.errors import ExecutionFault

Tuned = dict[str, Any]
LITERT = "all on LiteRT"
# A partition with less than this share of the work is an island that may cost more to reach than it saves.
_ISLAND_SHARES = (0.01, 0.1, 0.5)
# Noise must not move a model off LiteRT.
_MARGIN = 0.9
_SECONDS_EACH = 0.06
# A GPU gains most on a batch, so there a plan is also timed on one, unless a single sample takes longer than this.
BATCH_ROWS, _LONGEST_BATCHED_SECONDS = 32, 0.02
_TOLERANCE = {Precision.EXACT: 1e-4, Precision.FAST: 5e-3, Precision.FP16: 5e-2}
# Dynamic-range kernels round their inputs to 8 bits, and torch does not.
_QUANTIZED_TOLERANCE = 5e-2


def candidates(model: Model, subgraph: int, choice: Choice) -> dict[str, list[int]]:
    """The nodes that each distinct plan delegates."""
    split = plan_for(model, choice._replace(target=TargetName.TORCH)).splits[subgraph]
    work, folded = model_cost(model, DelegateCheck())[subgraph].work, constant_nodes(model.graphs[subgraph])
    plans: dict[tuple[int, ...], str] = {(): LITERT}
    plans.setdefault(tuple(split.claimed), "all on torch")
    for share in _ISLAND_SHARES:
        kept = [part for part in split.partitions if part.delegated and total(work, part.nodes) >= share * sum(work)]
        if computing := {node for part in kept for node in part.nodes} - folded:
            claimed = tuple(node for node in split.claimed if node in computing or node in folded)
            plans.setdefault(claimed, f"partitions with under {share:.0%} of the work on LiteRT")
    return {name: list(claimed) for claimed, name in plans.items()}


def tune(
    loaded: LoadedModel, key: str, choice: Choice, precision: Precision, sample: Mapping[str, Array] | None = None
) -> Tuned:
    """Raises if LiteRT itself fails on the sample."""
    # A model and a cache of graphs of its own, so that the losers' weights go with them.
    trial = LoadedModel(loaded.file, replace(loaded.device, compiler=None, graphs=Lru(CACHED_GRAPHS)), loaded.threads)
    signature = trial.signatures[key]
    row = trial.row(key, random_sample(loaded.file, signature) if sample is None else sample)
    plans = candidates(loaded.file, signature.subgraph, choice)
    executables = {name: trial.assemble(signature, claimed, precision) for name, claimed in plans.items()}
    runs = {name: partial(executable.run_one, row) for name, executable in executables.items()}

    def error(got: Row, wanted: Row) -> float:
        return max((relative_error(got.values[t], wanted.values[t]) for t in signature.outputs.values()), default=0)

    wanted, limit, problems = runs[LITERT](), _TOLERANCE[precision], {}
    for name, run in runs.items():
        try:
            *_, got = (run() for _ in range(RUNS_BEFORE_CAPTURE if trial.device.graph_api else 1))
        except ExecutionFault as fault:
            problems[name] = str(fault)
            continue
        if error(got, wanted) > limit and _has_quantized_tensors(loaded.file):
            # On deep integer models LiteRT's own two kernel sets lie far apart.
            reference = trial.assemble(signature, (), Precision.EXACT).run_one(row)
            limit = max(_QUANTIZED_TOLERANCE, 2 * error(wanted, reference))
        if error(got, wanted) > limit:
            problems[name] = (
                f"Its answer differs from LiteRT's by {error(got, wanted):.2g}, where {limit:.2g} is allowed."
            )
    sound = [name for name in runs if name not in problems or name == LITERT]
    seconds = dict(zip(sound, median_seconds([runs[name] for name in sound], _SECONDS_EACH), strict=True))
    # LiteRT runs a batch row by row.
    batched = dict(seconds)
    for name in sound if trial.device.graph_api else ():
        if name != LITERT and seconds[name] < _LONGEST_BATCHED_SECONDS:
            batched[name] = _seconds_a_row(executables[name], row)
    # By the geometric mean, since a server's batches may have any size.
    best = min(sound, key=lambda name: sqrt(seconds[name] * batched[name]) * (_MARGIN if name == LITERT else 1))
    listed = [
        {
            "name": name,
            "delegated_nodes": len(claimed),
            "ms": round(1000 * seconds[name], 4) if name in seconds else None,
            "batched_ms": round(1000 * batched[name], 4) if name in batched and trial.device.graph_api else None,
            "chosen": name == best,
            "problem": problems.get(name),
        }
        for name, claimed in plans.items()
    ]
    return _result(loaded, key, precision, plans[best], listed)


def _seconds_a_row(executable: Executable, row: Row) -> float:
    def run() -> None:
        complete(executable.run([Row(dict(row.values)) for _ in range(BATCH_ROWS)]))

    for _ in range(RUNS_BEFORE_CAPTURE):
        run()
    return median_seconds([run], _SECONDS_EACH)[0] / BATCH_ROWS


def _untimed(loaded: LoadedModel, key: str, precision: Precision, fault: ExecutionFault) -> Tuned:
    """Where LiteRT itself fails on the sample, the model stays on it."""
    problem = f"Nothing was timed, as a random input failed, so a real request will decide. {fault}"
    only = {"name": LITERT, "delegated_nodes": 0, "ms": None, "batched_ms": None, "chosen": True, "problem": problem}
    return _result(loaded, key, precision, [], [only])


def tune_each(loaded: LoadedModel, precision: Precision, measure: Callable[[str], Tuned]) -> list[Tuned]:
    timings = []
    for key in loaded.signatures:
        try:
            timings.append(measure(key))
        except ExecutionFault as fault:
            timings.append(_untimed(loaded, key, precision, fault))
    return timings


def _result(loaded: LoadedModel, key: str, precision: Precision, claimed: list[int], listed: list[Tuned]) -> Tuned:
    return {
        "signature": key,
        "subgraph": loaded.signatures[key].subgraph,
        "precision": precision.value,
        "device": loaded.device.description,
        "ops_to_replace": claimed,
        "candidates": listed,
    }


def _has_quantized_tensors(model: Model) -> bool:
    return any(tensor.quantization or tensor.blocks for graph in model.graphs for tensor in graph.tensors)
