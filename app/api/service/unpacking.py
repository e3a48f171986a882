"""Reading a file that is one model or a bundle of them, before any of it is stored."""

import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, NamedTuple

from litesplit.api.service.catalog import Catalog
from litesplit.engine.tflite.archives import is_model
from litesplit.engine.tflite.bundles import naming_member
from litesplit.store.models import Record
from litesplit.store.objects import storage_errors
from litesplit.workers.ipc.messages import Unpack

TEMPORARY_FOLDER = "The server's folder for temporary files"


class Described(NamedTuple):
    """A model that has been read, and is not stored yet."""

    record: Record
    file: IO[bytes]


@contextmanager
def temporary_file() -> Iterator[IO[bytes]]:
    """A file for an upload. It has no name, so no crash leaves it behind."""
    with storage_errors(TEMPORARY_FOLDER), tempfile.TemporaryFile() as file:
        yield file


async def models_in(catalog: Catalog, file: IO[bytes], files: ExitStack) -> dict[str, Described]:
    """A bundle's models by their paths, in temporary files that `files` closes, and last the file under no path."""
    file.seek(0)
    members = {} if is_model(file.read(8)) else await catalog.inspect(Unpack(), file.fileno())
    models = {}
    for path, content in members.items():
        member = files.enter_context(temporary_file())
        await asyncio.to_thread(member.write, content)
        with naming_member(path):
            models[path] = Described(await catalog.describe_file(member), member)
    return models | {"": Described(await catalog.describe_file(file), file)}
