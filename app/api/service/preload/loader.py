"""Reading the files of `--load`, storing their models, and moving their names."""

import asyncio
import logging
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from litesplit.api.service.catalog import Catalog
from litesplit.api.service.counters import Counters
from litesplit.api.service.names.rollouts import check_takeover, move_name
from litesplit.api.service.preload.ownership import Claim, Found, after_load, claims, numbered, owners, takes_name
from litesplit.api.service.unpacking import Described, models_in
from litesplit.config import Config
from litesplit.errors import BadConfiguration, IncompatibleModel, InvalidModel, NameMoved, TooLarge
from litesplit.store.names import HistoryEntry, LoadOrigin, holder
from litesplit.workers.ipc.messages import INSPECTION
from litesplit.workers.ipc.supervision import WorkerSpec
from litesplit.workers.pool.link import LocalLink
from litesplit.workers.pool.routing import Pool

log = logging.getLogger(__name__)
_START_SECONDS = 60
_POLL_SECONDS = 0.005


class _OwnName(NamedTuple):
    """A name that belongs to a model's file, with its history at the start, and whether the model takes it."""

    name: str
    history: list[HistoryEntry]
    is_taken: bool


def _files(paths: Sequence[Path]) -> Iterator[tuple[Path, Path]]:
    """Each file, and its path within the folder that is loaded."""
    for path in paths:
        if not path.is_dir():
            yield path, Path(path.name)
            continue
        found = [file for file in path.rglob("[!.]*") if file.suffix.lower() in (".tflite", ".task") and file.is_file()]
        if not found:
            log.warning("%s holds no .tflite or .task file", path)
        yield from ((file, file.relative_to(path)) for file in sorted(found))


async def preload(config: Config, specs: Sequence[WorkerSpec], counters: Counters) -> list[str]:
    """Store the files of `--load`, and return a name or id for each model to warm."""
    pool = Pool([LocalLink(spec) for spec in specs if spec.role == INSPECTION], config.limits)
    try:
        # Wait for the worker, so that its start does not count against the first file's deadline.
        give_up = time.monotonic() + _START_SECONDS
        while any(worker.state == "starting" for worker in pool.workers) and time.monotonic() < give_up:
            await asyncio.sleep(_POLL_SECONDS)
        return await _load(Catalog(config, pool, counters), config.load)
    finally:
        pool.close()


async def _load(catalog: Catalog, paths: Sequence[Path]) -> list[str]:
    """Store and name the files. A bad one in a folder is skipped, but one that was named stops the server."""
    with ExitStack() as opened:
        # All is read and decided before anything is stored, so that no file's fate depends on those before it.
        files = [
            await _read(catalog, path, relative, opened, is_named=path in paths)
            for path, relative in dict.fromkeys(_files(paths))
        ]
        bundles = {found for models in files for found, model in models.items() if model and "members" in model.record}
        names = await _own_names(catalog, [list(models) for models in files], paths, bundles)
        to_warm: dict[str, str] = {}
        for models in files:
            readable = {found: model for found, model in models.items() if model}
            to_warm |= await _store(catalog, readable, names)
    return list(to_warm.values())


async def _read(
    catalog: Catalog, path: Path, relative: Path, opened: ExitStack, is_named: bool
) -> dict[Found, Described | None]:
    """The file's models. One that cannot be read stands as a model with no id and no description."""
    origin = LoadOrigin(
        host=socket.gethostname(), absolute_path=str(path.absolute()), relative_path=relative.as_posix(), member=""
    )
    try:
        changed_at = max(path.stat().st_ctime, path.lstat().st_ctime)
        models = await models_in(catalog, opened.enter_context(path.open("rb")), opened)
    except (OSError, InvalidModel, TooLarge) as error:
        problem = f"Cannot load {path}: {getattr(error, 'strerror', error)}"
        if is_named:
            raise BadConfiguration(problem) from error
        log.error("%s", problem)
        return {Found(origin=origin, model_id="", is_new=False, changed_at=0): None}
    return {
        Found(
            origin=origin._replace(member=member),
            model_id=model.record["id"],
            is_new=await catalog.call_store(catalog.store.record, model.record["id"]) is None,
            changed_at=changed_at,
        ): model
        for member, model in models.items()
    }


async def _own_names(
    catalog: Catalog, files: list[list[Found]], paths: Sequence[Path], bundles: set[Found]
) -> dict[Found, list[_OwnName]]:
    """The names that belong to each model. A name that could belong to several is given to none."""
    loads = await catalog.call_store(catalog.store.loads)
    named = {str(path.absolute()) for path in paths}
    claimed = claims(files, loads)
    own: dict[Found, list[_OwnName]] = {found: [] for models in files for found in models}
    histories = await asyncio.gather(*map(catalog.history, claimed))
    for (name, every), history in zip(claimed.items(), histories, strict=True):
        # `face.tflite` keeps its name beside `face.task`.
        claimants = {found: claim for found, claim in every.items() if found not in bundles} or every
        load = loads.get(name) if history else None
        has_namesake = bool(history and not load and await catalog.history(numbered(name, 2)))
        best = sorted(owners(claimants, history, load, has_namesake), key=lambda found: found.origin)
        if len({found.model_id for found in best}) > 1:
            problem = f"The name {name!r} could mean {' or '.join(map(str, best))}, so none of them takes it"
            if not history and any(
                claimants[each] is Claim.PATH and each.origin.absolute_path in named for each in best
            ):
                raise BadConfiguration(f"{problem}: rename one, or --load a folder that holds both.")
            log.warning("%s", problem)
        elif best:
            own[best[0]].append(_OwnName(name, history, takes_name(best[0], history, load)))
        elif history and (others := [found for found, claim in claimants.items() if claim < Claim.KEPT]):
            log.warning(
                "The name %r was given to %s, so %s does not take it: to free it, DELETE /names/%s and start again",
                name,
                load.origin.absolute_path if load else "another file",
                others[0],
                name,
            )
    return own


async def _store(
    catalog: Catalog, models: dict[Found, Described], names: dict[Found, list[_OwnName]]
) -> dict[str, str]:
    """Store one file's models, and move their names. Returns a name, or else the id, for each model to warm."""
    for model in models.values():
        await catalog.add(*model)
    is_refused = False
    try:
        for found, model in models.items():
            for name, history, is_taken in names[found]:
                if is_taken:
                    await check_takeover(catalog, name, history, model.record)
    except IncompatibleModel as error:
        log.error("%s moves no name. %s", found.origin.absolute_path, error)
        is_refused = True
    to_warm: dict[str, str] = {}
    for found, model in models.items():
        if not names[found]:
            log.error("Loaded %s with no name, as %s: rename the file to give it one", found, found.model_id)
            to_warm.setdefault(found.model_id, found.model_id)
        for own in names[found]:
            if held := holder(own.history) if is_refused else await _settle(catalog, found, model, own):
                to_warm.setdefault(held, own.name)
    return to_warm


async def _settle(catalog: Catalog, found: Found, model: Described, own: _OwnName) -> str:
    """Move the name if the model takes it, and record the load. Returns the id of the model that the name serves."""
    if own.is_taken:
        # Another server may have moved it since. The log then says where it stays.
        with suppress(NameMoved):
            await move_name(catalog, own.name, own.history, model.record)
    held = holder(history := await catalog.history(own.name))
    given = history[0] if own.is_taken and held == found.model_id else None
    await catalog.call_store(catalog.store.note_load, own.name, partial(after_load, found, given))
    if held == found.model_id:
        log.info("Loaded %s as %s", found, own.name)
    else:
        log.warning(
            "The name %r stays on model %s, to which it was moved. To serve %s instead, PUT /names/%s with the id %s",
            own.name,
            held,
            found,
            own.name,
            found.model_id,
        )
    return held
