"""Files of labels: one a line, each after its index, a table in CSV, or a list or dictionary in JSON or Python."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from litesplit.engine.media.text import lines_of, read_text
from litesplit.engine.tflite.class_names import parsed_literal
from litesplit.errors import InputMismatch, UnreadableFile

_INDEX = re.compile(r"[0-9]{1,6}")
# An index alone, or followed by its label. What parts them may be a space, a tab, a colon, a comma or a semicolon.
_INDEXED = re.compile(r"([0-9]{1,6})(?:(\s*[:,;]\s*|\s+)(.*))?")
# A list or a dictionary, perhaps after a name for it. A label may itself start with a bracket, as `[noise]` does.
_LITERAL = re.compile(r"""(?:\w+\s*=\s*)?(\{\s*[\d'"}].*|\[\s*(?:['"{\[\]]|\d+\s*,).*?);?""", re.DOTALL)
# The first line of such a literal that was copied without its brackets.
_ENTRY = re.compile(r"""(\d+\s*:\s*)?(['"]).*\2,""")
# Where a dictionary or a table holds more than the labels, they are under the first of these that it has.
_LABEL_KEYS = (
    "names",
    "id2label",
    "labels",
    "classes",
    "categories",
    "display_name",
    "label",
    "name",
    "class_name",
    "class",
)
_INDEX_KEYS = "index", "id", "idx", "class_id", "label_id", ""


def read_labels(content: bytes) -> list[str]:
    """The label of each index, which is empty where the file has none."""
    text = read_text(content, "the labels").rstrip()
    # As it is copied from a page of Markdown.
    if text.startswith("```") and text.endswith("\n```"):
        text = text.partition("\n")[2].removesuffix("```").rstrip()
    lines = [line.strip() for line in lines_of(text)]
    if not any(lines):
        raise UnreadableFile("The file of labels holds no text: give one with a label on each line.")
    if literal := _LITERAL.fullmatch(text.lstrip()):
        return _from_literal(parsed_literal(literal[1]))
    if entry := _ENTRY.fullmatch(lines[0]):
        return _from_literal(parsed_literal(f"{{{text}}}" if entry[1] else f"[{text}]"))
    try:
        return _from_table(lines) or _from_lines(lines)
    except csv.Error as error:
        raise UnreadableFile(f"The labels are no valid CSV ({error}): give a label on each line.") from error


def _from_literal(value: Any) -> list[str]:
    if isinstance(value, dict) and (key := _first_of(_LABEL_KEYS, value)) and isinstance(value[key], list | dict):
        value = value[key]
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        index, label = _first_of(_INDEX_KEYS, value[0]), _first_of(_LABEL_KEYS, value[0])
        value = {each.get(index) if index else at: each.get(label) for at, each in enumerate(value)}
    if isinstance(value, list) and value:
        return list(map(_label, value))
    if isinstance(value, dict) and value:
        # Keras saves each label with its index, and the labels may be numbers too.
        if all(type(each) is int and _INDEX.fullmatch(str(each)) for each in value.values()) and not any(
            type(each) is int for each in value
        ):
            return _by_index((index, _label(label)) for label, index in value.items())
        if all(_INDEX.fullmatch(str(index)) for index in value):
            return _by_index((int(index), _label(label)) for index, label in value.items())
    raise _no_literal()


def _label(value: Any) -> str:
    # ImageNet's index has an id before each name.
    value = value[-1] if isinstance(value, list | tuple) and value else value
    if not isinstance(value, str) and not (type(value) is int and value.bit_length() < 64):
        raise _no_literal()
    # An escape can spell half of a surrogate pair, which no reply could hold.
    return str(value).encode(errors="replace").decode()


def _no_literal() -> UnreadableFile:
    return UnreadableFile(
        "The labels start like JSON or Python, but are neither a list of texts nor a dictionary of indices and texts: "
        "mend the file, or give a label on each line."
    )


def _first_of(wanted: Sequence[str], keys: Iterable[Any]) -> Any:
    """The first of the wanted names that is among the keys, in any case, or None."""
    known = {str(key).strip().lower().replace(" ", "_"): key for key in keys}
    return next((known[name] for name in wanted if name in known), None)


def _from_table(lines: Sequence[str]) -> list[str] | None:
    """The labels of a table whose lines are more than an index and a label, or of a single row. Otherwise None."""
    for delimiter in ",;\t":
        first = _cells(lines[0], delimiter)
        if len(first) < 2:
            continue
        rows = [row for line in lines[1:] if any(row := _cells(line, delimiter))]
        if not rows:
            return None if first[0] == "0" and len(first) == 2 else first
        if (label := _first_of(_LABEL_KEYS, first)) and all(len(row) == len(first) for row in rows):
            labels = [row[first.index(label)] for row in rows]
            index = _first_of(_INDEX_KEYS, first)
            indices = [] if index is None else [row[first.index(index)] for row in rows]
            is_indexed = indices and all(map(_INDEX.fullmatch, indices))
            return _by_index(zip(map(int, indices), labels, strict=True)) if is_indexed else labels
        rows.insert(0, first)
        if lines[0].startswith('"') and all(_INDEX.fullmatch(row[0]) for row in rows):
            return _by_index((int(row[0]), _joined(row[1:])) for row in rows)
        if {row[-1] for row in rows} == set(map(str, range(len(rows)))) and not _INDEX.fullmatch(first[0]):
            return _by_index((int(row[-1]), _joined(row[:-1])) for row in rows)
        # A spreadsheet saves the empty cells of a column that was once used.
        if not any(any(row[1:]) for row in rows) and len(rows) == len(lines):
            return [row[0] for row in rows]
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _joined(cells: Iterable[str]) -> str:
    return ", ".join(filter(None, cells))


def _from_lines(lines: Sequence[str]) -> list[str]:
    entries = [entry for line in lines if (entry := _INDEXED.fullmatch(line))]
    labels = [entry[3] or "" for entry in entries]
    # Labels may themselves be numbers or start with one, as "10 euros" does.
    is_indexed = len(entries) == sum(map(bool, lines)) and any(labels) and min(int(x[1]) for x in entries) <= 1
    if not is_indexed or (all(entry[2] == " " for entry in entries) and _are_units(labels)):
        return list(map(_unquoted, lines))
    return _by_index((int(entry[1]), _unquoted(label)) for entry, label in zip(entries, labels, strict=True))


def _are_units(words: Sequence[str]) -> bool:
    """Whether the words would not tell the classes apart without their numbers, as in "1 star" and "2 stars"."""
    ((_, most),) = Counter(word.lower().removesuffix("s") for word in words).most_common(1)
    return most > 1 and 2 * most >= len(words)


def _unquoted(label: str) -> str:
    """A spreadsheet saves a label that holds a comma or a quote between quotes, and Python prints any so."""
    if re.fullmatch(r'"([^"]|""){0,4096}"([,;].*)?', label):
        return _joined(_cells(label, ";" if '";' in label else ","))
    return label[1:-1] if re.fullmatch(r"'[^']*'", label) else label


def _by_index(entries: Iterable[tuple[int, str]]) -> list[str]:
    by_index: dict[int, str] = {}
    for index, label in entries:
        if by_index.setdefault(index, label) != label:
            raise UnreadableFile(
                f"The labels give the index {index} to {by_index[index][:80]!r} and to {label[:80]!r}: keep one."
            )
    return [by_index.get(index, "") for index in range(max(by_index) + 1)]


def check_label_count(labels: Sequence[str], classes: int) -> None:
    """Refuse labels that are not one for each class, since all after a missing or a stray one would be shifted."""
    if len(labels) == classes:
        return
    remedy = "give one for each class, in order"
    if len(labels) > classes and "" in labels:
        blank = labels.index("")
        remedy = (
            f"index {blank} has no label, so remove line {blank + 1} if it is blank, count the indices from 0, or "
            "give a JSON list if the numbers belong to the labels"
        )
    elif len(labels) == classes - 1:
        remedy += ", and first one for the background if the model has that class"
    elif len(labels) == classes + 1:
        remedy += ", with no heading, and none for the background unless the model has that class"
    raise InputMismatch(
        f"The list of labels has {len(labels):,} entries, but the model has {classes:,} classes: {remedy}."
    )
