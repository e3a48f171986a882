"""The folder of `predict --draw`, in which a drawing is replaced only by that of the same file."""

import os
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path

from filelock import FileLock

from litesplit.bulk.input_names import InputNames, Source
from litesplit.bulk.inputs import OWN_FOLDER, Input
from litesplit.bulk.replacing import write_files
from litesplit.bulk.result_folder import name_before
from litesplit.engine.tasks.postprocess.drawing import MASK_SUFFIX, SUFFIXES

_ALL_SUFFIXES = (*SUFFIXES, MASK_SUFFIX)
# The mask of `a` would lie where the drawing of `a.mask` does.
_MASK_PART = MASK_SUFFIX.rpartition(".")[0]


class DrawingFolder:
    """Any number of runs may share one folder: each writes under one lock."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        """With `overwrite`, a file that is not known to be any input's drawing may be replaced."""
        self._folder = folder
        self._overwrite = overwrite
        self._lock = FileLock(folder / OWN_FOLDER / "drawings.lock")
        self.names = InputNames(folder / OWN_FOLDER / "drawings.names", self._has_files)
        (folder / OWN_FOLDER).mkdir(parents=True, exist_ok=True)
        with self._lock:
            self.names.refresh()

    def adopt(self, sources: Iterable[Source]) -> None:
        """Take the drawings under these names, unless they are known to be others', as those of these files."""
        with self._lock:
            self.names.refresh()
            self.names.add(*(each for each in sources if self._has_files(each.name) and not self.names.get(each.name)))

    def is_drawn(self, file: Input, digest: str, is_picture: bool) -> bool:
        own = self.names.own(file, digest)
        if not own or own.sha256 != digest or (is_picture and not self._has_files(own.name, SUFFIXES)):
            return False
        if own.path != file.real:
            with self._lock:
                self.names.refresh()
                self.names.add(own._replace(path=file.real))
        return True

    def is_free(self, name: str, file: Input) -> bool:
        """Whether the name is no other file's, and would not put drawings among the inputs."""
        if any(map(self.names.get, {name, name + _MASK_PART, name.removesuffix(_MASK_PART)})):
            return False
        return name == file.name or os.path.realpath(self._folder / name) != file.real

    def save(self, name: str, file: Input, digest: str, drawings: Mapping[str, bytes]) -> str:
        """Write the file's drawings where its earlier ones are, or else under `name` or a longer one. Returns which."""
        with self._lock:
            self.names.refresh()
            own = self.names.own(file, digest)
            name = own.name if own else self._new_name(name, file, drawings)
            self._path(name, MASK_SUFFIX).parent.mkdir(parents=True, exist_ok=True)
            write_files({self._path(name, suffix): content for suffix, content in drawings.items()})
            # An edit may have changed the picture's format, and so its drawing's.
            for suffix in SUFFIXES if own and own.sha256 != digest else ():
                if suffix not in drawings:
                    self._path(name, suffix).unlink(missing_ok=True)
            if (source := Source(name, file.real, digest)) != own:
                self.names.add(source)
        return name

    def _new_name(self, wanted: str, file: Input, drawings: Mapping[str, bytes]) -> str:
        for name in wanted, *file.possible_names():
            if self._holds(name, drawings) and self.is_free(name, file):
                return name
        free = (name for name in chain([wanted], file.longer_names()) if self.is_free(name, file))
        return next(name for name in free if self._overwrite or not self._has_files(name))

    def _holds(self, name: str, drawings: Mapping[str, bytes]) -> bool:
        """Whether these very drawings are under the name, or some of them and no others, as a kill may leave it."""
        there = [suffix for suffix in drawings if os.path.isfile(self._place(name, suffix))]  # noqa: PTH113
        return bool(there) and all(self._path(name, suffix).read_bytes() == drawings[suffix] for suffix in there)

    def _has_files(self, name: str, suffixes: Iterable[str] = _ALL_SUFFIXES) -> bool:
        return any(os.path.exists(self._place(name, suffix)) for suffix in suffixes)  # noqa: PTH110

    def _place(self, name: str, suffix: str) -> str:
        return f"{self._folder}/{name_before(name, MASK_SUFFIX)}{suffix}"

    def _path(self, name: str, suffix: str) -> Path:
        return Path(self._place(name, suffix))
