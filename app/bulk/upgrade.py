"""Reading what the releases 0.2.0 and 0.3.0 stored beside their results."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from litesplit.bulk.inputs import TEXT_MARK, sha256, text_input
from litesplit.bulk.job import BulkJob
from litesplit.bulk.journal import JournalEntry, json_lines
from litesplit.bulk.sinks.rows import RowFile
from litesplit.bulk.sinks.sink import ResumableSink
from litesplit.engine.tasks.ports import image_layout
from litesplit.engine.tasks.settings import Resize, Settings
from litesplit.engine.tasks.task_detection import TaskDetection
from litesplit.engine.tflite.dtypes import DType


def upgrade_journal(sink: ResumableSink, job: BulkJob, texts: Collection[str]) -> None:
    """Bring the sink's old records, if it has any, into its journal, which is locked."""
    journal = sink.journal
    names, rows = journal.path.with_suffix(".names"), journal.path.with_suffix(".journal")
    if rows.exists():
        with rows.open("rb") as file:
            manifest, *lines = list(json_lines(file)) or [{}]
        header = {"manifest": manifest, "closed": lines[-1:] == ["closed"]}
        journal.rewrite(_row_entries(lines, {entry.name: entry for entry in _named_entries(names)}, texts), header)
    elif names.exists() and not journal.path.exists():
        journal.rewrite(_named_entries(names), {})
    for path in rows, names:
        path.unlink(missing_ok=True)
    if isinstance(sink, RowFile) and journal.header.get("manifest") == _rows_manifest(job, sink.manifest):
        journal.update_header({"manifest": sink.manifest})


def _named_entries(path: Path) -> Iterator[JournalEntry]:
    """A line of this log of 0.3.0 is a name with its input, or else where the results lay from there on."""
    if not path.exists():
        return
    folder = ""
    with path.open("rb") as file:
        for value in json_lines(file):
            if isinstance(value, str):
                folder = value
            else:
                yield JournalEntry(name=value[0], path=value[1], sha256=value[2], former_folder=folder)


def _row_entries(lines: list[Any], named: dict[str, JournalEntry], texts: Collection[str]) -> Iterator[JournalEntry]:
    """A line has a name, or none for the header, a hash unless the input failed, and its rows' size and checksum."""
    start = 0
    for name, digest, size, crc32 in (line for line in lines if line != "closed"):
        if name is not None:
            entry = named.get(name) or JournalEntry(name, "", digest)
            # 0.2.0 did not mark its texts.
            text = text_input(name.removeprefix(TEXT_MARK)).file
            if text.name == name or (not entry.path and (digest == text.sha256 if digest else name in texts)):
                entry = JournalEntry(text.name, text.real, text.sha256)
            yield entry._replace(
                sha256=digest or entry.sha256, is_done=bool(digest), start=start, size=size, crc32=crc32
            )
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
