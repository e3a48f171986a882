"""The recordings within a file. Joining files end to end puts several into one, and FFmpeg then loses some."""

import io
import re
from collections.abc import Callable, Iterator
from itertools import pairwise

# Takes an offset and a size.
ReadAt = Callable[[int, int], bytes]
_SCANNED_AT_ONCE = 1 << 20
_HEADER_BYTES = 16
# Each is long enough never to occur in compressed sound by chance.
_ID3 = re.compile(rb"ID3[\2-\4]\0[\0\x10\x20\x40\x80\xc0][\0-\x7f]{4}")
_FIRST_OGG_PAGE = re.compile(rb"OggS\0\x02\0{8}")
_FLAC = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_STARTS = {"MP3": _ID3, "AAC": _ID3, "Ogg": _FIRST_OGG_PAGE, "FLAC": _FLAC}
# Less than this is no recording, but a tag's padding, or the first page of a stream that runs beside the next.
_MIN_BYTES = 256


class Part:
    """A range of a file's bytes, as a file. It has no name, by which FFmpeg would judge its format."""

    def __init__(self, read_at: ReadAt, start: int, end: int, is_unfinalised: bool = False) -> None:
        self._read_at = read_at
        self._start = start
        self._length = end - start
        self._position = 0
        # Its header states less than it holds, as when a recorder was stopped before it had finished the file.
        self.is_unfinalised = is_unfinalised

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._length)[whence] + offset, 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        size = min(size, self._length - self._position)
        content = self._read_at(self._start + self._position, size) if size > 0 else b""
        self._position += len(content)
        return content


def parts(format_name: str, read_at: ReadAt, length: int) -> Iterator[Part]:
    """Each recording in a file of this format and length."""
    if format_name == "WAV":
        yield from _wav_parts(read_at, length)
        return
    start = 0
    for begins, end in pairwise([0, *_later_starts(_STARTS.get(format_name), read_at, length), length]):
        if end - begins - _tag_bytes(read_at(begins, _HEADER_BYTES)) >= _MIN_BYTES or (end == length and not start):
            yield Part(read_at, start, end)
            start = end


def _later_starts(header: re.Pattern[bytes] | None, read_at: ReadAt, length: int) -> Iterator[int]:
    if not header:
        return
    for offset in range(1, length, _SCANNED_AT_ONCE):
        found = header.finditer(read_at(offset, _SCANNED_AT_ONCE + _HEADER_BYTES))
        yield from (offset + match.start() for match in found if match.start() < _SCANNED_AT_ONCE)


def _tag_bytes(start: bytes) -> int:
    """The size of the ID3 tag that starts so, which it states in four bytes of seven bits. It is 0 for no tag."""
    return (
        sum(byte << shift for byte, shift in zip(start[6:], (21, 14, 7, 0), strict=False)) if _ID3.match(start) else 0
    )


def _wav_parts(read_at: ReadAt, length: int) -> Iterator[Part]:
    """What follows the end that a WAV states is another WAV, a tag, or samples that its header does not count."""
    start = 0
    while True:
        name, size = _chunk_at(read_at, start)
        end = start + 8 + size + size % 2
        following, size = _chunk_at(read_at, end) if name == b"RIFF" and end + 8 <= length else (b"", 0)
        if following != b"RIFF":
            break
        yield Part(read_at, start, end)
        start = end
    is_chunk = re.fullmatch(rb"[\w ]{4}", following) and end + 8 + size <= length
    is_tag = bool(is_chunk) or following.startswith((b"ID3", b"TAG", b"APET"))
    yield Part(read_at, start, length, is_unfinalised=bool(following) and not is_tag)


def _chunk_at(read_at: ReadAt, offset: int) -> tuple[bytes, int]:
    header = read_at(offset, 8)
    return header[:4], int.from_bytes(header[4:], "little")
