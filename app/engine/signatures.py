"""Choosing a signature and checking a request's input names, for the runner and for the HTTP process ahead of it."""

from collections.abc import Collection

from litesplit.errors import InputMismatch, UnknownSignature


def choose_signature(keys: Collection[str], key: str | None) -> str:
    """The key that was asked for, or the model's only one."""
    if key is None and len(keys) == 1:
        return next(iter(keys))
    if key is None or key not in keys:
        found = "none was named" if key is None else f"{str(key)[:80]!r} is not among them"
        raise UnknownSignature(f"The model has the signatures {list(keys)}, and {found}: set signature to one.")
    return key


def check_input_names(wanted: Collection[str], given: Collection[str]) -> None:
    if len(given) != len(wanted) or set(given) != set(wanted):
        came = [str(name)[:80] for name in list(given)[: len(wanted) + 8]]
        raise InputMismatch(
            f"The model takes the inputs {list(wanted)}, but the request has {came}: send each once, by name."
        )
