"""Files that give each token of a text model its number."""

import json
import re

from litesplit.engine.media.text import lines_of, read_text
from litesplit.errors import UnreadableFile

_NUMBERED = re.compile(r"(.*)[ \t]([0-9]{1,7})")
_MAX_TOKENS = 1 << 21


def read_vocabulary(content: bytes) -> list[str]:
    """The token of each number: from a token on each line, from each before its number, or from a JSON dictionary."""
    text = read_text(content, "the vocabulary").rstrip("\r\n")
    if re.match(r'\s*\{\s*"', text):
        numbers = _from_json(text)
    else:
        lines = list(lines_of(text))
        entries = [entry for line in lines if (entry := _NUMBERED.fullmatch(line.rstrip(" \t")))]
        if len(entries) < sum(bool(line.strip(" \t")) for line in lines):
            return lines
        numbers = {entry[1].rstrip(" \t"): int(entry[2]) for entry in entries}
    if not numbers or not all(type(number) is int and 0 <= number < _MAX_TOKENS for number in numbers.values()):
        raise UnreadableFile(
            f"The vocabulary does not give tokens the numbers from 0 to {_MAX_TOKENS - 1:,}: give a file with a token, "
            "or a token and its number, on each line."
        )
    tokens = [""] * (max(numbers.values()) + 1)
    for token, number in numbers.items():
        tokens[number] = token.encode(errors="replace").decode()
    return tokens


def _from_json(text: str) -> dict[str, int]:
    try:
        numbers: dict[str, int] = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UnreadableFile(f"The vocabulary is no valid JSON ({str(error)[:120]}): mend the file.") from error
    return numbers
