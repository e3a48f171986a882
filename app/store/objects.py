"""Named blobs of bytes, each written atomically, in a folder or a bucket."""

import errno
import fcntl
import html
import logging
import os
import random
import re
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import IO, Any

import obstore
from obstore.exceptions import BaseError
from obstore.store import LocalStore, ObjectStore, S3Store

from litesplit.errors import BadConfiguration, DiskFull, StoreUnavailable

log = logging.getLogger(__name__)
_TEMPORARY_FOLDER = "staging"
_FULL = (errno.ENOSPC, errno.EDQUOT)
_NO_BUCKET = "<Code>NoSuchBucket</Code>"
# Parts share the link, so fewer of them each end sooner.
_PARTS_AT_ONCE = 4
# A lock in a bucket that is older than this was left by a server that died.
LOCK_LEASE = timedelta(seconds=10)
_LOCK_WAIT_SECONDS = 60
# boto3 hands out keys with as little as ten minutes left, which obstore by default would keep for thirty.
_KEYS_LAST = timedelta(minutes=10)
# obstore reads these by itself.
_ENDPOINT_VARIABLES = "AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"
# As obstore reads a switch.
_TRUE = "1", "true", "on", "yes", "y"


def _cause(error: BaseException) -> str:
    """What went wrong, with the service's own code and message first where it sent them."""
    text = str(error)
    first_line = text.partition("\n")[0].partition("<")[0].rstrip(": ")[:300]
    if code := re.search(r"<Code>([^<]{1,80})</Code>", text):
        message = re.search(r"<Message>([^<]{1,300})", text)
        return f"{code[1]}: {html.unescape(message[1]) if message else 'no message'} ({first_line})"
    # A network's error is only in the details that follow.
    detail = re.search(r'\b(TimedOut)\b|\bmessage: "([^"]{1,200})"', text)
    return f"{first_line} ({detail[1] or detail[2]})" if detail else first_line


@contextmanager
def _unless_absent() -> Iterator[None]:
    """End the block quietly if the key is missing. obstore raises the same where the whole bucket is."""
    try:
        yield
    except FileNotFoundError as error:
        if _NO_BUCKET in str(error):
            raise


@contextmanager
def storage_errors(place: str = "The store") -> Iterator[None]:
    """Turn the errors of a disk or a bucket into `DiskFull` or `StoreUnavailable`."""
    try:
        yield
    except (BaseError, OSError) as error:
        # obstore gives the system's error only as text.
        if getattr(error, "errno", None) in _FULL or any(f"(os error {code})" in str(error) for code in _FULL):
            raise DiskFull(f"{place} has no space left, and nothing was kept: free some, and try again.") from error
        raise StoreUnavailable(f"{place} failed: {_cause(error)}") from error


class Objects:
    """Objects in a bucket. A write that has returned is durable, and seen by every later read and listing."""

    def __init__(self, backend: ObjectStore, writer: ObjectStore | None = None) -> None:
        self.backend = backend
        self._writer = writer or backend

    def get_before_first_write(self, key: str) -> bytes | None:
        """The object, or None also if the bucket is missing, since some servers make one at its first write."""
        try:
            return self.get(key)
        except StoreUnavailable as error:
            if _NO_BUCKET not in str(error.__cause__):
                raise
        return None

    def get(self, key: str) -> bytes | None:
        with storage_errors(), _unless_absent():
            return self._read(key)
        return None

    def _read(self, key: str) -> bytes:
        return bytes(obstore.get(self.backend, key).bytes())

    def has(self, key: str) -> bool:
        with storage_errors(), suppress(FileNotFoundError):
            return bool(obstore.head(self.backend, key))
        # The reply to HEAD has no body, and so does not say whether the key is missing or the bucket.
        return self.get(key) is not None

    def size_and_version(self, key: str) -> tuple[int, str] | None:
        """The object's size, and a tag that changes when it is written. None if it is absent."""
        with storage_errors(), suppress(FileNotFoundError):
            found = obstore.head(self.backend, key)
            return found["size"], f"{found['e_tag']} {found['last_modified']}"
        # Raises if it is the bucket that is missing.
        self.has(key)
        return None

    def written_at(self, key: str) -> datetime | None:
        with storage_errors(), suppress(FileNotFoundError):
            return obstore.head(self.backend, key)["last_modified"]
        return None

    def put(self, key: str, content: bytes | IO[bytes]) -> None:
        with storage_errors():
            obstore.put(self._writer, key, content, max_concurrency=_PARTS_AT_ONCE)

    def delete(self, key: str) -> None:
        with storage_errors(), _unless_absent():
            obstore.delete(self.backend, key)

    def keys(self, folder: str, after: str = "") -> Iterator[str]:
        """The keys within `folder`, sorted. Each page of a bucket's listing is fetched only when it is reached."""
        with storage_errors():
            for page in obstore.list(self.backend, folder, offset=f"{folder}/{after}" if after else None):
                yield from (entry["path"].removeprefix(f"{folder}/") for entry in page)

    def write_lock(self) -> AbstractContextManager[None]:
        """A lock that excludes other writers. A bucket has none."""
        return nullcontext()

    @contextmanager
    def lock(self, subject: str) -> Iterator[None]:
        """A brief lock on one subject, which needs no conditional writes.

        Each server writes a mark and then lists the marks. Of two that overlap, at least one sees the other's, and
        withdraws its own for a random while.
        """
        give_up = time.monotonic() + _LOCK_WAIT_SECONDS
        pause = 0.05
        while True:
            self.put(mark := f"locks/{subject}/{secrets.token_hex(16)}", b"")
            try:
                if self._is_only_mark(mark):
                    yield
                    return
            finally:
                self._remove_mark(mark)
            if time.monotonic() > give_up:
                raise StoreUnavailable(f"Other servers keep holding the store's locks/{subject}: try again.")
            time.sleep(random.uniform(0, pause := min(2 * pause, 2)))

    def _is_only_mark(self, mark: str) -> bool:
        """Whether all other marks have expired, by the bucket's own clock, since the servers' need not agree."""
        with storage_errors():
            listed = obstore.list(self.backend, mark.rpartition("/")[0]).collect()
        others = {entry["path"]: entry["last_modified"] for entry in listed}
        if (now := others.pop(mark, None)) is None:
            return False
        expired = [other for other, written in others.items() if now - written > LOCK_LEASE]
        for other in expired:
            self._remove_mark(other)
        return len(expired) == len(others)

    def _remove_mark(self, mark: str) -> None:
        try:
            self.delete(mark)
        except StoreUnavailable as error:
            log.warning("The store's %s stays, and is ignored after %d s: %s", mark, LOCK_LEASE.seconds, error)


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
        with self._regular_file(key) as file:
            return file.read()

    @contextmanager
    def _regular_file(self, key: str) -> Iterator[IO[bytes]]:
        """The open file. A pipe or a device in its place is refused, since reading one might never end."""
        with open(self.path / key, "rb", 0, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise OSError(errno.EINVAL, "Not a regular file")
            yield file

    def size_and_version(self, key: str) -> tuple[int, str] | None:
        with storage_errors(), suppress(FileNotFoundError), self._regular_file(key) as file:
            found = os.fstat(file.fileno())
            return found.st_size, f"{found.st_ino} {found.st_ctime_ns}"
        return None

    def has(self, key: str) -> bool:
        with storage_errors():
            return (self.path / key).is_file()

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
                self.clear_temporary(Path(temporary).name)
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

    def clear_temporary(self, prefix: str = "") -> None:
        with storage_errors():
            for leftover in (self.path / _TEMPORARY_FOLDER).glob(f"{prefix}*"):
                if re.fullmatch(r"[0-9a-f]{32}(#\d+)?", leftover.name):
                    leftover.unlink(missing_ok=True)

    @contextmanager
    def write_lock(self) -> Iterator[None]:
        with storage_errors(), self._opened(".") as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    @contextmanager
    def lock(self, subject: str) -> Iterator[None]:
        """Lock nothing, since `write_lock` already excludes every other writer of a folder."""
        yield


def _aws_settings() -> dict[str, Any]:
    """The arguments that give obstore the keys that AWS's own tools would find, and a profile's region and endpoint."""
    from botocore.exceptions import BotoCoreError, ClientError  # type: ignore[import-untyped]
    from botocore.session import Session  # type: ignore[import-untyped]
    from obstore.auth.boto3 import Boto3CredentialProvider

    variable = os.environ.get
    if variable("AWS_ACCESS_KEY_ID") and not variable("AWS_SECRET_ACCESS_KEY", "").strip():
        raise BadConfiguration("AWS_ACCESS_KEY_ID is set, but AWS_SECRET_ACCESS_KEY is empty: set both, or neither.")
    session = Session()
    try:
        profile = session.get_scoped_config()
        region = variable("AWS_REGION") or variable("AWS_DEFAULT_REGION") or profile.get("region") or "us-east-1"
        # boto3 needs a region to assume a role, and does not read AWS_REGION.
        session.set_config_variable("region", region)
        settings = {"region": region}
        if profile.get("endpoint_url") and not any(map(variable, _ENDPOINT_VARIABLES)):
            settings["endpoint"] = profile["endpoint_url"]
        if variable("AWS_SKIP_SIGNATURE", "").lower() in _TRUE:
            return settings
        if session.get_credentials() is None:
            raise BadConfiguration(
                "There are no AWS keys for the store: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
            )
    except (BotoCoreError, ClientError) as error:
        raise StoreUnavailable(f"AWS's settings cannot be read: {error}") from error
    return settings | {"credential_provider": Boto3CredentialProvider(session, ttl=_KEYS_LAST)}


def open_objects(location: str) -> Objects:
    if "://" not in location:
        return Folder(location)
    if not re.match("s3://[^/]", location):
        raise BadConfiguration(f"--store {location} is neither a folder nor s3://bucket/prefix.")
    if re.match("s3://[^/]+--x-s3(/|$)", location):
        raise BadConfiguration(f"--store {location} is a directory bucket, which lists in no order: use a general one.")
    aws = _aws_settings()

    def client(retry_seconds: int, **timeouts: str) -> S3Store:
        options: Any = {"allow_http": True, "connect_timeout": "2s", **timeouts}
        retries: Any = {
            "max_retries": 100,
            "retry_timeout": timedelta(seconds=retry_seconds),
            "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=2), "base": 2},
        }
        return S3Store.from_url(location, client_options=options, retry_config=retries, **aws)

    # obstore's defaults would retry for three minutes, and cut off any transfer after 30 s. Its read timeout also runs
    # while a request is being sent, so writes have a client without one.
    try:
        return Objects(client(9, read_timeout="10s", timeout="1h"), writer=client(60, timeout="10m"))
    except (BaseError, ValueError) as error:
        raise BadConfiguration(f"--store {location} cannot be used: {str(error).splitlines()[0]}") from error
