"""The target and precision of a bulk run: those given, else those of the results that it resumes, else the defaults."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from litesplit.bulk.inputs import sha256
from litesplit.bulk.job import BulkJob, ComputeOptions
from litesplit.bulk.progress import Reporter
from litesplit.bulk.upgrade import released_target
from litesplit.engine.options import Precision, TargetName, TargetOptions, default_target
from litesplit.system.gpu_driver import has_nvidia_driver


def with_target(job: BulkJob, compute: ComputeOptions, stored: Mapping[str, Any] | None, reporter: Reporter) -> BulkJob:
    """The job with its target and precision filled in. `stored` is the manifest of the results that it resumes."""
    target_options, precision = job.options.target_options, job.options.precision
    if not job.has_target:
        target = default_target(_has_gpu(compute), precision, compute.kernels)
        if stored and (begun := _begun_with(job, stored)):
            if begun[0] != target:
                reporter.say(f"The results were begun with --target {begun[0]} --precision {begun[1]}, which stay.")
            target, precision = begun
        target_options = TargetOptions(target.value)
    precision = precision or target_options.default_precision
    options = replace(job.options, target_options=target_options, precision=precision)
    return replace(job, options=options, has_target=True)


def _begun_with(job: BulkJob, stored: Mapping[str, Any]) -> tuple[TargetName, Precision] | None:
    """The manifest's target and precision, or None if it is damaged, or of another model or precision."""
    target = stored.get("target") or released_target(stored)
    precision = stored.get("precision")
    if target not in list(TargetName) or precision not in list(Precision):
        return None
    if stored.get("model_id") != sha256(job.model) or job.options.precision not in (None, precision):
        return None
    return TargetName(str(target)), Precision(str(precision))


def local_device(compute: ComputeOptions) -> str:
    """The device on which this process computes. It imports torch only where that may be a GPU."""
    if compute.device == "cpu" or (compute.device == "auto" and not has_nvidia_driver()):
        return "cpu"
    from litesplit.engine.runtime.backends.torch.device import resolve_devices

    return resolve_devices(compute.device)[0]


def _has_gpu(compute: ComputeOptions) -> bool:
    if compute.device != "auto":
        return compute.device != "cpu"
    if not compute.ray_address:
        return local_device(compute) != "cpu"
    from litesplit.workers.cluster.connection import actor_specs, connect

    connect(compute.ray_address)
    return any(spec.device != "cpu" for spec in actor_specs(compute.device, None))
