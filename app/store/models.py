"""Models by content hash. A model exists once its record does, and every change takes effect in one atomic write.

format.json          the version of this layout
blobs/<id>           a model's bytes
records/<id>.json    what was derived from them, and any quarantine
names/<name>         an id
aliases/<id>/<name>  a hint that the name may hold this id, so that finding a model's names needs no search
tuned/<id>/<key>     what the target `auto` measured
uploading/<id>       in a folder, marks a new blob until its record is written
"""

import hashlib
import logging
import re
from contextlib import suppress
from itertools import islice
from typing import IO, Any

import orjson

from litesplit.errors import BadConfiguration, DamagedModel, DiskFull, UnknownModel
from litesplit.store.objects import Folder, open_objects

log = logging.getLogger(__name__)
Record = dict[str, Any]
FORMAT_VERSION = 1
MODEL_ID = re.compile(r"[0-9a-f]{64}")
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
_FORMAT = "format.json"


def unknown_model(reference: str) -> UnknownModel:
    return UnknownModel(f"No model has the id or name {reference[:80]!r}: upload it, or list the models at /models.")


def _name_key(name: str) -> str:
    """A name's key in the store, with each capital marked, since some file systems ignore case."""
    return re.sub("[A-Z]", lambda capital: "+" + capital[0].lower(), name)


def _name_of(key: str) -> str:
    return re.sub(r"\+(.)", lambda marked: marked[1].upper(), key)


class ModelStore:
    def __init__(self, location: str) -> None:
        self.location, self.objects = location, open_objects(location)

    def prepare(self) -> None:
        """Start a new store, or clear what a killed server left in a folder. Another format is refused untouched."""
        with self.objects.write_lock():
            marker = self.objects.get(_FORMAT)
            if marker is None:
                self.objects.put(_FORMAT, orjson.dumps({"litesplit_store": FORMAT_VERSION}))
            elif (version := _parsed(_FORMAT, marker).get("litesplit_store")) != FORMAT_VERSION:
                raise BadConfiguration(
                    f"The store {self.location} has the format {version}, and this litesplit reads "
                    f"{FORMAT_VERSION}: upgrade litesplit, or choose another --store."
                )
            elif isinstance(self.objects, Folder):
                self.objects.clear_temporary()
                self._clear_interrupted_uploads()

    def _clear_interrupted_uploads(self) -> None:
        """A blob with no record goes only if its upload left a mark. Otherwise it is the record that may be lost."""
        for model_id in list(filter(MODEL_ID.fullmatch, self.objects.keys("uploading"))):
            if self.record(model_id) is None:
                log.info("Removing the blob of model %s, whose upload was interrupted", model_id)
                self.objects.delete(f"blobs/{model_id}")
            self.objects.delete(f"uploading/{model_id}")
        if unlisted := set(filter(MODEL_ID.fullmatch, self.objects.keys("blobs"))).difference(self.ids()):
            log.warning(
                "%d blob(s) in %s have no record, such as %s. They are kept, and not served: "
                "restore records/, or upload those files again.",
                len(unlisted),
                self.location,
                min(unlisted),
            )

    def add(self, record: Record, content: IO[bytes], name: str | None = None) -> bool:
        """Store a model and return whether it is new. Known bytes are written again, which mends a damaged copy."""
        model_id = record["id"]
        with self.objects.write_lock():
            is_new = self.record(model_id) is None
            has_new_blob = is_new and not self.objects.has(f"blobs/{model_id}")
            # A bucket is shared, so there a mark could be another server's upload, and nothing is cleared.
            is_marked = has_new_blob and isinstance(self.objects, Folder)
            try:
                if is_marked:
                    self.objects.put(f"uploading/{model_id}", b"")
                self._write(record, content)
                # In a bucket, another server's delete can come between the blob and the record.
                if not self.objects.has(f"blobs/{model_id}"):
                    self._write(record, content)
                if name:
                    self.objects.put(f"aliases/{model_id}/{_name_key(name)}", b"")
                    self.objects.put(f"names/{_name_key(name)}", model_id.encode())
            except DiskFull:
                if has_new_blob:
                    self._remove(model_id)
                raise
            if is_marked:
                self.objects.delete(f"uploading/{model_id}")
        return is_new

    def _write(self, record: Record, content: IO[bytes]) -> None:
        content.seek(0)
        self.objects.put(f"blobs/{record['id']}", content)
        self.objects.put(f"records/{record['id']}.json", orjson.dumps(record))

    def update(self, model_id: str, changes: Record) -> Record:
        with self.objects.write_lock():
            record = self.record(model_id)
            if record is None:
                raise unknown_model(model_id)
            self.objects.put(f"records/{model_id}.json", orjson.dumps(record | changes))
        return record | changes

    def record(self, model_id: str) -> Record | None:
        """The model's record, or None. A damaged one reads as stale, since all but the id can be derived again."""
        stored = self.objects.get(key := f"records/{model_id}.json")
        return None if stored is None else _parsed(key, stored) | {"id": model_id}

    def content(self, model_id: str) -> bytes:
        content = self.objects.get(f"blobs/{model_id}")
        if content is None and self.record(model_id) is None:
            raise unknown_model(model_id)
        if content is None or hashlib.sha256(content).hexdigest() != model_id:
            raise DamagedModel(f"The stored bytes of model {model_id} no longer have that hash: upload it again.")
        return content

    def ids(self, after: str = "", most: int | None = None) -> list[str]:
        listed = self.objects.keys("records", after if MODEL_ID.fullmatch(after) else "")
        ids = (key.removesuffix(".json") for key in listed)
        return list(islice((i for i in ids if MODEL_ID.fullmatch(i) and i > after), most))

    def resolve(self, reference: str) -> Record | None:
        model_id = self._id_named(reference) if NAME.fullmatch(reference) else reference
        return self.record(model_id) if MODEL_ID.fullmatch(model_id) else None

    def _id_named(self, name: str) -> str:
        return (self.objects.get(f"names/{_name_key(name)}") or b"").decode(errors="replace")

    def names(self, model_id: str) -> list[str]:
        hinted = filter(NAME.fullmatch, map(_name_of, self.objects.keys(f"aliases/{model_id}")))
        return sorted(name for name in hinted if self._id_named(name) == model_id)

    def tuned(self, model_id: str, key: str) -> Record:
        stored = self.objects.get(path := f"tuned/{model_id}/{key}")
        return {} if stored is None else _parsed(path, stored)

    def remember_tuned(self, model_id: str, key: str, tuned: Record) -> None:
        self.objects.put(f"tuned/{model_id}/{key}", orjson.dumps(tuned))

    def delete(self, model_id: str) -> None:
        with self.objects.write_lock():
            self._remove(model_id)

    def _remove(self, model_id: str) -> None:
        """Delete all of a model, names first, so that none outlives an interruption and returns with the bytes."""
        for name in self.names(model_id):
            self.objects.delete(f"names/{_name_key(name)}")
        for folder in f"aliases/{model_id}", f"tuned/{model_id}":
            for key in list(self.objects.keys(folder)):
                self.objects.delete(f"{folder}/{key}")
        # The record goes twice, since in a bucket another server's upload can bring it back before the blob is gone.
        for key in f"records/{model_id}.json", f"blobs/{model_id}", f"records/{model_id}.json":
            self.objects.delete(key)
        self.objects.delete(f"uploading/{model_id}")


def _parsed(key: str, stored: bytes) -> Record:
    """The stored JSON object, or an empty one if it is damaged."""
    with suppress(orjson.JSONDecodeError):
        if isinstance(parsed := orjson.loads(stored), dict):
            return parsed
    log.warning("The store's %s is damaged, and is read as empty", key)
    return {}
