"""Storing an uploaded file, which is one model or a bundle of them."""

import asyncio
import re
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import PurePosixPath
from typing import IO

from litesplit.api.catalog import Catalog
from litesplit.engine.tflite.archives import is_model
from litesplit.errors import InvalidModel, MalformedRequest, TooLarge
from litesplit.store.models import Record
from litesplit.store.names import NAME
from litesplit.store.objects import storage_errors
from litesplit.workers.ipc.messages import Unpack

TEMPORARY_FOLDER = "The server's folder for temporary files"
_LONGEST_NAME = 63


@contextmanager
def temporary_file() -> Iterator[IO[bytes]]:
    """A file for an upload. It has no name, so no crash leaves it behind."""
    with storage_errors(TEMPORARY_FOLDER), tempfile.TemporaryFile() as file:
        yield file


def check_name(name: str) -> None:
    if not NAME.fullmatch(name) or name == "stats":
        raise MalformedRequest(
            f"{name[:80]!r} cannot be a name: use up to 63 letters, digits, dots, dashes and underscores, "
            "starting with a letter or a digit, and not 'stats'."
        )


def name_from(text: str, taken: Collection[str]) -> str:
    """A valid model name that is made from `text` and is not among `taken`."""
    plain = re.sub(r"[^A-Za-z0-9._-]+", "_", text).lstrip("._-") or "model"
    name, number = plain[:_LONGEST_NAME], 1
    while name in taken or name == "stats":
        number += 1
        name = f"{plain[: _LONGEST_NAME - len(str(number)) - 1]}-{number}"
    return name


async def add_file(catalog: Catalog, file: IO[bytes], name: str | None) -> tuple[Record, bool]:
    """Store a model or a bundle. Returns its description, and whether any of its bytes are new."""
    if name:
        check_name(name)
    file.seek(0)
    if not is_model(file.read(8)):
        deadline = time.monotonic() + catalog.config.timeout
        if members := await catalog.pool.inspect(Unpack(), deadline, file.fileno()):
            return await _add_members(catalog, members, name)
    record = await catalog.describe_file(file)
    is_new = await catalog.add(record, file, name)
    return (await catalog.summaries(record))[0], is_new


async def _add_members(catalog: Catalog, members: dict[str, bytes], name: str | None) -> tuple[Record, bool]:
    """Store a bundle's models, once all of them have been found readable."""
    described, names, is_new = [], set[str](), False
    with ExitStack() as files:
        for path, content in members.items():
            file = files.enter_context(temporary_file())
            await asyncio.to_thread(file.write, content)
            try:
                described.append((await catalog.describe_file(file), file))
            except (InvalidModel, TooLarge) as error:
                raise type(error)(f"In the bundle's {path[-120:]!r}: {error}") from error
        for path, (record, file) in zip(members, described, strict=True):
            own_name = name_from(f"{name[:40]}.{PurePosixPath(path).stem}", names) if name else ""
            names.add(own_name)
            is_new |= await catalog.add(record, file, own_name)
    summaries = await catalog.summaries(*(record for record, _ in described))
    return {"models": [model | {"path": path} for model, path in zip(summaries, members, strict=True)]}, is_new
