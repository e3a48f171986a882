"""Hold the target `ml-drift` against LiteRT's real accelerator, on generated graphs.

Run `python -m tools.drift.compare` after each upgrade of ai-edge-litert. It prints every difference, and exits with 1
if there is one. It needs Linux and a Vulkan driver.
"""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Annotated

import typer

from litesplit.engine.analysis import ModelAnalysis
from litesplit.engine.mobile.verify.accelerator.process import Accelerator
from litesplit.engine.options import TargetName, TargetOptions
from litesplit.engine.results.partitions import Report
from tools.drift.graphs import Case, generate, sweep
from tools.drift.recipes import RECIPES

_BUILD_SECONDS = 15
_EXCLUDE = "LITERT_GPU_DEBUG_EXCLUDE_NODES"
_REASONS = re.compile(r"not supported by GPU delegate:\n(.*?)\n[^\n]*operations will run", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Comparison:
    # What the accelerator did, in a word or two.
    kind: str
    difference: str | None = None


def compare(case: Case, accelerator: Accelerator, build: bool = False) -> Comparison:
    """Whether the report names the nodes that the accelerator claims and, with `build`, whether those compile."""
    report = ModelAnalysis(case.model).report(TargetOptions(TargetName.ML_DRIFT))
    most = max(len(graph.nodes) for graph in case.model.graphs)
    asked = accelerator.run(case.content, variables={_EXCLUDE: ",".join(map(str, range(most)))})
    rounds = asked.log.split(f"{_EXCLUDE} set to")[1:]
    if not rounds:
        if str(asked.problem).startswith("it crashed"):
            return Comparison("crashed when asked", "it crashes when asked" if build and not _failure(report) else None)
        missed = report.summary.delegate_applies
        return Comparison("refused", f"it refuses the model: {asked.problem}" if missed else None)
    claimed = sorted(map(int, re.findall(r"Excluding node (\d+)", rounds[0])))
    kind = "none claimed" if not claimed else "whole" if len(claimed) == len(case.model.graphs[0].nodes) else "split"
    if not report.summary.delegate_applies:
        return Comparison(kind, f"it takes the model, but we say: {report.warnings[0].message}")
    if claimed != (predicted := sorted(report.subgraphs[0].ops_to_replace)):
        ours = [node.reason for node in report.subgraphs[0].nodes if not node.supported and node.index in claimed]
        theirs = _REASONS.findall(asked.log)[:1]
        return Comparison(kind, f"it claims {claimed}, not {predicted}. Its reasons: {theirs}. Ours: {ours}")
    return _compare_build(case, accelerator, report, kind) if build and claimed else Comparison(kind)


def _failure(report: Report) -> str | None:
    return next((warning.message for warning in report.warnings if warning.code == "fails_to_build"), None)


def _compare_build(case: Case, accelerator: Accelerator, report: Report, kind: str) -> Comparison:
    built = accelerator.run(case.content, seconds=_BUILD_SECONDS)
    if str(built.problem).startswith("it crashed"):
        # An earlier model may have damaged the process, so a new one is asked.
        built = accelerator.run(case.content, seconds=_BUILD_SECONDS)
    predicted = _failure(report)
    if built.compiles:
        return Comparison(kind, predicted and f"it builds, but we say: {predicted}")
    return Comparison("failed to build", None if predicted else f"it fails to build: {built.problem}")


def main(
    first: Annotated[int, typer.Option(help="The first seed.")] = 0,
    count: Annotated[int, typer.Option(help="How many graphs to try.")] = 1000,
    op: Annotated[list[str] | None, typer.Option(help="Use only these operators.")] = None,
    plain: Annotated[bool, typer.Option(help="Keep to what converters usually write.")] = False,
    every: Annotated[bool, typer.Option(help="Try each version, type and rank of each operator in turn.")] = False,
    each: Annotated[bool, typer.Option(help="Try --count graphs of each operator alone.")] = False,
    build: Annotated[bool, typer.Option(help="Also compile what is claimed, which is slower.")] = False,
) -> None:
    kinds: Counter[str] = Counter()
    differences = 0
    with Accelerator() as accelerator:
        mixes = [[name] for name in op or RECIPES] if each else [op or []]
        drawn = (generate(seed, mix, plain=plain) for mix in mixes for seed in range(first, first + count))
        for case in sweep(first, op or ()) if every else drawn:
            result = compare(case, accelerator, build)
            kinds[result.kind] += 1
            if result.difference:
                differences += 1
                print(f"seed {case.seed}: {result.difference}\n{case}\n", flush=True)
    print(f"{differences} of {kinds.total()} graphs differ. The accelerator: {dict(kinds.most_common())}")
    raise typer.Exit(1 if differences else 0)


if __name__ == "__main__":
    typer.run(main)
