"""Reading what earlier releases stored beside their results."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from litesplit.bulk.inputs import sha256, text_input
from litesplit.bulk.job import BulkJob
from litesplit.bulk.journal import JournalEntry, json_lines
from litesplit.bulk.sinks.rows import FRAME_FIELDS, RowEncoder, RowFile, journal_of
from litesplit.engine.tasks.pipeline import TaskPipeline
from litesplit.engine.tasks.ports import image_layout
from litesplit.engine.tasks.postprocess.detection.boxes import DEFAULT_THRESHOLD
from litesplit.engine.tasks.settings import Resize, Settings, Task
from litesplit.engine.tasks.task_detection import TaskDetection
from litesplit.engine.tflite.dtypes import DType

_OLD_SUFFIX = ".journal"


def stored_rows_manifest(path: Path) -> dict[str, Any] | None:
    """The manifest that a file of rows was begun with, from its old journal or its new one. None if it has none."""
    if not path.is_file() or not path.stat().st_size:
        return None
    new = journal_of(path.resolve()).path
    for journal in new.with_suffix(_OLD_SUFFIX), new:
        if journal.exists():
            with journal.open("rb") as file:
                first = next(json_lines(file), None)
            return first.get("manifest", first) if isinstance(first, dict) else None
    return None


def released_target(stored: Mapping[str, Any]) -> object:
    """The target that a release's manifest names, or None."""
    choice = stored.get("choice")
    return choice[0] if isinstance(choice, list) and choice else None


def without_threshold(job: BulkJob, stored: Mapping[str, Any] | None, pipeline: TaskPipeline) -> BulkJob | None:
    """If these results were begun when the detector had no default threshold, the job that goes on without one."""
    has_default = pipeline.sources.get("threshold") == "default" and pipeline.settings.threshold == DEFAULT_THRESHOLD
    if not stored or "threshold" in stored or pipeline.task is not Task.DETECTION or not has_default:
        return None
    if stored.get("model_id") != sha256(job.model):
        return None
    return replace(job, settings=replace(job.settings, threshold=0), unrecorded=("threshold",))


def with_stored_columns(encoder: RowEncoder, path: Path) -> RowEncoder:
    """The encoder with the columns that the file was begun with. Those of texts had none for `truncated`, and
    those of pictures have some for frames only if a video was among them.
    """
    earlier = (replace(encoder, part_fields=fields) for fields in ((), ("start", "end"), FRAME_FIELDS))
    with path.open("rb") as file:
        first = file.readline(1 << 12)
    return next((each for each in earlier if each.header() == first), encoder)


def upgrade_journal(sink: RowFile, job: BulkJob, texts: Collection[str]) -> None:
    """Bring the file's old journal, if it has one, into its new one, which is locked."""
    journal = sink.journal
    if (old := journal.path.with_suffix(_OLD_SUFFIX)).exists():
        with old.open("rb") as file:
            manifest, *lines = list(json_lines(file)) or [{}]
        journal.rewrite(_entries(lines, texts), {"manifest": manifest, "closed": lines[-1:] == ["closed"]})
        old.unlink()
    if journal.header.get("manifest") == _rows_manifest(job, sink.manifest):
        journal.update_header({"manifest": sink.manifest})


def _entries(lines: list[Any], texts: Collection[str]) -> Iterator[JournalEntry]:
    """A line has a name, or none for the header, a hash unless the input failed, and its rows' size and checksum."""
    start = 0
    for name, digest, size, crc32 in (line for line in lines if line != "closed"):
        if name is not None:
            entry = JournalEntry(name, "", digest, is_done=bool(digest), start=start, size=size, crc32=crc32)
            # A text was named like a file.
            text = text_input(name).file
            is_text = digest == text.sha256 if digest else name in texts
            yield entry._replace(name=text.name, path=text.real, sha256=text.sha256) if is_text else entry
        start += size


def _common_manifest(job: BulkJob) -> dict[str, Any]:
    options = job.options
    choice = [options.target_options.target, None, None, True]
    return {
        "model_id": sha256(job.model),
        "signature": options.signature,
        "choice": choice,
        "precision": options.precision,
    }


def _rows_manifest(job: BulkJob, current: Mapping[str, Any]) -> dict[str, Any]:
    """What `predict` recorded for this job: the settings as they were given, whose defaults are still the same."""
    given = job.settings
    settings = {key: value for key, value in job.manifest(given).items() if key not in ("target", "half_pixel")}
    settings |= {"labels": given.labels and list(given.labels), "half_pixel": given.half_pixel}
    recorded = {key: value for key, value in settings.items() if value is not None}
    return {"format": current.get("format"), "arrays": {}, "any_shape": False} | recorded | _common_manifest(job)


def released_run(job: BulkJob, stored: dict[str, Any] | None) -> BulkJob | None:
    """If a release wrote this manifest of `run` for such a job, the job with the resizing that it had then."""
    given = job.settings
    if not stored or given.half_pixel is False:
        return None
    resize, antialias = stored.get("resize", Resize.STRETCH), stored.get("antialias", True)
    wanted = _common_manifest(job) | {
        "decoding": [[], list(given.mean or ()), list(given.std or ()), given.sample_rate or 0],
        "top_k": given.top_k or 0,
        "hop": given.hop,
        "resize": given.resize or resize,
        "antialias": antialias if given.antialias is None else given.antialias,
    }
    if {"hop": None, "resize": resize, "antialias": antialias} | stored != wanted:
        return None
    return replace(job, settings=replace(given, resize=resize, antialias=antialias))


def released_run_notice(model: TaskDetection, settings: Settings) -> Iterator[str]:
    """What the user must know of the pictures that are added to a release's results, under these resolved settings."""
    if not (port := model.picture):
        return
    flags = f"--{'' if settings.antialias else 'no-'}antialias --resize {settings.resize}"
    yield f"An earlier release began these results, so any pictures are resized as they were then: {flags}."
    task = model.postprocessor()
    if (
        (port.tensor.dtype is DType.UINT8 and (settings.mean or port.metadata.mean))
        or (task and task.defaults.mean and port.tensor.quantization)
        or (task and task.padding and settings.resize is Resize.LETTERBOX)
        or image_layout(port).channels == 4
    ):
        yield (
            "This model's pixels are now scaled and padded as `predict` does it, which no flag undoes, so new results "
            "may differ from the earlier ones. To have them all alike, choose another -o."
        )
