"""What a valid name is, and making one from the path of a file or of a bundle's member."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import PurePosixPath

from litesplit.errors import MalformedRequest
from litesplit.store.names import NAME

LONGEST_NAME = 63
_HASH_DIGITS, _KEPT_START = 8, 30


def check_name(name: str) -> None:
    if not NAME.fullmatch(name) or name == "stats":
        raise MalformedRequest(
            f"{name[:80]!r} cannot be a name: use up to 63 letters, digits, dots, dashes and underscores, "
            "starting with a letter or a digit, and not 'stats'."
        )


def plain(text: str) -> str:
    """The text in the characters that a name may have. It may be too long for one."""
    name = re.sub(r"[^A-Za-z0-9._-]+", "_", text).lstrip("._-") or "model"
    return "stats-2" if name == "stats" else name


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:_HASH_DIGITS]


def _name_from(text: str) -> str:
    """A valid name. In one that is too long, a hash of the text takes the place of the middle."""
    if len(name := plain(text)) <= LONGEST_NAME:
        return name
    start = f"{name[:_KEPT_START]}-{_hash(text)}-"
    return start + name[len(start) - LONGEST_NAME :]


def file_name(path: PurePosixPath) -> str:
    """The name of a file at that path within a loaded folder. A hash stands in for letters that no name may have."""
    text = ".".join((*path.parent.parts, path.stem))
    return _name_from(text if text.isascii() else f"{plain(text)}-{_hash(text)}")


def _with_folders(path: str) -> str:
    member = PurePosixPath(path)
    folders = (re.sub(r"(?i)\.(task|zip)$", "", part) for part in member.parent.parts if part.strip("./"))
    return ".".join((*folders, member.stem))


# From the shortest to the one that no two paths share.
_MEMBER_FORMS: tuple[Callable[[str], str], ...] = (
    lambda path: PurePosixPath(path).stem,
    _with_folders,
    lambda path: f"{_with_folders(path)}-{_hash(path)}",
)


def member_names(name: str, paths: Collection[str]) -> dict[str, str]:
    """The name of each model in a file that is stored under `name`, by its path. A lone model's path is empty.

    Members that would share a name all take a longer form, so their order does not matter.
    """
    forms = dict.fromkeys(paths, 0)
    while True:
        names = {path: _name_from(f"{name}.{_MEMBER_FORMS[forms[path]](path)}") if path else name for path in paths}
        counts = Counter(names.values())
        if not (sharing := sorted(path for path in paths if counts[names[path]] > 1)):
            return names
        if not (lengthened := [path for path in sharing if forms[path] + 1 < len(_MEMBER_FORMS)]):
            raise MalformedRequest(f"The bundle's {sharing[0][-120:]!r} would share its name with another: rename it.")
        for path in lengthened:
            forms[path] += 1
