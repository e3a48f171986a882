"""The folder of `run`, with an .npz for each input. Its zip comment says what it was made from."""

import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import orjson

from litesplit.bulk.inputs import InputFile, LoadedInput, endings, sha256
from litesplit.bulk.job import other_settings
from litesplit.bulk.journal import Journal, JournalEntry
from litesplit.bulk.pipelines import ResultPart
from litesplit.bulk.progress import Reporter
from litesplit.bulk.replacing import write_files
from litesplit.bulk.sinks.npz_writer import GrowingNpz, npz
from litesplit.bulk.sinks.sink import ResumableSink, SinkError, failing_alone, name_before
from litesplit.engine.tflite.archives import ZIP_ERRORS
from litesplit.errors import BadConfiguration, LitesplitError

_MANIFEST = "litesplit-run.json"
_ARRAYS = ".npz"
_RANKING = ".json"


class _Provenance(NamedTuple):
    """What a result was made from."""

    manifest_sha256: str
    input_sha256: str
    input_path: str

    def comment(self) -> bytes:
        stored = {"run_sha256": self.manifest_sha256, "input_sha256": self.input_sha256, "input_path": self.input_path}
        return json.dumps(stored).encode()


class NpzFolder(ResumableSink):
    """Any number of runs may share one folder: each looks and writes under the journal's lock."""

    lengthens_names = False

    def __init__(self, folder: Path, manifest: Mapping[str, Any], overwrite: bool, reporter: Reporter) -> None:
        self.path = folder.resolve()
        self.journal = Journal(self.path, "results", has_results=self._has_arrays)
        self._manifest = manifest
        self._manifest_bytes = orjson.dumps(manifest, option=orjson.OPT_INDENT_2)
        self._manifest_sha256 = sha256(self._manifest_bytes)
        self._has_ranking = bool(manifest.get("top_k"))
        self._overwrite = overwrite
        self._reporter = reporter
        # The outputs so far of a recording that has several windows, and their rankings.
        self._windows: GrowingNpz | None = None
        self._rankings: dict[str, list[Any]] = {}

    def opened(self) -> AbstractContextManager[None]:
        was_begun = self._begin()
        if not self.journal.path.exists():
            self.journal.rewrite(self._entries_from_comments() if was_begun else (), {})
        return nullcontext()

    def is_done(self, loaded: LoadedInput, entry: JournalEntry | None) -> bool:
        """Raises `SinkError` if something lies in the result's place that may not be replaced."""
        name, file = loaded.name, loaded.file
        with failing_alone("read"):
            found = self._replaceable(name, file, entry)
            if not found or (found.manifest_sha256, found.input_sha256) != (self._manifest_sha256, file.sha256):
                return False
            if self._has_ranking and not self._path(name, _RANKING).is_file():
                return False
        if not entry or entry.sha256 != file.sha256:
            with self.journal.locked():
                self._record(name, file, entry)
        self._note_name(name, file)
        return True

    def write(self, part: ResultPart) -> None:
        if not self._windows and part.is_last and len(part.outputs) == 1:
            return
        self._windows = self._windows or GrowingNpz()
        for arrays, top in part.outputs:
            try:
                self._windows.extend(arrays)
            except LitesplitError as error:
                raise SinkError(str(error)) from error
            for name, ranked in top.items():
                self._rankings.setdefault(name, []).extend(ranked)

    def commit(self, last: ResultPart) -> None:
        file = last.input.file
        comment = _Provenance(self._manifest_sha256, file.sha256, file.real).comment()
        if self._windows:
            self._save(file, self._windows.finish(comment), self._rankings)
        else:
            self._save(file, npz(last.outputs[0].arrays, comment), last.outputs[0].top)
        self._forget_windows()

    def fail(self, last: ResultPart) -> bool:
        self._forget_windows()
        return False

    def _forget_windows(self) -> None:
        self._windows = None
        self._rankings = {}

    def _save(self, file: InputFile, arrays: IO[bytes], top: Mapping[str, Any]) -> None:
        with failing_alone("write"), self.journal.locked():
            # Another run may have begun with other settings, or written this result, since this one looked.
            self._begin()
            entry = self.journal.find(file)
            name = entry.name if entry else file.name
            self._replaceable(name, file, entry)
            path = self._path(name, _ARRAYS)
            files: dict[Path, bytes | IO[bytes]] = {}
            if self._has_ranking:
                if not self._overwrite:
                    _check_is_ranking(self._path(name, _RANKING), top)
                files[self._path(name, _RANKING)] = orjson.dumps(top)
            path.parent.mkdir(parents=True, exist_ok=True)
            # In this order a kill leaves no result that its input would not find.
            if not entry:
                self._record(name, file, entry)
            write_files(files | {path: arrays})
            if entry:
                self._record(name, file, entry)
        self._note_name(name, file)
        if (short := self._stem(name)) != name:
            self._reporter.note(name, f"The name is too long for a suffix, so the result is {short}{_ARRAYS}.")

    def _note_name(self, name: str, file: InputFile) -> None:
        if name != file.name and name != self._stem(file.name):
            self._reporter.note(f"{file.name}, as {name}", "The result has the name that an earlier run gave it.")

    def _begin(self) -> bool:
        """Whether the manifest is this run's. If not it is written, unless results of another one are there."""
        stored = stored_manifest(self.path)
        if stored == self._manifest:
            return True
        if stored is not None and any(self.path.rglob(f"*{_ARRAYS}")):
            what = other_settings(stored, self._manifest)
            raise BadConfiguration(f"{self.path} {what}: give those that {_MANIFEST} lists, or choose another -o.")
        write_files({self.path / _MANIFEST: self._manifest_bytes})
        return False

    def _replaceable(self, name: str, file: InputFile, entry: JournalEntry | None) -> _Provenance | None:
        """What the result of this name was made from. Raises unless it is of the same bytes, or of the same file."""
        found = _stored_provenance(path := self._path(name, _ARRAYS))
        if self._overwrite:
            return found
        if not found:
            if not _is_vacant(path):
                raise _conflict(path, "does not say which input it came from")
        elif found.manifest_sha256 != self._manifest_sha256:
            raise _conflict(path, "is the result of another model or other settings")
        elif found.input_sha256 not in (file.sha256, entry and entry.sha256):
            known = self.journal.get(name)
            owner = known.path if known and known.path and known.sha256 == found.input_sha256 else found.input_path
            if owner != file.real:
                gone = "" if os.path.exists(owner) else ", or of this one before it was moved and edited"  # noqa: PTH110
                remedy = "give a folder above the input, which lengthens its name, "
                raise _conflict(path, f"is the result of another file, {owner}{gone}", remedy)
        return found

    def _record(self, name: str, file: InputFile, entry: JournalEntry | None) -> None:
        """Record that the name is this input's, unless it only shares the result of another file with equal bytes."""
        known = entry or self.journal.get(name)
        if not (known and known.path and known.sha256 == file.sha256):
            self.journal.add(JournalEntry(name, file.real, file.sha256))

    def _entries_from_comments(self) -> Iterator[JournalEntry]:
        """The journal of a folder that has lost its own, or is from a release that wrote none."""
        for path in self.path.rglob(f"*{_ARRAYS}"):
            name = path.relative_to(self.path).as_posix().removesuffix(_ARRAYS)
            # The run itself reports a result that cannot be read.
            with suppress(OSError):
                if found := _stored_provenance(path):
                    is_sure = not self._may_have_moved(found.input_path, name)
                    yield JournalEntry(name, found.input_path if is_sure else "", found.input_sha256)

    def _may_have_moved(self, path: str, name: str) -> bool:
        """Whether the input is gone, or lies far from the results while what may be its copy lies beside them."""
        if not os.path.exists(path):  # noqa: PTH110
            return True
        copies = (f"{self.path.parent}/{ending}" for ending in endings(path)[name.count("/") :])
        return not Path(path).is_relative_to(self.path.parent) and any(map(os.path.exists, copies))

    def _stem(self, name: str) -> str:
        return name_before(name, _RANKING if self._has_ranking else _ARRAYS)

    def _path(self, name: str, suffix: str) -> Path:
        return Path(f"{self.path}/{self._stem(name)}{suffix}")

    def _has_arrays(self, name: str) -> bool:
        return os.path.exists(f"{self.path}/{self._stem(name)}{_ARRAYS}")  # noqa: PTH110


def stored_manifest(folder: Path) -> dict[str, Any] | None:
    """The folder's manifest, which is empty if it is damaged, or None if there is none."""
    try:
        stored = json.loads((folder / _MANIFEST).read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        return {}
    return stored if isinstance(stored, dict) else {}


def _conflict(path: Path, what: str, remedy: str = "") -> SinkError:
    return SinkError(f"{path} {what}, so it is kept: {remedy}choose another -o, or replace it with --overwrite.")


def _stored_provenance(path: Path) -> _Provenance | None:
    """None where there is no result, or one with no such comment."""
    if path.is_file():
        with path.open("rb") as file, suppress(*ZIP_ERRORS, TypeError, KeyError), zipfile.ZipFile(file) as archive:
            stored = json.loads(archive.comment)
            return _Provenance(stored["run_sha256"], stored["input_sha256"], stored["input_path"])
    return None


def _is_vacant(path: Path) -> bool:
    """Whether nothing is there, or only what a power cut leaves of a result: an empty file, or a zip with no end."""
    if not path.exists():
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b"PK\3\4".startswith(file.read(4)) and not zipfile.is_zipfile(file)


def _check_is_ranking(path: Path, ranking: Mapping[str, Any]) -> None:
    """Refuse to replace anything else. Photos often have a .json of their own, under the name that a ranking gets."""
    if _is_vacant(path):
        return
    with suppress(ValueError, AttributeError):
        if path.is_file() and json.loads(path.read_bytes()).keys() == ranking.keys():
            return
    raise _conflict(path, "is not a ranking of this model's outputs")
