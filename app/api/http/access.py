"""Access control: API keys or, on a server without any, checks of a request's host and origin."""

import hashlib
import ipaddress
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlsplit

from litesplit.config import Config
from litesplit.errors import Forbidden, Unauthorized

HEALTH_PATHS = frozenset({"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"})
# The pages are the same on every server, and a browser must have them before it can be given a key.
_PAGES = re.compile(r"/|/docs|/openapi\.json|/(page|static-offline-docs)/[\w.-]+")
_READ_ONLY_POSTS = re.compile(
    r"/infer|/models/[^/]+/(predict|compare|verify)|/v2/models/[^/]+(/versions/[^/]+)?/infer|/v2/repository/index"
)
_DOWNLOADS = re.compile(r"/models/[^/]+/content/?")
# No one can register these in public DNS, and so no one can point them at this server.
_PRIVATE_SUFFIXES = (".localhost", ".internal", ".cluster.local")


def _digest(key: bytes) -> bytes:
    """A key's hash. Looking that up, unlike the key itself, takes a time that reveals nothing of the keys."""
    return hashlib.sha256(key).digest()


class _KeyHolder(NamedTuple):
    caller: str
    is_admin: bool


def _caller(key: str) -> str:
    """What stands for a key outside this process. Every server derives the same, slowly, to hinder guessing."""
    return hashlib.pbkdf2_hmac("sha256", key.encode(), b"litesplit caller", iterations=1000, dklen=16).hex()


class AccessControl:
    def __init__(self, config: Config) -> None:
        self._holders = {
            _digest(key.encode()): _KeyHolder(_caller(key), is_admin) for key, is_admin in config.api_keys.items()
        }
        self._allowed_hosts = config.allowed_hosts

    def check(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> str:
        """Return the request's caller, which is empty where it needs no key. Raises if the request is not allowed."""
        reads = method in ("GET", "HEAD")
        if path in HEALTH_PATHS or (reads and _PAGES.fullmatch(path)):
            return ""
        if not self._holders:
            self._check_site(headers)
            return ""
        is_for_any_key = (reads and not _DOWNLOADS.fullmatch(path)) or _READ_ONLY_POSTS.fullmatch(path)
        return self.check_key(headers.get(b"authorization", b""), needs_admin=not is_for_any_key)

    def check_key(self, authorization: bytes, needs_admin: bool) -> str:
        """Return the header's caller, or "" on a server without keys. Raises unless its key may do what is asked."""
        if not self._holders:
            return ""
        scheme, _, key = authorization.partition(b" ")
        holder = self._holders.get(_digest(key.strip())) if scheme.lower() == b"bearer" else None
        if holder is None:
            raise Unauthorized("The request has no valid key: send the header 'Authorization: Bearer KEY'.")
        if needs_admin and not holder.is_admin:
            raise Forbidden("This key is for inference only: use an admin key to change or download the models.")
        return holder.caller

    def _check_site(self, headers: Mapping[bytes, bytes]) -> None:
        host = headers.get(b"host", b"localhost").decode("latin-1").lower()
        if not _is_allowed_host(host, self._allowed_hosts):
            raise Forbidden(
                f"This server has no API keys, and does not answer to the name {host[:80]!r}: "
                "add it to LITESPLIT_ALLOWED_HOSTS, or set LITESPLIT_API_KEYS."
            )
        origin = headers.get(b"origin", b"").decode("latin-1").lower()
        # Behind a proxy, Host may be the proxy's name for us.
        is_foreign = origin and origin.partition("://")[2] != host and _hostname(origin) not in self._allowed_hosts
        if is_foreign or headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site"):
            raise Forbidden("A page on another site may not use a server that has no API keys: open this server's own.")


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or "?."
    except ValueError:
        return "?."


@lru_cache(256)
def _is_allowed_host(host: str, allowed: frozenset[str]) -> bool:
    name = _hostname(f"//{host}")
    try:
        return bool(ipaddress.ip_address(name))
    except ValueError:
        return "." not in name or name.endswith(_PRIVATE_SUFFIXES) or name in allowed
