"""The folder of `predict --draw`, in which a drawing is replaced only by that of the same file."""

import os
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING

from litesplit.bulk.inputs import InputFile, LoadedInput, sha256
from litesplit.bulk.journal import Journal, JournalEntry
from litesplit.bulk.pipelines import ResultPart
from litesplit.bulk.progress import Reporter
from litesplit.bulk.replacing import write_files
from litesplit.bulk.sinks.sink import ResumableSink, SinkError, failing_alone, name_before
from litesplit.config import Limits
from litesplit.engine.media.formats import START_BYTES, Kind, format_of
from litesplit.engine.tasks.postprocess.drawing import MASK_SUFFIX, SUFFIXES, VIDEO_SUFFIX
from litesplit.engine.tasks.settings import Task
from litesplit.errors import LitesplitError

if TYPE_CHECKING:
    from litesplit.bulk.sinks.drawn_videos import DrawnVideo

Drawings = Mapping[str, bytes | IO[bytes]]
_ALL_SUFFIXES = (*SUFFIXES, MASK_SUFFIX)
# The mask of `a` would lie where the drawing of `a.mask` does.
_MASK_PART = MASK_SUFFIX.rpartition(".")[0]
_PLACE_TAKEN = (
    "The drawing has another name than the results: it had that before, or its place holds another input's drawing or "
    "a file of unknown origin, such as an earlier release's drawing, which only --overwrite replaces."
)


class DrawingFolder(ResumableSink):
    """Any number of runs may share one folder: each writes under the journal's lock."""

    def __init__(
        self, *, folder: Path, task: Task, takes_pictures: bool, limits: Limits, overwrite: bool, reporter: Reporter
    ) -> None:
        """With `overwrite`, a file that is not known to be any input's drawing may be replaced."""
        self.path = folder
        self.journal = Journal(folder, "drawings", has_results=self._has_files)
        self._draws_arrays = task in (Task.IMAGE, Task.SEGMENTATION)
        self._draws_frames = takes_pictures
        self._limits = limits
        # That of the input whose results are coming.
        self._video: DrawnVideo | None = None
        self._overwrite = overwrite
        self._reporter = reporter

    def is_free(self, name: str, file: InputFile) -> bool:
        """Whether the name is no other file's, and would not put drawings among the inputs."""
        if any(map(self.journal.get, {name, name + _MASK_PART, name.removesuffix(_MASK_PART)})):
            return False
        return name == file.name or os.path.realpath(self.path / name) != file.real

    def is_done(self, loaded: LoadedInput, entry: JournalEntry | None) -> bool:
        found = format_of(loaded.as_file().read(START_BYTES))
        if (kind := loaded.kind) is Kind.IMAGE or (found and found.may_be_video and self._draws_frames):
            return bool(entry and super().is_done(loaded, entry) and self._has_files(entry.name, SUFFIXES))
        return super().is_done(loaded, entry) or not (kind is Kind.ARRAY and self._draws_arrays)

    def write(self, part: ResultPart) -> None:
        if not any(result.frame is not None for result in part.predictions):
            return
        # It imports PyAV, which takes a while.
        from litesplit.bulk.sinks.drawn_videos import DrawnVideo

        try:
            with failing_alone("write"):
                self._video = self._video or DrawnVideo(part.input.as_file(), self._limits, str(self.path))
                self._video.add(part.predictions)
        except LitesplitError as error:
            raise SinkError(str(error)) from error

    def commit(self, last: ResultPart) -> None:
        video, self._video = self._video, None
        if video:
            with closing(video), failing_alone("write"):
                self._keep(last, {VIDEO_SUFFIX: video.finished()})
        elif last.drawings:
            self._keep(last, last.drawings)

    def fail(self, last: ResultPart) -> bool:
        """What could be drawn of a damaged video is kept, unless that would replace an earlier drawing."""
        if self._video and not self.journal.find(last.input.file):
            # The input is reported as failed in any case.
            with suppress(SinkError):
                self.commit(last)
        elif self._video:
            self._video.close()
            self._video = None
        return False

    def _keep(self, last: ResultPart, drawings: Drawings) -> None:
        """Write the drawings where the file's earlier ones are, or else under the results' name or a longer one."""
        file = last.input.file
        with failing_alone("write"), self.journal.locked():
            entry = self.journal.find(file)
            name = entry.name if entry else self._new_name(last.input.name, file, drawings)
            self._path(name, MASK_SUFFIX).parent.mkdir(parents=True, exist_ok=True)
            write_files({self._path(name, suffix): content for suffix, content in drawings.items()})
            if not entry or entry.sha256 != file.sha256:
                # An edit may have changed the picture's format, and so its drawing's.
                for suffix in set(SUFFIXES) - set(drawings) if entry else ():
                    self._path(name, suffix).unlink(missing_ok=True)
                self.journal.add(JournalEntry(name, file.real, file.sha256))
        if name != last.input.name:
            self._reporter.note(f"{last.input.name}, as {name}", _PLACE_TAKEN)

    def _new_name(self, wanted: str, file: InputFile, drawings: Drawings) -> str:
        for name in wanted, *file.possible_names():
            if self._holds(name, drawings) and self.is_free(name, file):
                return name
        free = (name for name in chain([wanted], file.longer_names()) if self.is_free(name, file))
        return next(name for name in free if self._overwrite or not self._has_files(name))

    def _holds(self, name: str, drawings: Drawings) -> bool:
        """Whether these very drawings are under the name, or some of them and no others, as a kill may leave it."""
        there = [suffix for suffix in drawings if os.path.isfile(self._place(name, suffix))]  # noqa: PTH113
        return bool(there) and all(sha256(self._path(name, suffix)) == sha256(drawings[suffix]) for suffix in there)

    def _has_files(self, name: str, suffixes: Iterable[str] = _ALL_SUFFIXES) -> bool:
        return any(os.path.exists(self._place(name, suffix)) for suffix in suffixes)  # noqa: PTH110

    def _place(self, name: str, suffix: str) -> str:
        return f"{self.path}/{name_before(name, MASK_SUFFIX)}{suffix}"

    def _path(self, name: str, suffix: str) -> Path:
        return Path(self._place(name, suffix))
