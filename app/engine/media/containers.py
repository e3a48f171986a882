"""Opening a recording or a video with FFmpeg, which may read those bytes and nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
from av.container import InputContainer

from litesplit.engine.media.audio_parts import Part, ReadAt
from litesplit.engine.media.formats import File


@contextmanager
def opened_file(file: File) -> Iterator[tuple[ReadAt, int]]:
    """A function that reads from the file, and its length."""
    content = file.content
    if not isinstance(content, Path):
        yield lambda offset, size: bytes(content[offset : offset + size]), len(content)
        return
    with content.open("rb") as stream:

        def read_at(offset: int, size: int) -> bytes:
            stream.seek(offset)
            return stream.read(size)

        yield read_at, content.stat().st_size


def container_of(part: Part, demuxers: str) -> InputContainer:
    options = {
        # Among FFmpeg's other formats are playlists, which open the files and addresses that they name.
        "format_whitelist": demuxers,
        "protocol_whitelist": "none",
        # It would take up to 100 ms to make sure that a WAV's samples are no other format in disguise.
        "max_probe_packets": "1",
    }
    if part.is_unfinalised:
        options["ignore_length"] = "1"
    # Told the only format that fits, FFmpeg does not search a megabyte for signs of another.
    known = None if "," in demuxers else demuxers
    return av.open(part, "r", known, container_options=options)
