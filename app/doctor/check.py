from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    # None where it cannot be tried on this machine.
    ok: bool | None
    detail: str
