"""Moving a name to another model: at once, or after the model has been checked and warmed, or back."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from litesplit.api.codec.schemas.models import MoveRequest, RollbackRequest
from litesplit.api.service.catalog import FRESH_SECONDS, MODEL_FAULTS, Catalog
from litesplit.api.service.names.inheritance import inheritance
from litesplit.api.service.names.spelling import check_name
from litesplit.api.service.names.warming import Warmer
from litesplit.api.service.usage import Usage
from litesplit.errors import IncompatibleModel, LitesplitError, NameMoved, NoEarlierModel, UnknownModel
from litesplit.store.models import Record
from litesplit.store.names import HistoryEntry, holder, moved_to, rolled_back
from litesplit.store.objects import Folder

log = logging.getLogger(__name__)
_FORCE = 'send "force": true to move the name all the same'


async def check_takeover(catalog: Catalog, name: str, history: list[HistoryEntry], record: Record) -> None:
    """Raise `IncompatibleModel` if the model cannot run, and the one that has the name can."""
    if record["runnable"] or not history:
        return
    try:
        await catalog.check_runs(await catalog.record(holder(history)))
    except (UnknownModel, *MODEL_FAULTS):
        return
    raise IncompatibleModel(
        f"Model {record['id']} is stored but cannot run, so the name {name!r} stays on the model that does: "
        f'give it another name, or PUT /names/{name} with "force": true. {record["problem"]}'
    )


async def move_name(
    catalog: Catalog, name: str, history: list[HistoryEntry], record: Record, is_rollback: bool = False
) -> tuple[list[HistoryEntry], list[str]]:
    """Move the name to the model, and return its new history, with notes on the settings that the model inherits.

    Raises `NameMoved` unless the name is still as in `history`, against which the move was checked.
    """

    def moved(latest: list[HistoryEntry]) -> list[HistoryEntry]:
        if latest[:1] != history[:1]:
            raise NameMoved(f"The name {name!r} has been moved meanwhile: read it, and try again.")
        return rolled_back(latest) if is_rollback else moved_to(record["id"], latest)

    settings, notes = await inheritance(catalog, holder(history), record)
    after = await catalog.change_name(name, moved, settings)
    if holder(after) != holder(history):
        log.info("The name %s has moved from %s to %s", name, holder(history) or "no model", holder(after))
    for note in notes:
        log.info("%s: %s", name, note)
    return after, notes


@dataclass(slots=True)
class Rollouts:
    catalog: Catalog
    warmer: Warmer
    usage: Usage

    async def read(self, name: str) -> dict[str, Any]:
        return _described(name, await self._history(name))

    async def _history(self, name: str) -> list[HistoryEntry]:
        check_name(name)
        if history := await self.catalog.history(name):
            return history
        raise _unknown(name)

    async def move(self, name: str, request: MoveRequest) -> dict[str, Any]:
        check_name(name)
        record = await self.catalog.record(request.model_id)
        notes = None
        # Another server may move the name meanwhile, and the model is then checked against that one's.
        while True:
            present = holder(history := await self.catalog.history(name))
            _check_holder(name, present, request.if_model_id)
            if not request.force:
                await self._check_signatures(name, present, record)
            if notes is None:
                notes = await self._prepare(name, record, present, request)
            with suppress(NameMoved):
                return await self._commit(name, history, record, notes)

    async def roll_back(self, name: str, request: RollbackRequest) -> dict[str, Any]:
        """Move the name one step back. Signatures are not compared, since that restores the ones that callers had."""
        history = await self._history(name)
        _check_holder(name, present := holder(history), request.if_model_id)
        if len(history) < 2:
            raise NoEarlierModel(f"The name {name!r} has no earlier model: PUT the one that it should hold.")
        earlier = history[1].model_id
        try:
            record = await self.catalog.record(earlier)
            notes = await self._prepare(name, record, present, request)
            return await self._commit(name, history, record, notes, is_rollback=True)
        except UnknownModel:
            raise NoEarlierModel(
                f"The name {name!r} last held model {earlier}, which has been deleted: upload it again without a name "
                "and roll back, or PUT another model of the history."
            ) from None

    async def remove(self, name: str) -> None:
        def removed(history: list[HistoryEntry]) -> list[HistoryEntry]:
            if not history:
                raise _unknown(name)
            return []

        check_name(name)
        await self.catalog.change_name(name, removed)
        self.warmer.kept_warm.pop(name, None)
        log.info("Removed the name %s", name)

    async def _check_signatures(self, name: str, present: str, record: Record) -> None:
        if not (present and record["runnable"]):
            return
        try:
            before = await self.catalog.record(present)
        except (UnknownModel, *MODEL_FAULTS) as error:
            log.warning("The name %s leaves a model whose signatures cannot be read: %s", name, error)
            return
        difference = next(signature_differences(before["signatures"], record["signatures"]), None)
        if len(set(kinds := [each.get("landmarks") for each in (before, record)])) > 1:
            was, becomes = (f"a {kind} landmarker" if kind else "no landmarker" for kind in kinds)
            difference = f"it was {was} and would be {becomes}"
        if difference:
            raise IncompatibleModel(
                f"Callers of {name!r} might break, since {difference}: give the model another name, or {_FORCE}."
            )

    async def _prepare(self, name: str, record: Record, present: str, request: RollbackRequest) -> list[str]:
        """Check that the model runs, and warm it. Returns notes for the user."""
        try:
            await self.catalog.check_runs(record)
            if not request.warm:
                return []
            start = time.monotonic()
            notes = await self.warmer.warm(name, record, like=present)
        except MODEL_FAULTS as error:
            if request.force:
                return [f"The model cannot run. {error}"]
            raise IncompatibleModel(f"Model {record['id']} cannot run: choose another, or {_FORCE}. {error}") from error
        # Servers on Ray share their workers, and a folder seldom has a second server.
        if present and not (self.catalog.config.ray_address or isinstance(self.catalog.store.objects, Folder)):
            await self._let_others_warm(name, record["id"], time.monotonic() - start)
        return notes

    async def _let_others_warm(self, name: str, model_id: str, seconds: float) -> None:
        """Announce the name's next model, and give other servers as long to warm it as this one took.

        It comes after this server's own warm-up, so that a model which crashes costs the others no worker.
        """
        await self.catalog.announce(name, model_id)
        try:
            await asyncio.sleep(FRESH_SECONDS + seconds)
        finally:
            try:
                await self.catalog.announce(name, None)
            except LitesplitError as error:
                log.warning("The next model of the name %s stays announced: %s", name, error)

    async def _commit(
        self, name: str, history: list[HistoryEntry], record: Record, notes: list[str], is_rollback: bool = False
    ) -> dict[str, Any]:
        after, inherited = await move_name(self.catalog, name, history, record, is_rollback)
        self.warmer.kept_warm[name] = None
        self.usage.note_loaded(record["id"])
        return _described(name, after) | {"notes": notes + inherited}


def _check_holder(name: str, present: str, expected: str | None) -> None:
    if expected not in (None, present):
        raise NameMoved(
            f"The name {name!r} holds {present or 'no model'}, where {expected or 'none'} was expected: "
            "read it, and try again."
        )


def _unknown(name: str) -> UnknownModel:
    return UnknownModel(f"No model has the name {name!r}: PUT one under it, or list the names at /names.")


def _described(name: str, history: list[HistoryEntry]) -> dict[str, Any]:
    return {"name": name, "model_id": holder(history), "history": [entry._asdict() for entry in history]}


def signature_differences(old: list[Record], new: list[Record]) -> Iterator[str]:
    """Each change that a caller could notice. Tensors are known by their names, so their order may change."""
    olds, news = ({signature["key"]: signature for signature in side} for side in (old, new))
    if olds.keys() != news.keys():
        yield f"the signatures would be {_brief(list(news))}, and are {_brief(list(olds))} now"
        return
    if old and old[0]["key"] != new[0]["key"]:
        yield f"the first signature, which /v2 runs, would be {_brief(new[0]['key'])}, not {_brief(old[0]['key'])}"
    for key, signature in news.items():
        if signature.get("problem") and not olds[key].get("problem"):
            yield f"the signature {_brief(key)} would no longer run"
        for side in "input", "output":
            before, after = ({tensor["name"]: tensor for tensor in each[f"{side}s"]} for each in (olds[key], signature))
            if before.keys() != after.keys():
                yield f"the {side}s of {_brief(key)} would be {_brief(list(after))}, and are {_brief(list(before))} now"
                continue
            for name, tensor in after.items():
                for part in "dtype", "shape", "quantization", "any_rank":
                    if (will := tensor.get(part)) != (was := before[name].get(part)):
                        yield f"the {part} of {side} {_brief(name)} would be {_brief(will)}, and is {_brief(was)} now"


def _brief(value: object) -> str:
    return text if len(text := repr(value)) <= 200 else f"{text[:200]}..."
