"""The folder of a bulk run's results. Each result says what it was made from, and only that decides what is done."""

import errno
import json
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import orjson
from filelock import FileLock
from numpy.lib.npyio import NpzFile

from litesplit.bulk.input_names import InputNames, Source
from litesplit.bulk.inputs import OWN_FOLDER, BulkFiles, Input, endings, sha256
from litesplit.bulk.released_names import locate_sources
from litesplit.bulk.replacing import from_start, write_files
from litesplit.engine.options import Precision
from litesplit.engine.tensors.measuring import relative_error
from litesplit.engine.tensors.tolerances import TOLERANCES
from litesplit.engine.tflite.archives import ZIP_ERRORS
from litesplit.errors import BadConfiguration

_MANIFEST = "litesplit-run.json"
_ARRAYS, _RANKING = ".npz", ".json"
# These would fail every result that follows. Any other error fails one file.
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_NAME_BYTES, _SHORTENED_BYTES = 255, 200


class Origin(NamedTuple):
    """What a result was made from. It is the comment of the result's zip, so the two never part."""

    # Of the manifest, which has the model and the settings.
    run_sha256: str
    input_sha256: str
    input_path: str


class _Slot(NamedTuple):
    """Where an input's result goes."""

    name: str
    # Of the result that is there.
    found: Origin | None
    # What the folder has recorded of this input.
    own: Source | None


class ConflictError(Exception):
    """Something else lies in a result's place."""

    def __init__(self, path: Path, what: str, remedy: str = "") -> None:
        super().__init__(f"{path} {what}, so it is kept: {remedy}choose another -o, or replace it with --overwrite.")


def write_problem(error: OSError) -> str:
    """Why one file's result could not be written. Raises the error again if no other could be either."""
    if error.errno in _DISK_ERRORS:
        raise error
    return f"Cannot write {error.filename or 'its result'}: {error.strerror}."


def result_name(name: str, has_ranking: bool) -> str:
    return name_before(name, _RANKING if has_ranking else _ARRAYS)


def name_before(name: str, suffix: str) -> str:
    """The input's name, shortened where the suffix would not fit a file system's limit."""
    folder, slash, last = name.rpartition("/")
    encoded = os.fsencode(last)
    if len(encoded) + len(suffix) <= _NAME_BYTES:
        return name
    return f"{folder}{slash}{encoded[:_SHORTENED_BYTES].decode(errors='ignore')}~{sha256(encoded)[:16]}"


class ResultFolder:
    """Any number of runs may share one folder: each looks and writes under one lock."""

    def __init__(self, out: Path, settings: Mapping[str, Any], overwrite: bool = False) -> None:
        self.out, self.overwrite, self.has_ranking = out, overwrite, bool(settings["top_k"])
        self._manifest = orjson.dumps(settings, default=list, option=orjson.OPT_INDENT_2)
        self._run_sha256 = sha256(self._manifest)
        self._lock = FileLock(out / OWN_FOLDER / "lock")
        self._names_path = out / OWN_FOLDER / "results.names"
        self._names = InputNames(self._names_path, self._has_arrays)

    def is_begun(self) -> bool:
        """Whether the folder's manifest has this run's model and settings."""
        with suppress(FileNotFoundError, ValueError):
            return bool(json.loads((self.out / _MANIFEST).read_bytes()) == json.loads(self._manifest))
        return False

    def begin(self) -> None:
        """Write the manifest. Raises if the folder already holds results of another model or other settings."""
        (self.out / OWN_FOLDER).mkdir(parents=True, exist_ok=True)
        with self._lock:
            if not (was_begun := self.is_begun()):
                if (self.out / _MANIFEST).exists() and any(self.out.rglob(f"*{_ARRAYS}")):
                    raise BadConfiguration(
                        f"{self.out} holds the results of another model or other settings, which {_MANIFEST} lists: "
                        "choose another -o."
                    )
                write_files({self.out / _MANIFEST: self._manifest})
            if not self._names_path.exists():
                self._names.create(self._stored_sources() if was_begun else ())
            self._names.refresh()

    def _stored_sources(self) -> Iterator[Source]:
        for path in self.out.rglob(f"*{_ARRAYS}"):
            name = path.relative_to(self.out).as_posix().removesuffix(_ARRAYS)
            # The run itself reports a result that cannot be read.
            with suppress(OSError):
                if found := _stored_origin(path):
                    yield Source(
                        name, "" if self._may_have_moved(found, name) else found.input_path, found.input_sha256
                    )
                else:
                    yield Source(name, "", "")

    def _may_have_moved(self, found: Origin, name: str) -> bool:
        """Whether the input is gone, or lies far from the results while what may be its copy lies beside them."""
        path, beside = Path(found.input_path), self.out.parent
        if not os.path.exists(path):  # noqa: PTH110
            return True
        copies = (f"{beside}/{ending}" for ending in endings(found.input_path)[name.count("/") :])
        return not path.is_relative_to(beside) and any(map(os.path.exists, copies))

    def locate_sources(self, files: BulkFiles, note: Callable[[str, str], None]) -> None:
        """Find the inputs of an earlier release's results that have moved since."""
        self._add(*locate_sources(self._names, files, self.out.parent, note, with_failed=False))

    def _add(self, *sources: Source) -> None:
        with self._lock:
            self._names.refresh()
            self._names.add(*sources)

    def origin(self, file: Input, content: bytes | memoryview | Path) -> Origin:
        return Origin(self._run_sha256, digest := sha256(content), file.with_content(digest).real)

    def _place(self, name: str, suffix: str) -> str:
        return f"{self.out}/{result_name(name, self.has_ranking)}{suffix}"

    def _path(self, name: str, suffix: str) -> Path:
        return Path(self._place(name, suffix))

    def _has_arrays(self, name: str) -> bool:
        return os.path.exists(self._place(name, _ARRAYS))  # noqa: PTH110

    def _find(self, file: Input, origin: Origin) -> _Slot:
        """The place of the input's earlier result, or else that of its name. Raises if another's result is there."""
        own = self._names.own(file._replace(real=origin.input_path), origin.input_sha256)
        found = _stored_origin(self._path(own.name, _ARRAYS)) if own else None
        if own and found and found.input_sha256 not in (own.sha256, origin.input_sha256):
            own = None
        if own:
            slot = _Slot(own.name, found, own)
        else:
            slot = _Slot(file.name, _stored_origin(self._path(file.name, _ARRAYS)), None)
        if slot.found and not self.overwrite:
            self._check_replaceable(slot, slot.found, origin)
        return slot

    def _check_replaceable(self, slot: _Slot, found: Origin, origin: Origin) -> None:
        """A result may be replaced by that of the same bytes, or of the same file after an edit."""
        if found.run_sha256 != origin.run_sha256:
            raise ConflictError(self._path(slot.name, _ARRAYS), "is the result of another model or other settings")
        if slot.own or found.input_sha256 == origin.input_sha256:
            return
        known = self._names.get(slot.name)
        owner = known.path if known and known.path and known.sha256 == found.input_sha256 else found.input_path
        if owner != origin.input_path:
            gone = "" if os.path.exists(owner) else ", or of this one before it was moved and edited"  # noqa: PTH110
            raise ConflictError(
                self._path(slot.name, _ARRAYS),
                f"is the result of another file, {owner}{gone}",
                "give a folder above the input, which lengthens its name, ",
            )

    def _claim(self, slot: _Slot, origin: Origin) -> None:
        """Record that the name is this input's, unless it only shares the result of another file with equal bytes."""
        source = Source(slot.name, origin.input_path, origin.input_sha256)
        if source != slot.own:
            known = None if slot.own else self._names.get(slot.name)
            if not (known and known.path and known.sha256 == source.sha256):
                self._add(source)

    def done_as(self, file: Input, origin: Origin) -> str | None:
        """The name under which these bytes are known to have their result. Raises if another's is in their place."""
        slot = self._find(file, origin)
        if slot.found:
            is_right = _is_same_work(slot.found, origin)
        else:
            is_right = (path := self._path(slot.name, _ARRAYS)).is_file() and self._mark(path, origin).exists()
        if not is_right or (self.has_ranking and not self._path(slot.name, _RANKING).is_file()):
            return None
        self._claim(slot, origin)
        return slot.name

    def save(self, file: Input, origin: Origin, results: Mapping[str, bytes | IO[bytes]]) -> tuple[str, bool]:
        """Write an input's results. Returns their name, and False if equal arrays with no origin were left there."""
        with self._lock:
            # Another run may have begun with other settings, or written this result, since this one looked.
            self.begin()
            slot = self._find(file, origin)
            equal = None if slot.found else self._equal_arrays(slot, file, results[_ARRAYS])
            slot = slot._replace(name=equal or slot.name)
            path = self._path(slot.name, _ARRAYS)
            files = {self._path(slot.name, suffix): content for suffix, content in results.items()}
            if equal:
                write_files({target: content for target, content in files.items() if not target.exists()})
                self._mark(path, origin).touch()
                self._claim(slot, origin)
                return slot.name, False
            if not slot.found and not self.overwrite and not _is_vacant(path):
                raise ConflictError(path, "does not say which input it came from, and is not this one's result")
            if self.has_ranking and not self.overwrite:
                _check_is_ranking(self._path(slot.name, _RANKING), from_start(results[_RANKING]).read())
            path.parent.mkdir(parents=True, exist_ok=True)
            # In this order a kill leaves no result that its input would not find.
            if not slot.own:
                self._claim(slot, origin)
            write_files(files | {path: _with_origin(from_start(results[_ARRAYS]), origin)})
            if slot.own:
                self._claim(slot, origin)
        return slot.name, True

    def _equal_arrays(self, slot: _Slot, file: Input, arrays: bytes | IO[bytes]) -> str | None:
        """The name of a result with no origin that holds these arrays, and that may be this input's by that name."""
        others = (source.name for source in self._names.named_like(file) if not source.sha256)
        there = (name for name in (slot.name, *others) if os.path.isfile(self._place(name, _ARRAYS)))  # noqa: PTH113
        return next((name for name in there if _are_equal_arrays(self._path(name, _ARRAYS), from_start(arrays))), None)

    def _mark(self, path: Path, origin: Origin) -> Path:
        """The file whose presence says that the arrays at `path` were found to be the result of this input."""
        checked = f"{origin.run_sha256} {origin.input_sha256} {sha256(path)}"
        return self.out / OWN_FOLDER / sha256(checked.encode())


def _is_same_work(one: Origin, other: Origin) -> bool:
    return (one.run_sha256, one.input_sha256) == (other.run_sha256, other.input_sha256)


def _with_origin(arrays: IO[bytes], origin: Origin) -> IO[bytes]:
    with zipfile.ZipFile(arrays, "a") as archive:
        archive.comment = json.dumps(origin._asdict()).encode()
    return arrays


def _stored_origin(path: Path) -> Origin | None:
    """None where there is no result, or one that states no origin, as those of the first release do not."""
    if path.is_file():
        with path.open("rb") as file, suppress(*ZIP_ERRORS, TypeError), zipfile.ZipFile(file) as archive:
            return Origin(**json.loads(archive.comment))
    return None


def _is_vacant(path: Path) -> bool:
    """Whether nothing is there, or only what a power cut leaves of a result: an empty file, or a zip with no end."""
    if not path.exists():
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b"PK\3\4".startswith(file.read(4)) and not zipfile.is_zipfile(file)


def _are_equal_arrays(path: Path, arrays: IO[bytes]) -> bool:
    """Whether the file holds these arrays, with floats equal up to the rounding of another device or batch."""
    limit = TOLERANCES[Precision.EXACT].litert
    with path.open("rb") as file, suppress(*ZIP_ERRORS), NpzFile(file) as old, NpzFile(arrays) as new:
        return set(old) == set(new) and all(
            isinstance(stored := old[key], np.ndarray)
            and stored.dtype == (fresh := new[key]).dtype
            and (relative_error(stored, fresh) <= limit if fresh.dtype.kind in "fc" else np.array_equal(stored, fresh))
            for key in new
        )
    return False


def _check_is_ranking(path: Path, ranking: bytes) -> None:
    """Photos often have a .json of their own, under the name that a ranking gets."""
    if _is_vacant(path):
        return
    with suppress(ValueError, AttributeError):
        if path.is_file() and json.loads(path.read_bytes()).keys() == json.loads(ranking).keys():
            return
    raise ConflictError(path, "is not a ranking of this model's outputs")
