"""What the child process of `fix` tells its parent."""

from dataclasses import dataclass

from litesplit.engine.results.mobile import FixReport


@dataclass(frozen=True, slots=True)
class Progress:
    """What to hand over if the step that begins does not end. The last one of a search is its result."""

    step: str
    report: FixReport
    # The file and its tail, or None if they are those of the last progress, or at first the original.
    files: tuple[bytes, bytes | None] | None


def out_of_time(step: str) -> str:
    return f"{step} did not end in time: allow more with the timeout, unless the model loops for ever."
