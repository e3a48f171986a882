"""Finding the files of results that have a name and a hash but no path, as those of earlier releases do."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from litesplit.cli.bulk_files import BulkFiles, Input, sha256
from litesplit.cli.input_names import InputNames, Source

NO_PATH = "An earlier release wrote results that do not say where their files are now."
_EDITED = f"{NO_PATH} The rest of their folder matches, so these count as edited, and their results are replaced."
_RENAMED = f"{NO_PATH} Those of a folder with another name have the same bytes, so they count as these files'."
_TWICE = f"{NO_PATH} Some under a second name have the same bytes, and are kept: start afresh to have each only once."


class _Pair(NamedTuple):
    """A result, and an input whose path ends as the result's name does, after the name's first folder."""

    source: Source
    file: Input
    is_equal: bool
    # That first folder, and the folder that is in its place in the input's path.
    roots: tuple[str, str]


def locate_sources(
    names: InputNames, files: BulkFiles, folder: Path, note: Callable[[str, str], None], with_failed: bool
) -> list[Source]:
    """The sources whose paths these inputs show. `folder` holds the results, and `note` gets each assumption."""
    unknown = [source for source in names.without_path() if source.sha256 or with_failed]
    pairs = list(_pairs(unknown, names, files)) if unknown else []
    located, taken = dict[str, Source](), set[str]()

    def locate(pair: _Pair) -> bool:
        if pair.source.name in located or pair.file.real in taken:
            return False
        located[pair.source.name] = pair.source._replace(path=pair.file.real)
        taken.add(pair.file.real)
        return True

    pairs.sort(key=lambda pair: (pair.source.name != pair.file.name, -len(pair.source.name)))
    by_name = [pair for pair in pairs if _is_named(pair)]
    for pair in by_name:
        if pair.is_equal:
            locate(pair)
    same_roots = _same_roots(unknown, pairs, folder)
    for pair in pairs:
        if pair.roots in same_roots and locate(pair) and pair.source.sha256:
            note(pair.file.name, _RENAMED if pair.is_equal else _EDITED)
    for pair in by_name:
        if not pair.source.sha256:
            locate(pair)
        elif pair.is_equal and pair.source.name not in located:
            note(pair.file.name, _TWICE)
    roots = {root.name: root.real for root in files.roots if os.path.isdir(root.real)}  # noqa: PTH112
    for source in unknown:
        if not source.sha256 and source.name in roots:
            located[source.name] = source._replace(path=roots[source.name])
    return list(located.values())


def _is_named(pair: _Pair) -> bool:
    return pair.source.name == pair.file.name or pair.source.name in pair.file.possible_names()


def _split(name: str) -> tuple[str, str]:
    """The name's first folder, which may be none, and the rest."""
    root, _, rest = name.partition("/")
    return (root, rest) if rest else ("", name)


def _pairs(unknown: Sequence[Source], names: InputNames, files: BulkFiles) -> Iterator[_Pair]:
    by_rest = defaultdict[str, list[Source]](list)
    for source in unknown:
        by_rest[_split(source.name)[1]].append(source)
    for file in files.walk():
        rests = [rest for rest in file.possible_names() if rest in by_rest]
        if not rests or names.at(file):
            continue
        # The run itself reports a file that cannot be read.
        with suppress(OSError):
            digest = sha256(file.path) if file.path.is_file() else None
            for rest in rests if digest else ():
                whole = file.real if file.real.endswith(os.path.normpath(f"/{rest}")) else str(file.path)
                for source in by_rest[rest]:
                    yield _Pair(source, file, source.sha256 == digest, (_split(source.name)[0], whole[: -len(rest)]))


def _same_roots(unknown: Sequence[Source], pairs: Sequence[_Pair], folder: Path) -> set[tuple[str, str]]:
    """Each first folder of the names, with the folder that it stands for."""
    totals = Counter(_split(source.name)[0] for source in unknown if source.sha256)
    equal = Counter(pair.roots for pair in pairs if pair.is_equal)
    return {roots for roots, count in equal.items() if _is_same_root(*roots, count / totals[roots[0]], folder)}


def _is_same_root(name: str, path: str, equal_share: float, folder: Path) -> bool:
    """Whether the folder at `path` is the one that had this name, given the share of its results that have its bytes.

    That takes more than half, or half if it lies beside the results, and no other folder of the name nearby.
    """
    places = (parent / name for parent in (folder, Path(), Path(path).parent))
    is_it = {place: place.samefile(path) for place in places if name and os.path.isdir(place)}  # noqa: PTH112
    return all(is_it.values()) and (equal_share > 0.5 or (equal_share == 0.5 and folder / name in is_it))
