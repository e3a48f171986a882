"""The saved settings that a model takes from the one that it replaces, or that it was made from."""

from collections.abc import Mapping
from typing import Any

from litesplit.api.service.catalog import MODEL_FAULTS, Catalog
from litesplit.engine.tasks.settings import Settings
from litesplit.errors import InvalidSettings, UnknownModel, UnknownTask
from litesplit.store.models import Record
from litesplit.workers.ipc.messages import CheckSettings

# Each of these fits a model or not as a whole. The task comes first, since it decides what the others mean.
_GROUPS = (
    ("task", "anchors"),
    ("labels",),
    ("mean", "std"),
    ("sample_rate",),
    ("vocabulary",),
    ("scores", "threshold"),
)


async def inheritance(catalog: Catalog, old_id: str, new: Record) -> tuple[Record, list[str]]:
    """The settings of model `old_id` to save with `new`, unless that has its own, and notes on them for the user."""
    if old_id in ("", new["id"]):
        return {}, []
    whose = f"of model {old_id[:12]}"
    try:
        if not (offered := (await catalog.settings(old_id)).given()):
            return {}, []
        if own := (await catalog.settings(new["id"])).given():
            lacking = sorted(offered.keys() - own.keys())
            note = f"The model keeps its own saved settings, which lack {lacking} {whose}."
            return {}, [note] if lacking else []
        overruled = _stated_anew(await catalog.record(old_id), new, offered)
        fitting, reasons = await _fitting(catalog, new["id"], _without(offered, overruled))
    except (UnknownModel, *MODEL_FAULTS) as error:
        return {}, [f"The model inherits no saved settings {whose}. {error}"]
    if overruled:
        reasons[overruled] = "The model's own metadata gives other values."
    notes = [f"The model inherits the saved settings {sorted(fitting)} {whose}."] if fitting else []
    notes += [
        f"The saved settings {sorted(names)} {whose} do not fit, and are not inherited. {reason}"
        for names, reason in reasons.items()
    ]
    return fitting, notes


def _without(settings: Record, names: tuple[str, ...]) -> Record:
    return {name: value for name, value in settings.items() if name not in names}


def _input_types(record: Record) -> set[str]:
    return {tensor["dtype"] for signature in record["signatures"] for tensor in signature["inputs"]}


def _stated_anew(old: Record, new: Record, offered: Record) -> tuple[str, ...]:
    """The offered settings that would hide what the new file says of itself, and the old file did not."""

    def values(source: Mapping[str, Any] | None, group: tuple[str, ...]) -> list[Any]:
        found = ((source or {}).get(name) for name in group)
        return [list(value) if isinstance(value, tuple) else value for value in found]

    def stated_before(group: tuple[str, ...]) -> list[Any]:
        # A scaling that gives a uint8 input its raw pixels would give a float one values far out of its range.
        is_comparable = "mean" not in group or _input_types(old) == _input_types(new)
        return values(old["metadata"] if is_comparable else None, group)

    return tuple(
        name
        for group in _GROUPS
        if any(stated := values(new["metadata"], group))
        and stated not in (stated_before(group), values(offered, group))
        for name in group
        if name in offered
    )


async def _fitting(catalog: Catalog, model_id: str, offered: Record) -> tuple[Record, dict[tuple[str, ...], str]]:
    """Those of the settings that could be saved with the model, and why each group of the others could not."""

    async def problem(settings: Record) -> str:
        try:
            await catalog.inspect(CheckSettings(model_id, Settings(**settings)))
        except (InvalidSettings, UnknownTask) as error:
            return str(error)
        return ""

    if not offered or not await problem(offered):
        return offered, {}
    fitting: Record = {}
    reasons = {}
    for group in *_GROUPS, tuple(_without(offered, sum(_GROUPS, ()))):
        if tried := {name: offered[name] for name in group if name in offered}:
            if reason := await problem(fitting | tried):
                reasons[tuple(tried)] = reason
            else:
                fitting |= tried
    return fitting, reasons
