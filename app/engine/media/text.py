"""Files of text, and of labels: one a line, or each after its index."""

import csv
import re
from collections.abc import Sequence

import webencodings

from litesplit.engine.tflite.class_names import read_class_names
from litesplit.errors import InputMismatch, UnreadableFile

# An index alone, or followed by its label. What parts them may be a space, a tab, a colon, a comma or a semicolon.
_INDEXED = re.compile(r"([0-9]{1,6})(?:(?:\s*[:,;]\s*|\s+)(.*))?")


def read_text(content: bytes, what: str) -> str:
    """The text, in UTF-8 or as its byte-order mark says. `what` names it in the error."""
    try:
        text: str = webencodings.decode(content, "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UnreadableFile(f"Line {line} of {what} is not in UTF-8: save the file in that encoding.") from error
    if "\0" in text:
        raise UnreadableFile(f"There is no text in UTF-8 in {what}: save the file in that encoding.")
    return text


def read_labels(content: bytes) -> list[str]:
    """The label of each index, which is empty where the file has none."""
    text = read_text(content, "the labels")
    if (exported := read_class_names(text.encode())) and exported.names:
        return list(exported.names)
    lines = [line.strip() for line in re.split(r"\r*\n|\r", text.rstrip())]
    if not any(lines):
        raise UnreadableFile("The file of labels holds no text: give one with a label on each line.")
    entries = [_INDEXED.fullmatch(line) for line in lines if line]
    indexed = [(int(entry[1]), entry[2] or "") for entry in entries if entry]
    # Labels may themselves be numbers or start with one, as "10 euros" does.
    if len(indexed) < len(entries) or min(indexed)[0] > 1 or not any(label for _, label in indexed):
        return [_unquoted(line) for line in lines]
    by_index: dict[int, str] = {}
    for index, label in indexed:
        if by_index.setdefault(index, label) != label:
            raise UnreadableFile(
                f"The labels give the index {index} to {by_index[index][:80]!r} and to {label[:80]!r}: keep one."
            )
    return [_unquoted(by_index.get(index, "")) for index in range(max(by_index) + 1)]


def _unquoted(label: str) -> str:
    """A spreadsheet saves a label that holds a comma or a quote between quotes."""
    return next(csv.reader([label]))[0] if re.fullmatch(r'"([^"]|""){0,4096}"', label) else label


def check_label_count(labels: Sequence[str], classes: int, source: str = "The list of labels") -> None:
    """Refuse labels that are not one for each class, since all after a missing or a stray one would be shifted."""
    if len(labels) == classes:
        return
    remedy = "give one for each class, in order"
    if len(labels) > classes and "" in labels:
        blank = labels.index("")
        remedy = f"index {blank} has no label, so remove line {blank + 1} if it is blank, or count the indices from 0"
    elif len(labels) == classes - 1:
        remedy += ", and first one for the background if the model has that class"
    elif len(labels) == classes + 1:
        remedy += ", with no heading, and none for the background unless the model has that class"
    raise InputMismatch(f"{source} has {len(labels):,} entries, but the model has {classes:,} classes: {remedy}.")
