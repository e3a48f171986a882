"""Text and tables for the terminal, in which nothing from a model or a user is read as markup."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from litesplit.logs import printable

_MAX_ROWS = 24


def table(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> Table:
    """A column whose name starts with > is aligned to the right."""
    more = f"and {len(rows) - _MAX_ROWS} more: see --json" if len(rows) > _MAX_ROWS else None
    shown = Table(
        title=title, caption=more, box=box.SIMPLE_HEAD, title_justify="left", title_style="bold", pad_edge=False
    )
    for column in columns:
        shown.add_column(column.lstrip(">"), justify="right" if column.startswith(">") else "left", overflow="fold")
    for row in rows[:_MAX_ROWS]:
        shown.add_row(*(Text(printable(str(cell))) for cell in row))
    return shown


def plain_console(stderr: bool = False) -> Console:
    return Console(markup=False, highlight=False, emoji=False, stderr=stderr)
