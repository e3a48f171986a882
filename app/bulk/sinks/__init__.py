"""Where results go. A new format of rows is a module here that names its `ENCODER`, and a line in `RowFormat`."""

from enum import StrEnum


class RowFormat(StrEnum):
    """Each value is the name of the format's module, and the suffix of its files."""

    JSONL = "jsonl"
    CSV = "csv"
