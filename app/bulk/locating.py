"""Finding the inputs of entries with no path: those of 0.2.0, and those rebuilt from results that have moved."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from litesplit.bulk.inputs import BulkInputs, InputFile, sha256
from litesplit.bulk.journal import Journal, JournalEntry, located_at

NO_PATH = "An earlier release wrote results that do not say where their files are now."
_EDITED = f"{NO_PATH} The rest of their folder matches, so these count as edited, and their results are replaced."
_RENAMED = f"{NO_PATH} Those of a folder with another name have the same bytes, so they count as these files'."
_TWICE = f"{NO_PATH} Some under a second name have the same bytes, and are kept: start afresh to have each only once."


class _PossibleOwner(NamedTuple):
    """An input that has no known results, and whose path ends as some result's name does."""

    file: InputFile
    sha256: str
    # The results whose whole name it may have had, the likeliest first.
    named: list[JournalEntry]
    # The results' names that it ends in, less their first folder, each with the folder that it has in its place.
    folders: dict[str, str]


def locate_inputs(
    journal: Journal, files: BulkInputs, folder: Path, note: Callable[[str, str], None]
) -> list[JournalEntry]:
    """The entries whose paths these inputs show. `folder` holds the results, and `note` gets each assumption."""
    if not (unknown := {entry.name: entry for entry in journal.without_path()}):
        return []
    candidates = list(_candidates(unknown, journal, files))
    located: dict[str, JournalEntry] = {}
    taken: set[str] = set()

    def locate(entry: JournalEntry | None, file: InputFile) -> bool:
        if not entry or entry.name in located or file.real in taken:
            return False
        located[entry.name] = located_at(entry, file.real)
        taken.add(file.real)
        return True

    pairs = [(entry, each) for each in candidates for entry in each.named]
    pairs.sort(key=lambda pair: pair[0].name != pair[1].file.name)
    for entry, each in pairs:
        if entry.sha256 == each.sha256:
            locate(entry, each.file)
    old_names = _old_folder_names(unknown.values(), candidates, folder)
    for each in candidates:
        for rest, path in each.folders.items():
            for name in (f"{root}/{rest}".lstrip("/") for root in old_names.get(path, ())):
                if locate(unknown.get(name), each.file) and unknown[name].sha256:
                    note(each.file.name, _RENAMED if unknown[name].sha256 == each.sha256 else _EDITED)
    for entry, each in pairs:
        if not entry.sha256:
            locate(entry, each.file)
        elif entry.sha256 == each.sha256 and entry.name not in located:
            note(each.file.name, _TWICE)
    # A folder has a result of its own only if it could not be listed.
    for given in files.roots:
        if given.name in unknown and not unknown[given.name].sha256 and os.path.isdir(given.real):  # noqa: PTH112
            locate(unknown[given.name], given)
    return list(located.values())


def _split(name: str) -> tuple[str, str]:
    """The name's first folder, which may be none, and the rest."""
    root, _, rest = name.partition("/")
    return (root, rest) if rest else ("", name)


def _candidates(unknown: Mapping[str, JournalEntry], journal: Journal, files: BulkInputs) -> Iterator[_PossibleOwner]:
    rests = {_split(name)[1] for name in unknown}
    for file in files.walk():
        possible = file.possible_names()
        folders = {rest: _folder_before(rest, file) for rest in possible if rest in rests}
        # The run itself reports a file that cannot be read.
        with suppress(OSError):
            if folders and not journal.at(file) and file.path.is_file():
                named = [unknown[name] for name in sorted(possible, key=len, reverse=True) if name in unknown]
                yield _PossibleOwner(file=file, sha256=sha256(file.path), named=named, folders=folders)


def _folder_before(ending: str, file: InputFile) -> str:
    whole = file.real if file.real.endswith(os.path.normpath(f"/{ending}")) else str(file.path)
    return whole[: -len(ending)]


def _old_folder_names(
    unknown: Collection[JournalEntry], candidates: list[_PossibleOwner], folder: Path
) -> dict[str, list[str]]:
    """By the path of a folder of inputs, the first folders of names that stand for it."""
    totals = Counter[str]()
    roots = defaultdict[tuple[str, str], list[str]](list)
    for entry in unknown:
        root, rest = _split(entry.name)
        totals[root] += bool(entry.sha256)
        roots[rest, entry.sha256].append(root)
    equal = Counter(
        (root, path)
        for each in candidates
        for rest, path in each.folders.items()
        for root in roots.get((rest, each.sha256), ())
    )
    found = defaultdict[str, list[str]](list)
    for (root, path), count in equal.items():
        if _had_name(path, root, count / totals[root], folder):
            found[path].append(root)
    return found


def _had_name(path: str, name: str, equal_share: float, folder: Path) -> bool:
    """Whether the folder at `path` is the one that had this name, given the share of its results that have its bytes.

    That takes more than half, or half if it lies beside the results, and no other folder of the name nearby.
    """
    if equal_share < 0.5:
        return False
    places = (parent / name for parent in (folder, Path(), Path(path).parent))
    is_it = {place: place.samefile(path) for place in places if name and os.path.isdir(place)}  # noqa: PTH112
    return all(is_it.values()) and (equal_share > 0.5 or folder / name in is_it)
