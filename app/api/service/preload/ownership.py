"""The rules of `--load`: which file each name belongs to, and whether that file moves it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import IntEnum
from pathlib import PurePosixPath

from litesplit.api.service.names.spelling import LONGEST_NAME, file_name, member_names, plain
from litesplit.store.names import HistoryEntry, Load, LoadOrigin, holder, timestamp

# In a store with no record of loads, a member's name starts with this many characters of its bundle's.
_OLD_BUNDLE_NAME = 40


@dataclass(frozen=True, slots=True)
class Found:
    """A model in one of the files to load."""

    origin: LoadOrigin
    # Empty if the file cannot be read. It keeps its names from other files all the same.
    model_id: str
    # Whether the store lacked it when the server started.
    is_new: bool
    # When the file was last written or replaced, in seconds since the epoch.
    changed_at: float

    def __str__(self) -> str:
        return "/".join(filter(None, (self.origin.absolute_path, self.origin.member)))


class Claim(IntEnum):
    """Why a model may have a name. The lowest wins a name that is free."""

    PATH = 0
    # The file's name without its folders.
    SHORT = 1
    # Such as `model-2`. It is never given, but a store may have it from an earlier start.
    KEPT = 2


def claims(files: Sequence[Sequence[Found]], loads: Mapping[str, Load]) -> dict[str, dict[Found, Claim]]:
    """For each name, the models that may have it. `files` has the models of each file."""
    claimed: dict[str, dict[Found, Claim]] = defaultdict(dict)
    paths = [PurePosixPath(models[0].origin.relative_path) for models in files]
    shorts = [plain(path.stem)[:LONGEST_NAME] for path in paths]
    namesakes = Counter(shorts)
    recorded = defaultdict(list)
    for name, load in loads.items():
        recorded[load.origin.relative_path, load.origin.member].append(name)
    for models, path, short in zip(files, paths, shorts, strict=True):
        members = {found.origin.member: found for found in models}
        for claim, prefix in (Claim.PATH, file_name(path)), (Claim.SHORT, short):
            for member, name in member_names(prefix, members).items():
                claimed[name].setdefault(members[member], claim)
        for member, found in members.items():
            for name in *_numbered_names(short, namesakes[short], member, members), *recorded[str(path), member]:
                claimed[name].setdefault(found, Claim.KEPT)
    return claimed


def numbered(name: str, number: int) -> str:
    """What a store with no record of loads calls the file with that number among those of one name."""
    end = f"-{number}" if number > 1 else ""
    return name[: LONGEST_NAME - len(end)] + end


def _numbered_names(short: str, namesakes: int, member: str, members: Collection[str]) -> Iterator[str]:
    """The names that a store with no record of loads may have for a model, whose namesakes were numbered in order."""
    stem = PurePosixPath(member).stem
    twins = sum(PurePosixPath(other).stem == stem for other in members)
    for name in (numbered(short, index + 1) for index in range(namesakes)):
        within = plain(f"{name[:_OLD_BUNDLE_NAME]}.{stem}")
        yield from (numbered(within, index + 1) for index in range(twins)) if member else [name]


def owners(
    claimants: Mapping[Found, Claim], history: list[HistoryEntry], load: Load | None, has_namesake: bool
) -> list[Found]:
    """The models with the best right to a name. It belongs to none unless they all have the same bytes.

    `has_namesake` says that the store has the same name with a number, so that it may have been another file's.
    """
    if not history:
        readable = {found: claim for found, claim in claimants.items() if found.model_id and claim < Claim.KEPT}
        return [found for found, claim in readable.items() if claim == min(readable.values())]
    if load:
        return _recorded_owners(claimants, load)
    for entry in history:
        if holders := [found for found in claimants if found.model_id == entry.model_id]:
            return holders
    return list(claimants) if min(claimants.values()) <= (Claim.PATH if has_namesake else Claim.SHORT) else []


def _recorded_owners(claimants: Collection[Found], load: Load) -> list[Found]:
    """The models that are most like the one that the name was given to: by place, and failing that by bytes."""
    known = load.origin

    def likeness(found: Found) -> tuple[bool, bool, bool]:
        is_same_member = found.origin.member == known.member
        return (
            is_same_member and found.origin.absolute_path == known.absolute_path,
            is_same_member and found.origin.relative_path == known.relative_path,
            found.model_id in load.seen,
        )

    best = max(map(likeness, claimants))
    return [found for found in claimants if any(best) and likeness(found) == best]


def takes_name(found: Found, history: list[HistoryEntry], load: Load | None) -> bool:
    """Whether the model takes the name, which it does only if its file is known to be newer than the last move."""
    if not history:
        return True
    is_unmoved = bool(load and load.given == history[0])
    earlier = {entry.model_id for entry in history[1:]}.union(load.seen if load else ())
    if found.model_id not in earlier and (found.is_new or is_unmoved or found.model_id == holder(history)):
        return True
    # Bytes that are known may be another server's stale copy. They count only if this very file had others before.
    is_replaced = load is not None and load.origin == found.origin and load.model_id != found.model_id
    return is_replaced and (is_unmoved or timestamp(datetime.fromtimestamp(found.changed_at, UTC)) > history[0].at)


def after_load(found: Found, given: HistoryEntry | None, load: Load | None) -> Load:
    """The name's record once a start has found the model for it. `given` is its entry, if it took the name."""
    if load is None:
        return Load(origin=found.origin, model_id=found.model_id, given=given, seen=[found.model_id])
    load = load._replace(seen=load.seen if found.model_id in load.seen else [found.model_id, *load.seen])
    if given or load.origin == found.origin or load.model_id == found.model_id:
        return load._replace(origin=found.origin, model_id=found.model_id, given=given or load.given)
    return load
