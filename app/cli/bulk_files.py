"""The inputs of a bulk run, and the folder that mirrors them with results."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import orjson

from litesplit.errors import BadConfiguration

SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
    ".wav",
    ".npy",
    ".npz",
}
_MANIFEST = "litesplit-run.json"


class BulkFiles:
    """An input `photos/a/b.jpg` of the folder `photos` has the name `photos/a/b.jpg`, wherever that folder lies."""

    def __init__(self, roots: Sequence[Path], out: Path) -> None:
        self.out, self.roots = out.resolve(), dict[str, Path]()
        for root in (Path(os.path.abspath(root)) for root in roots):  # noqa: PTH100
            if (other := self.roots.setdefault(root.name, root)) != root:
                raise BadConfiguration(
                    f"{other} and {root} have one name, so their results would mix: name a folder above both."
                )
            if root.is_dir() and root.resolve() in (self.out, (self.out / root.name).resolve()):
                raise BadConfiguration(f"The results would go into {root} itself: choose another -o.")
        self.skipped = 0

    def resume(self, settings: Mapping[str, Any]) -> None:
        """Write the manifest. Raises if the folder already holds results of another model or other settings."""
        wanted, manifest = orjson.dumps(settings, default=list, option=orjson.OPT_INDENT_2), self.out / _MANIFEST
        if manifest.exists() and manifest.read_bytes() != wanted and any(self.out.rglob("*.npz")):
            raise BadConfiguration(
                f"{self.out} holds the results of another model or other settings, which {_MANIFEST} lists: "
                "choose another -o."
            )
        self.write(_MANIFEST, {"": wanted})

    def walk(self) -> Iterator[tuple[str, Path]]:
        """Each input's name and path. A folder that cannot be listed is yielded too, so that reading it fails."""
        self.skipped = 0
        for name, root in self.roots.items():
            yield from self._walk_folder(name, root) if root.is_dir() else [(name, root)]

    def _walk_folder(self, name: str, folder: Path) -> Iterator[tuple[str, Path]]:
        try:
            entries = os.scandir(folder)
        except OSError:
            yield name, folder
            return
        with entries:
            for entry in (entry for entry in entries if not entry.name.startswith(".")):
                path = Path(entry.path)
                if entry.is_dir():
                    real = path.resolve()
                    if real != self.out and not (entry.is_symlink() and any(p.resolve() == real for p in path.parents)):
                        yield from self._walk_folder(f"{name}/{entry.name}", path)
                elif path.suffix.lower() in SUFFIXES:
                    yield f"{name}/{entry.name}", path
                else:
                    self.skipped += 1

    def is_done(self, name: str, path: Path) -> bool:
        """Whether the input has a result that is newer than its last change."""
        try:
            result = (self.out / f"{name}.npz").stat()
            return result.st_size > 0 and result.st_mtime_ns >= path.stat().st_ctime_ns
        except OSError:
            return False

    def write(self, name: str, results: Mapping[str, bytes]) -> None:
        """Write each result atomically, through a temporary file."""
        for suffix, content in results.items():
            target = self.out / f"{name}{suffix}"
            target.parent.mkdir(parents=True, exist_ok=True)
            unfinished = target.with_name(".unfinished")
            unfinished.write_bytes(content)
            unfinished.replace(target)
