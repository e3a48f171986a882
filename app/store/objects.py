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

_STAGING = "staging"
_FULL = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def reported(place: str = "The store") -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        # The library gives the system's error only as text.
        if getattr(error, "errno", None) in _FULL or any(f"(os error {code})" in str(error) for code in _FULL):
            raise DiskFull(f"{place} has no space left, and nothing was kept: free some, and try again.") from error
        raise StoreUnavailable(f"{place} failed: {str(error).splitlines()[0][:300]}") from error


class Objects:
    """As a bucket has them: a write that has returned is durable, and seen by every later read and listing."""

    def __init__(self, backend: ObjectStore) -> None:
        self.backend = backend

    def get(self, key: str) -> bytes | None:
        with reported(), suppress(FileNotFoundError):
            return self._read(key)
        return None

    def _read(self, key: str) -> bytes:
        return bytes(obstore.get(self.backend, key).bytes())

    def has(self, key: str) -> bool:
        with reported(), suppress(FileNotFoundError):
            return bool(obstore.head(self.backend, key))
        return False

    def put(self, key: str, content: bytes | IO[bytes]) -> None:
        with reported():
            obstore.put(self.backend, key, content)

    def delete(self, key: str) -> None:
        with reported(), suppress(FileNotFoundError):
            obstore.delete(self.backend, key)

    def keys(self, folder: str, after: str = "") -> Iterator[str]:
        """Within `folder`, and sorted. A page of the bucket is asked for only when it is reached."""
        with reported():
            for page in obstore.list(self.backend, folder, offset=f"{folder}/{after}" if after else None):
                yield from (entry["path"].removeprefix(f"{folder}/") for entry in page)

    def writing(self) -> AbstractContextManager[None]:
        """Shuts other writers out, where that can be done."""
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
        """Straight into the one copy that LiteRT and torch then share."""
        return (self.path / key).read_bytes()

    def keys(self, folder: str, after: str = "") -> Iterator[str]:
        """The library would look up every file, and give them in no order."""
        with reported(), suppress(FileNotFoundError):
            yield from sorted(entry.name for entry in os.scandir(self.path / folder) if entry.name > after)

    def put(self, key: str, content: bytes | IO[bytes]) -> None:
        """The library does not sync, and a file must be on the disk before it takes another's place."""
        staged = f"{_STAGING}/{secrets.token_hex(16)}"
        with reported():
            try:
                obstore.put(self.backend, staged, content)
                self._sync(staged)
                obstore.rename(self.backend, staged, key)
            except BaseException:
                self._unstage(Path(staged).name)
                raise
            self._sync(*map(str, Path(key).parents))

    def delete(self, key: str) -> None:
        super().delete(key)
        parent = Path(key).parent
        with reported(), suppress(FileNotFoundError):
            self._sync(str(parent))
        if len(parent.parts) > 1:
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

    def _unstage(self, prefix: str) -> None:
        for leftover in (self.path / _STAGING).glob(f"{prefix}*"):
            if re.fullmatch(r"[0-9a-f]{32}(#\d+)?", leftover.name):
                leftover.unlink(missing_ok=True)

    def clear_staging(self) -> None:
        with reported():
            self._unstage("")

    @contextmanager
    def writing(self) -> Iterator[None]:
        with reported(), self._opened(".") as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield


def open_objects(location: str) -> Objects:
    if "://" not in location:
        return Folder(location)
    if not re.match("s3://[^/]", location):
        raise BadConfiguration(f"--store {location} is neither a folder nor s3://bucket/prefix.")
    if re.match("s3://[^/]+--x-s3(/|$)", location):
        raise BadConfiguration(f"--store {location} is a directory bucket, which lists in no order: use a general one.")
    # The library's defaults would retry for three minutes, and cut off any transfer after 30 s.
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
