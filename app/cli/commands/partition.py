from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from litesplit.cli import options
from litesplit.cli.options import EXIT_BAD_FILE, EXIT_FAILED, exit_on_error
from litesplit.config import Limits
from litesplit.engine.options import Kernels, PhonePrecision, TargetName, TargetOptions
from litesplit.engine.tasks.settings import Settings
from litesplit.logs import printable

if TYPE_CHECKING:
    from litesplit.engine.results.partitions import Report

_OTHER_PHONE_TARGET = {TargetName.LITERT_GPU: TargetName.ML_DRIFT, TargetName.ML_DRIFT: TargetName.LITERT_GPU}


@options.with_input_flags
def partition(
    model: options.ModelArgument,
    sample: options.SampleArgument = None,
    *,
    target: Annotated[TargetName, typer.Option(help="Whose split to show.")] = TargetName.ML_DRIFT,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report and the advice as JSON.")] = False,
    max_delegated_partitions: Annotated[
        int | None, typer.Option(min=0, help="The delegate's own limit, or 0 for none.", show_default="the target's")
    ] = None,
    allow_quant_ops: Annotated[bool | None, typer.Option(show_default="the target's")] = None,
    opencl: Annotated[bool, typer.Option(help="Whether the phone has OpenCL.")] = True,
    precision: options.PhonePrecisionOption = PhonePrecision.FP16,
    signature: options.SampleSignatureOption = None,
    settings: Settings,
    whole: Annotated[
        bool, typer.Option("--whole", help="Exit with 1 unless the GPU takes every node, and none is known to fail.")
    ] = False,
    fail_under: Annotated[
        float | None,
        typer.Option(min=0, max=100, metavar="PERCENT", help="Exit with 1 if less of the work is delegated."),
    ] = None,
    max_partitions: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Exit with 1 if the supported nodes fall into more partitions."),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            min=0.001, help="Seconds for each step that runs LiteRT.", show_default="60, and 600 to time auto"
        ),
    ] = None,
    device: options.DeviceOption = "auto",
    kernels: options.KernelsOption = Kernels.AUTO,
    threads: options.ThreadsOption = None,
) -> None:
    """Show how a model splits between the GPU and the CPU, and what to change. A bad file exits with 3.

    For ml-drift it also runs the model on the CPU, on INPUT or on random inputs, to find what overflows in fp16.
    """
    from litesplit.cli.local import (
        PREPARE_SECONDS,
        TIMING_SECONDS,
        calls_from_file,
        isolated_timings,
        models_at,
        open_strict_runner,
    )
    from litesplit.cli.views.partition import show
    from litesplit.engine.analysis import ModelAnalysis
    from litesplit.engine.results.encoding import by_member, json_fields, to_json
    from litesplit.engine.tflite.bundles import naming_member

    target_options = TargetOptions(
        target.value, max_delegated_partitions, allow_quant_ops=allow_quant_ops, opencl=opencl
    )
    checks_fp16 = target is TargetName.ML_DRIFT and precision is PhonePrecision.FP16
    if sample and not checks_fp16:
        raise typer.BadParameter("Only ml-drift in fp16 is checked on an input.", param_hint="INPUT")
    with exit_on_error(EXIT_BAD_FILE):
        analyses = {}
        for path, read in models_at(model, sample).items():
            analysis = analyses[path] = ModelAnalysis(read, timeout or PREPARE_SECONDS, checks_fp16=checks_fp16)
            analysis.calls = calls_from_file(read, signature, sample, settings, Limits.from_environment()) or ()
            # LiteRT is asked in a fork, which must come before the target `torch` starts its threads.
            analysis.delegate_check  # noqa: B018
        timed = {path for path, each in analyses.items() if target is TargetName.AUTO and each.description.runnable}
    opening = partial(open_strict_runner, device=device, kernels=kernels, threads=threads)
    reports: dict[str, dict[str, Any]] = {}
    failures = []
    for path, analysis in analyses.items():
        with exit_on_error(), naming_member(path):
            seconds = timeout or TIMING_SECONDS
            timings = isolated_timings(analysis.model, opening, target_options, seconds) if path in timed else []
            report = analysis.report(target_options, timings)
            advice = analysis.advice(target_options, timings)
        own = _gate_failures(report, whole, fail_under, max_partitions)
        failures += [f"{path}: {failure}" if path else failure for failure in own]
        reports[path] = json_fields(report) | json_fields(advice) | {"gate_failures": own}
        if not as_json:
            other = _OTHER_PHONE_TARGET.get(target)
            show(path or model.name, report, advice, analysis.report(TargetOptions(other.value)) if other else None)
    if as_json:
        is_whole = all(fields["summary"].whole for fields in reports.values())
        typer.echo(to_json(by_member(reports, whole=is_whole, gate_failures=failures)))
    for failure in failures:
        typer.echo(f"litesplit: {printable(failure)}", err=True)
    if failures:
        raise typer.Exit(EXIT_FAILED)


def _why_not_whole(report: "Report") -> Iterator[str]:
    from litesplit.engine.mobile.fix.search.obstacles import FAULTS
    from litesplit.engine.mobile.ranges.check import OVERFLOWS

    if not report.summary.delegate_applies:
        yield "The delegate is refused, so the GPU takes no node."
    elif report.summary.cpu_nodes:
        yield f"The CPU keeps {report.summary.cpu_nodes} of the nodes, where --whole allows none."
    for code in *reversed(FAULTS), OVERFLOWS:
        if found := [warning.message for warning in report.warnings if warning.code == code]:
            yield f"{code}: {found[0]}" + f" There are {len(found)} such warnings." * (len(found) > 1)


def _gate_failures(report: "Report", whole: bool, fail_under: float | None, max_partitions: int | None) -> list[str]:
    failures = list(_why_not_whole(report)) if whole else []
    share = report.summary.work_percent
    if fail_under is not None and share < fail_under:
        failures.append(f"{share:g}% of the work is delegated, which is under --fail-under {fail_under:g}.")
    pieces = max(subgraph.supported_partitions for subgraph in report.subgraphs)
    if max_partitions is not None and pieces > max_partitions:
        failures.append(
            f"The supported nodes fall into {pieces} partitions, which is over --max-partitions {max_partitions}."
        )
    return failures
