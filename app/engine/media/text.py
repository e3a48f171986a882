"""Files of text."""

import io
from collections.abc import Iterator

import webencodings

from litesplit.errors import UnreadableFile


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


def lines_of(text: str) -> Iterator[str]:
    """The lines as an editor numbers them. `str.splitlines` would also split at form feeds and the like."""
    return (line.removesuffix("\n") for line in io.StringIO(text, newline=None))
