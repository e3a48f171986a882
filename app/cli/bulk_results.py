"""The folder of a bulk run's results. Each result says what it was made from, and only that decides what is done."""

import errno
import json
import os
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import orjson
from filelock import FileLock
from numpy.lib.npyio import NpzFile

from litesplit.cli.bulk_files import OWN_FOLDER, sha256
from litesplit.cli.replacing import from_start, write_files
from litesplit.engine.measuring import relative_error
from litesplit.engine.precision import Precision
from litesplit.engine.tflite.archives import ZIP_ERRORS
from litesplit.engine.tolerances import TOLERANCES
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


class ConflictError(Exception):
    """Something else lies in a result's place."""

    def __init__(self, path: Path, what: str) -> None:
        super().__init__(f"{path} {what}, so it is kept: choose another -o, or replace it with --overwrite.")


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
        self._lock = FileLock(out / OWN_FOLDER / "lock")

    def is_begun(self) -> bool:
        """Whether the folder's manifest has this run's model and settings."""
        with suppress(FileNotFoundError, ValueError):
            return bool(json.loads((self.out / _MANIFEST).read_bytes()) == json.loads(self._manifest))
        return False

    def begin(self) -> None:
        """Write the manifest. Raises if the folder already holds results of another model or other settings."""
        (self.out / OWN_FOLDER).mkdir(parents=True, exist_ok=True)
        with self._lock:
            if self.is_begun():
                return
            if (self.out / _MANIFEST).exists() and any(self.out.rglob(f"*{_ARRAYS}")):
                raise BadConfiguration(
                    f"{self.out} holds the results of another model or other settings, which {_MANIFEST} lists: "
                    "choose another -o."
                )
            write_files({self.out / _MANIFEST: self._manifest})

    def origin(self, path: Path, content: bytes | Path) -> Origin:
        return Origin(sha256(self._manifest), sha256(content), os.path.realpath(path))

    def _path(self, name: str, suffix: str) -> Path:
        return self.out / f"{result_name(name, self.has_ranking)}{suffix}"

    def is_done(self, name: str, origin: Origin) -> bool:
        """Whether these bytes are known to have their result. Raises if another input's is known to be there."""
        path = self._path(name, _ARRAYS)
        found = _stored_origin(path)
        if found is None:
            is_right = path.is_file() and self._mark(path, origin).exists()
        else:
            self._check_replaceable(path, found, origin)
            is_right = _is_same_work(found, origin)
        return is_right and (not self.has_ranking or self._path(name, _RANKING).is_file())

    def save(self, name: str, origin: Origin, results: Mapping[str, bytes | IO[bytes]]) -> bool:
        """Write an input's results. Returns False, and leaves the arrays, if equal ones with no origin are there."""
        path = self._path(name, _ARRAYS)
        files = {self._path(name, suffix): content for suffix, content in results.items()}
        with self._lock:
            # Another run may have begun with other settings, or written this result, since this one looked.
            self.begin()
            path.parent.mkdir(parents=True, exist_ok=True)
            if found := _stored_origin(path):
                self._check_replaceable(path, found, origin)
            elif path.is_file() and _are_equal_arrays(path, from_start(results[_ARRAYS])):
                write_files({target: content for target, content in files.items() if not target.exists()})
                self._mark(path, origin).touch()
                return False
            elif not self.overwrite and not _is_vacant(path):
                raise ConflictError(path, "does not say which input it came from, and is not this one's result")
            if self.has_ranking and not self.overwrite:
                _check_is_ranking(self._path(name, _RANKING), from_start(results[_RANKING]).read())
            write_files(files | {path: _with_origin(from_start(results[_ARRAYS]), origin)})
        return True

    def _check_replaceable(self, path: Path, found: Origin, origin: Origin) -> None:
        """A result may be replaced by that of the same bytes, or of the same file after an edit."""
        if self.overwrite:
            return
        if found.run_sha256 != origin.run_sha256:
            raise ConflictError(path, "is the result of another model or other settings")
        if found.input_sha256 != origin.input_sha256 and found.input_path != origin.input_path:
            raise ConflictError(path, f"is the result of another file, {found.input_path}")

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
