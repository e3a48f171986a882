"""Named blobs of bytes, each written atomically, in a folder or a bucket."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import obstore
from obstore.exceptions import BaseError
from obstore.store import LocalStore, ObjectStore

from app.errors import BadConfiguration, StoreUnavailable


class Objects:
    def __init__(self, location: str) -> None:
        self.location = location
        self.folder = Path(location).expanduser().absolute()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadConfiguration(f"--store {location} cannot be used as a folder: {error.strerror}.") from error
        self.backend: ObjectStore = LocalStore(self.folder)

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except (BaseError, OSError) as error:
            raise StoreUnavailable(f"The store failed: {str(error).splitlines()[0]}") from error

    def get(self, key: str) -> bytes | None:
        try:
            with self._reported():
                # A folder's file is read straight into the one copy that LiteRT and torch then share.
                return (self.folder / key).read_bytes()
        except FileNotFoundError:
            return None

    def put(self, key: str, content: bytes | IO[bytes]) -> None:
        with self._reported():
            obstore.put(self.backend, key, content)
            self._sync(key, *map(str, Path(key).parents))

    def delete(self, key: str) -> None:
        try:
            with self._reported():
                obstore.delete(self.backend, key)
                self._sync(str(Path(key).parent))
        except FileNotFoundError:
            pass

    def _sync(self, *keys: str) -> None:
        """The library renames a finished file into place, but leaves it in the page cache."""
        for key in keys:
            descriptor = os.open(self.folder / key, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def versions(self, folder: str) -> dict[str, str]:
        """Each object's name within `folder`, with a tag that changes whenever the object does."""
        with self._reported():
            listed = [entry for page in obstore.list(self.backend, folder, chunk_size=1000) for entry in page]
        return {
            entry["path"].removeprefix(f"{folder}/"): f"{entry['e_tag']} {entry['last_modified']}" for entry in listed
        }
