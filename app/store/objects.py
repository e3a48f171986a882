"""Named blobs of bytes, each written atomically, in a folder or a bucket."""

import errno
import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import IO, Any

import obstore
from obstore.exceptions import BaseError
from obstore.store import LocalStore, ObjectStore, S3Store

from litesplit.errors import BadConfiguration, DiskFull, StoreUnavailable

_TEMPORARY_FOLDER = "staging"
_FULL = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def storage_errors(place: str = "The store") -> Iterator[None]:
    """Turn the errors of a disk or a bucket into `DiskFull` or `StoreUnavailable`."""
    try:
        yield
    except (BaseError, OSError) as error:
        # obstore gives the system's error only as text.
        if getattr(error, "errno", None) in _FULL or any(f"(os error {code})" in str(error) for code in _FULL):
            raise DiskFull(f"{place} has no space left, and nothing was kept: free some, and try again.") from error
        raise StoreUnavailable(f"{place} failed: {str(error).splitlines()[0][:300]}") from error


class Objects:
    """Objects in a bucket. A write that has returned is durable, and seen by every later read and listing."""

    def __init__(self, backend: ObjectStore) -> None:
        self.backend = backend

    def get(self, key: str) -> bytes | None:
        with storage_errors(), suppress(FileNotFoundError):
            return self._read(key)
        return None

    def _read(self, key: str) -> bytes:
        return bytes(obstore.get(self.backend, key).bytes())

    def has(self, key: str) -> bool:
        with storage_errors(), suppress(FileNotFoundError):
            return bool(obstore.head(self.backend, key))
        return False

    def put(self, key: str, content: bytes | IO[bytes]) -> None:
        with storage_errors():
            obstore.put(self.backend, key, content)

    def delete(self, key: str) -> None:
        with storage_errors(), suppress(FileNotFoundError):
            obstore.delete(self.backend, key)

    def keys(self, folder: str, after: str = "") -> Iterator[str]:
        """The keys within `folder`, sorted. Each page of a bucket's listing is fetched only when it is reached."""
        with storage_errors():
            for page in obstore.list(self.backend, folder, offset=f"{folder}/{after}" if after else None):
                yield from (entry["path"].removeprefix(f"{folder}/") for entry in page)

    def write_lock(self) -> AbstractContextManager[None]:
        """A lock that excludes other writers. A bucket has none."""
        return nullcontext()


class Folder(Objects):
    def __init__(self, location: str) -> None:
        self.path = Path(location).expanduser().absolute()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadConfiguration(f"--store {location} cannot be used as a folder: {error.strerror}.") from error
        super().__init__(LocalStore(self.path))

    def _read(self, key: str) -> bytes:
        """Read the file straight into the one copy that LiteRT and torch then share."""
        return (self.path / key).read_bytes()

    def keys(self, folder: str, after: str = "") -> Iterator[str]:
        """The keys within `folder`, sorted. obstore would look up every file, and give them in no order."""
        with storage_errors(), suppress(FileNotFoundError):
            yield from sorted(entry.name for entry in os.scandir(self.path / folder) if entry.name > after)

    def put(self, key: str, content: bytes | IO[bytes]) -> None:
        """Write a temporary file, sync it and rename it into place. obstore alone would not sync it."""
        temporary = f"{_TEMPORARY_FOLDER}/{secrets.token_hex(16)}"
        with storage_errors():
            try:
                obstore.put(self.backend, temporary, content)
                self._sync(temporary)
                obstore.rename(self.backend, temporary, key)
            except BaseException:
                self._remove_temporary(Path(temporary).name)
                raise
            self._sync(*map(str, Path(key).parents))

    def delete(self, key: str) -> None:
        super().delete(key)
        parent = Path(key).parent
        with storage_errors(), suppress(FileNotFoundError):
            self._sync(str(parent))
        if len(parent.parts) > 1:
            # This fails unless the folder is empty.
            with suppress(OSError):
                (self.path / parent).rmdir()

    def _sync(self, *keys: str) -> None:
        for key in keys:
            with self._opened(key) as descriptor:
                os.fsync(descriptor)

    @contextmanager
    def _opened(self, key: str) -> Iterator[int]:
        descriptor = os.open(self.path / key, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _remove_temporary(self, prefix: str) -> None:
        for leftover in (self.path / _TEMPORARY_FOLDER).glob(f"{prefix}*"):
            if re.fullmatch(r"[0-9a-f]{32}(#\d+)?", leftover.name):
                leftover.unlink(missing_ok=True)

    def clear_temporary(self) -> None:
        with storage_errors():
            self._remove_temporary("")

    @contextmanager
    def write_lock(self) -> Iterator[None]:
        with storage_errors(), self._opened(".") as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield


def open_objects(location: str) -> Objects:
    if "://" not in location:
        return Folder(location)
    if not re.match("s3://[^/]", location):
        raise BadConfiguration(f"--store {location} is neither a folder nor s3://bucket/prefix.")
    if re.match("s3://[^/]+--x-s3(/|$)", location):
        raise BadConfiguration(f"--store {location} is a directory bucket, which lists in no order: use a general one.")
    # obstore's defaults would retry for three minutes, and cut off any transfer after 30 s.
    options: Any = {"allow_http": True, "connect_timeout": "2s", "read_timeout": "10s", "timeout": "1h"}
    try:
        return Objects(
            S3Store.from_url(
                location,
                client_options=options,
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=5)},
            )
        )
    except (BaseError, ValueError) as error:
        raise BadConfiguration(f"--store {location} cannot be used: {str(error).splitlines()[0]}") from error
