"""Moving a name to a stored model, which inherits the settings of the one that had it."""

import logging

from litesplit.api.service.catalog import MODEL_FAULTS, Catalog
from litesplit.api.service.names.inheritance import inheritance
from litesplit.errors import IncompatibleModel, MalformedRequest, NameMoved, UnknownModel
from litesplit.store.models import Record
from litesplit.store.names import NAME, HistoryEntry, holder, moved_to, rolled_back

log = logging.getLogger(__name__)


def check_name(name: str) -> None:
    if not NAME.fullmatch(name) or name == "stats":
        raise MalformedRequest(
            f"{name[:80]!r} cannot be a name: use up to 63 letters, digits, dots, dashes and underscores, "
            "starting with a letter or a digit, and not 'stats'."
        )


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
