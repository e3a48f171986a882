"""Models by content hash. A model exists once its record does, and every change is one atomic write."""

import hashlib
import re
from collections import defaultdict
from typing import IO, Any

import orjson

from app.errors import BadConfiguration, DamagedModel, UnknownModel
from app.store.objects import Objects

Record = dict[str, Any]
FORMAT_VERSION = 1
MODEL_ID = re.compile(r"[0-9a-f]{64}")
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
_FORMAT = "format.json"


def unknown_model(reference: str) -> UnknownModel:
    return UnknownModel(f"No model has the id or name {reference[:80]!r}: upload it, or list the models at /models.")


def _name_key(name: str) -> str:
    """Some file systems do not tell capitals apart, so each is marked."""
    return "names/" + re.sub("[A-Z]", lambda capital: "+" + capital[0].lower(), name)


def _name_of(key: str) -> str:
    return re.sub(r"\+(.)", lambda marked: marked[1].upper(), key)


class ModelStore:
    def __init__(self, location: str) -> None:
        self.objects = Objects(location)
        self._named: dict[str, tuple[str, str]] = {}

    def check_format(self) -> None:
        """Starts a new store, and leaves alone one that this version cannot read."""
        marker = self.objects.get(_FORMAT)
        if marker is None:
            self.objects.put(_FORMAT, orjson.dumps({"litesplit_store": FORMAT_VERSION}))
        elif (version := _parsed(marker).get("litesplit_store")) != FORMAT_VERSION:
            raise BadConfiguration(
                f"The store {self.objects.location} has the format {version}, and this litesplit reads "
                f"{FORMAT_VERSION}: upgrade litesplit, or choose another --store."
            )

    def add(self, record: Record, content: IO[bytes]) -> None:
        self.objects.put(f"blobs/{record['id']}", content)
        self.update(record)

    def update(self, record: Record) -> None:
        self.objects.put(f"records/{record['id']}.json", orjson.dumps(record))

    def record(self, model_id: str) -> Record | None:
        """All but the id can be derived from the bytes again, so a damaged record is only a stale one."""
        stored = self.objects.get(f"records/{model_id}.json")
        return None if stored is None else _parsed(stored) | {"id": model_id}

    def content(self, model_id: str) -> bytes:
        content = self.objects.get(f"blobs/{model_id}")
        if content is None and self.record(model_id) is None:
            raise unknown_model(model_id)
        if content is None or hashlib.sha256(content).hexdigest() != model_id:
            raise DamagedModel(f"The stored bytes of model {model_id} no longer have that hash: upload it again.")
        return content

    def ids(self) -> list[str]:
        listed = (key.removesuffix(".json") for key in self.objects.versions("records"))
        return sorted(filter(MODEL_ID.fullmatch, listed))

    def resolve(self, reference: str) -> Record | None:
        if NAME.fullmatch(reference):
            reference = (self.objects.get(_name_key(reference)) or b"").decode(errors="replace")
        return self.record(reference) if MODEL_ID.fullmatch(reference) else None

    def name(self, name: str, model_id: str) -> None:
        self.objects.put(_name_key(name), model_id.encode())

    def names(self) -> defaultdict[str, list[str]]:
        """Each model's names. Only those that changed since the last call are read."""
        named = {}
        for key, version in self.objects.versions("names").items():
            known = self._named.get(key)
            if known is None or known[0] != version:
                known = version, (self.objects.get(f"names/{key}") or b"").decode(errors="replace")
            named[key] = known
        self._named = named
        names = defaultdict(list)
        for name, model_id in sorted((_name_of(key), model_id) for key, (_, model_id) in named.items()):
            names[model_id].append(name)
        return names

    def delete(self, model_id: str) -> None:
        """Names go first, so that an interrupted delete leaves none to come back with the same bytes."""
        for name in self.names()[model_id]:
            self.objects.delete(_name_key(name))
        self.objects.delete(f"records/{model_id}.json")
        self.objects.delete(f"blobs/{model_id}")


def _parsed(stored: bytes) -> Record:
    try:
        parsed = orjson.loads(stored)
    except orjson.JSONDecodeError:
        return {}
    return parsed if isinstance(parsed, dict) else {}
