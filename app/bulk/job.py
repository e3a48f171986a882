"""What a bulk run computes, where it does so, and how that is recorded beside its results."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from litesplit.bulk.inputs import sha256
from litesplit.config import Limits
from litesplit.engine.options import Kernels, RunOptions
from litesplit.engine.tasks.settings import ScoreActivation, Settings
from litesplit.engine.tflite.archives import is_bundle
from litesplit.engine.tflite.dtypes import Array


@dataclass(frozen=True, kw_only=True)
class ComputeOptions:
    device: str
    kernels: Kernels
    threads: int | None
    ray_address: str | None = None


@dataclass(frozen=True, kw_only=True)
class BulkJob:
    """All that a runner needs, as plain data that crosses to other machines."""

    model: bytes
    # With its signature filled in, and by `with_target` its target and precision.
    options: RunOptions
    # False where the user gave none, until `with_target` has chosen one.
    has_target: bool = True
    # Only those that the user gave.
    settings: Settings
    limits: Limits
    batch_size: int | None = None
    # The same for every file.
    other_inputs: Mapping[str, Array] = field(default_factory=dict)
    draws: bool = False
    # Settings that stand in for an earlier release's default, which its manifest does not name.
    unrecorded: Collection[str] = ()

    @property
    def is_bundle(self) -> bool:
        return is_bundle(self.model)

    def manifest(self, resolved: Settings) -> dict[str, Any]:
        """All that the results depend on, as JSON data. Its keys and their order are stored, and must not change.

        The settings are `resolved`, with defaults filled in, so that no release with other defaults adds to them.
        """
        is_sampled = resolved.resize and not resolved.antialias
        values = {
            "model_id": sha256(self.model),
            "signature": self.options.signature,
            "target": self.options.target_options.target,
            "precision": self.options.precision,
            "arrays": {name: sha256(value.tobytes()) for name, value in self.other_inputs.items()} or None,
            "task": resolved.task,
            "top_k": resolved.top_k,
            "threshold": resolved.threshold,
            "iou": resolved.iou,
            "labels": resolved.labels and sha256(json.dumps(resolved.labels).encode()),
            "mean": resolved.mean and list(resolved.mean),
            "std": resolved.std and list(resolved.std),
            "resize": resolved.resize,
            "antialias": resolved.antialias,
            "half_pixel": resolved.half_pixel is not False if is_sampled else None,
            "sample_rate": resolved.sample_rate,
            "hop": resolved.hop,
            "scores": None if resolved.scores is ScoreActivation.RAW else resolved.scores,
            "white": resolved.white,
            "anchors": resolved.anchors and list(resolved.anchors),
            "vocabulary": resolved.vocabulary and sha256(json.dumps(resolved.vocabulary).encode()),
            "lines": resolved.lines or None,
            "track": resolved.track,
        }
        return {key: value for key, value in values.items() if value is not None and key not in self.unrecorded}


def other_settings(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """The words for results whose manifest is not the wanted one, with the values that differ."""
    keys = [key for key in wanted if stored.get(key, wanted[key]) != wanted[key]]
    if "model_id" in keys or not keys:
        return "holds the results of another model or other settings"
    values = ", ".join(f"{key} {json.dumps(stored[key])[:80]}" for key in keys)
    return f"holds results with other settings ({values})"
