"""Printing figures as Markdown, beside what they should reach."""

import operator
import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

_TESTS = {"at least": operator.ge, "at most": operator.le}


def print_hardware() -> None:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{name[1] if name else platform.machine()}, {len(os.sched_getaffinity(0))} cores, Python "
        f"{platform.python_version()}, torch {version('torch')}, LiteRT {version('ai-edge-litert')}"
    )


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]] = ()) -> None:
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|")
    for row in rows:
        print_row(*row)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


class Reaches:
    def __init__(self) -> None:
        self.rows: list[tuple[str, str, str, str]] = []

    def add(self, what: str, value: float | None, test: str, bound: float, unit: str = "x") -> None:
        verdict = "" if value is None else "yes" if _TESTS[test](value, bound) else "NO"
        self.rows.append(
            (what, "not measured" if value is None else f"{value:.3g}{unit}", f"{test} {bound:g}{unit}", verdict)
        )

    def finish(self) -> None:
        """Exits with 1 if a figure falls short."""
        print_table(["Figure", "Measured", "Reach", "Holds"], self.rows)
        raise SystemExit(any(row[-1] == "NO" for row in self.rows))
