"""Models by content hash. A model exists once its record does, and every change takes effect in one atomic write.

format.json          the version of this layout
blobs/<id>           a model's bytes
records/<id>.json    what was derived from them, and any quarantine
settings/<id>.json   what a user has set for its predictions
names/<name>         an id
history/<name>       the models that the name has held, once it has moved
loads/<name>         the file that `--load` gave the name to, and the models that it has found there
upcoming/<name>      the id that the name is about to take, so that other servers can warm it
locks/<name>/<token> in a bucket, marks a change to the name that is under way
aliases/<id>/<name>  a hint that the name may hold this id, so that finding a model's names needs no search
tuned/<id>/<key>     what the target `auto` measured
uploading/<id>       in a folder, marks a new blob until its record is written
"""

import errno
import hashlib
import logging
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import IO, Any

import orjson
from obstore.exceptions import PermissionDeniedError

from litesplit.errors import BadConfiguration, DamagedModel, DiskFull, ModelInUse, StoreUnavailable, UnknownModel
from litesplit.store.names import MODEL_ID, NAME, HistoryEntry, Load, Names, holder, name_key, name_of
from litesplit.store.objects import Folder, open_objects

log = logging.getLogger(__name__)
Record = dict[str, Any]
FORMAT_VERSION = 1
_FORMAT = "format.json"
# What says that one file is at fault, where any other error may pass.
_FILE_ERRORS = (errno.EACCES, errno.EPERM, errno.EIO, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.EINVAL)


def unknown_model(reference: str) -> UnknownModel:
    return UnknownModel(f"No model has the id or name {reference[:80]!r}: upload it, or list the models at /models.")


def checksum(content: Record) -> str:
    return hashlib.sha256(orjson.dumps(content, option=orjson.OPT_SORT_KEYS)).hexdigest()


class ModelStore:
    def __init__(self, location: str) -> None:
        self.location = location
        self.objects = open_objects(location)
        self.naming = Names(self.objects, self._get_small)

    def prepare(self) -> None:
        """Start a new store, or clear what a killed server left in a folder. Another format is refused untouched."""
        with self.objects.write_lock():
            marker = self.objects.get_before_first_write(_FORMAT)
            if marker is None:
                self.objects.put(_FORMAT, orjson.dumps({"litesplit_store": FORMAT_VERSION}))
            elif (version := _parsed(_FORMAT, marker).get("litesplit_store")) is None:
                raise BadConfiguration(
                    f"The {_FORMAT} of the store {self.location} is damaged: restore it or, if no later litesplit "
                    "has used the store, remove it."
                )
            elif version != FORMAT_VERSION:
                raise BadConfiguration(
                    f"The store {self.location} has the format {version}, and this litesplit reads "
                    f"{FORMAT_VERSION}: upgrade litesplit, or choose another --store."
                )
            elif isinstance(self.objects, Folder):
                self.objects.clear_temporary()
                self._clear_interrupted_uploads()
                self._restore_hints()

    def is_reachable(self) -> bool:
        try:
            self.objects.get(_FORMAT)
        except StoreUnavailable:
            return False
        return True

    @contextmanager
    def _reading(self, key: str) -> Iterator[None]:
        """Raise `DamagedModel` where this key cannot be read and the rest of the store can."""
        try:
            yield
        except StoreUnavailable as error:
            cause = error.__cause__
            is_lasting = isinstance(cause, PermissionDeniedError) or any(
                getattr(cause, "errno", None) == code or f"(os error {code})" in str(cause) for code in _FILE_ERRORS
            )
            if is_lasting and self.is_reachable():
                reason = getattr(cause, "strerror", None) or str(cause).splitlines()[0][-160:]
                raise DamagedModel(
                    f"The store's {key} cannot be read ({reason}): mend or remove it, and upload the model again."
                ) from error
            raise

    def _get_small(self, key: str) -> bytes | None:
        """A record, name or timing. One that cannot be read is empty, and so harms nothing but itself."""
        try:
            with self._reading(key):
                return self.objects.get(key)
        except DamagedModel as error:
            log.warning("%s", error)
            return b""

    def _keys(self, folder: str) -> list[str]:
        """The keys in one model's folder, or none if that cannot be read."""
        try:
            with self._reading(folder):
                return list(self.objects.keys(folder))
        except DamagedModel as error:
            log.warning("%s", error)
            return []

    def _restore_hints(self) -> None:
        """Write the missing `aliases/`, without which a name is not listed with its model, and outlives it."""
        for key in self._keys("names"):
            if NAME.fullmatch(name := name_of(key)) and (model_id := self.naming.holder(name)):
                try:
                    if not self.objects.has(hint := f"aliases/{model_id}/{key}"):
                        self.objects.put(hint, b"")
                except (StoreUnavailable, DiskFull) as error:
                    log.warning("The name %s works, but is not listed with its model: %s", name, error)

    def _clear_interrupted_uploads(self) -> None:
        """Remove each blob that has an upload's mark and no record. Without a mark, the record may just be lost."""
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

    def add(self, record: Record, content: IO[bytes]) -> bool:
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
            except DiskFull:
                if has_new_blob:
                    self._remove(model_id, self.names(model_id))
                raise
            if is_marked:
                self.objects.delete(f"uploading/{model_id}")
        return is_new

    def _write(self, record: Record, content: IO[bytes]) -> None:
        content.seek(0)
        self.objects.put(f"blobs/{record['id']}", content)
        self.objects.put(f"records/{record['id']}.json", orjson.dumps(record))

    def update(self, model_id: str, changes: Record) -> None:
        with self.objects.write_lock():
            record = self.record(model_id)
            if record is None:
                raise unknown_model(model_id)
            self.objects.put(f"records/{model_id}.json", orjson.dumps(record | changes))

    def record(self, model_id: str) -> Record | None:
        """The model's record, or None. A damaged one reads as stale, since all but the id can be derived again."""
        stored = self._get_small(key := f"records/{model_id}.json")
        return None if stored is None else _parsed(key, stored) | {"id": model_id}

    def content(self, model_id: str) -> bytes:
        with self._reading(key := f"blobs/{model_id}"):
            content = self.objects.get(key)
        if content is None:
            raise self._missing(model_id)
        if hashlib.sha256(content).hexdigest() != model_id:
            raise _changed(model_id)
        return content

    def check_blob(self, model_id: str, size: int | None = None) -> str:
        """Raise unless the model's bytes are there in full, without reading them. Returns a tag of their version."""
        with self._reading(key := f"blobs/{model_id}"):
            found = self.objects.size_and_version(key)
        if found is None:
            raise self._missing(model_id)
        if size not in (None, found[0]):
            raise _changed(model_id)
        return found[1]

    def _missing(self, model_id: str) -> UnknownModel | DamagedModel:
        if self.record(model_id) is None:
            return unknown_model(model_id)
        return DamagedModel(f"The bytes of model {model_id} are missing from the store: upload it again.")

    def ids(self, after: str = "", most: int | None = None) -> list[str]:
        listed = self.objects.keys("records", after if MODEL_ID.fullmatch(after) else "")
        ids = (key.removesuffix(".json") for key in listed)
        return list(islice((i for i in ids if MODEL_ID.fullmatch(i) and i > after), most))

    def resolve(self, reference: str) -> Record | None:
        model_id = self.naming.holder(reference) if NAME.fullmatch(reference) else reference
        return self.record(model_id) if MODEL_ID.fullmatch(model_id) else None

    def names(self, model_id: str) -> list[str]:
        hinted = filter(NAME.fullmatch, map(name_of, self._keys(f"aliases/{model_id}")))
        return sorted(name for name in hinted if self.naming.holder(name) == model_id)

    def all_names(self, after: str, most: int) -> list[str]:
        """Up to `most` names that follow `after`, in the order of their keys."""
        return list(islice(filter(NAME.fullmatch, map(name_of, self.objects.keys("names", name_key(after)))), most))

    def change_name(
        self, name: str, change: Callable[[list[HistoryEntry]], list[HistoryEntry]], inherited: Record | None = None
    ) -> list[HistoryEntry]:
        """Replace the name's history with what `change` makes of it, and return that. An empty one removes the name.

        The name's new model first gets the `inherited` settings, so that no request finds it there without them.
        """
        with self.objects.write_lock(), self.naming.changing(name) as before:
            after = change(before)
            if after and self.record(after[0].model_id) is None:
                raise unknown_model(after[0].model_id)
            if inherited:
                self._inherit(holder(after), inherited)
            if after != before:
                self.naming.write(name, before, after)
            elif after:
                self.objects.put(f"aliases/{holder(after)}/{name_key(name)}", b"")
            # In a bucket, another server's delete can come between the check and the write.
            if after and self.record(after[0].model_id) is None:
                self.naming.write(name, after, before)
                raise unknown_model(after[0].model_id)
        return after

    def loads(self) -> dict[str, Load]:
        """What `--load` has done, by name."""
        names = filter(NAME.fullmatch, map(name_of, self._keys("loads")))
        return {name: load for name in names if (load := self._load(name))}

    def _load(self, name: str) -> Load | None:
        stored = self._get_small(key := f"loads/{name_key(name)}")
        return None if stored is None else Load.parse(key, stored)

    def note_load(self, name: str, change: Callable[[Load | None], Load]) -> None:
        """Replace the name's record of loads with what `change` makes of it, unless the name is gone."""
        with self.objects.write_lock(), self.naming.changing(name) as history:
            if history and (after := change(before := self._load(name))) != before:
                self.objects.put(f"loads/{name_key(name)}", after.to_bytes())

    def settings(self, model_id: str) -> bytes | None:
        """The JSON of the model's saved settings, if it has any."""
        with self._reading(key := f"settings/{model_id}.json"):
            return self.objects.get(key)

    def save_settings(self, model_id: str, settings: Record) -> None:
        """Replace the model's settings. They lie apart from its record, which an upload of the same bytes rewrites."""
        with self.objects.write_lock():
            self._save_settings(model_id, settings)

    def inherit_settings(self, model_id: str, settings: Record) -> None:
        """Save the settings, unless the model has some."""
        with self.objects.write_lock():
            self._inherit(model_id, settings)

    def _inherit(self, model_id: str, settings: Record) -> None:
        if self.settings(model_id) is None:
            self._save_settings(model_id, settings)

    def _save_settings(self, model_id: str, settings: Record) -> None:
        key = f"settings/{model_id}.json"
        if settings:
            self.objects.put(key, orjson.dumps(settings))
        # Checked after the write, since in a bucket another server's delete can come at any time.
        is_gone = self.record(model_id) is None
        if is_gone or not settings:
            self.objects.delete(key)
        if is_gone:
            raise unknown_model(model_id)

    def tuned(self, model_id: str, key: str) -> Record:
        """What was remembered under the key, or nothing if that is absent or damaged."""
        stored = self._get_small(path := f"tuned/{model_id}/{key}")
        tuned = {} if stored is None else _parsed(path, stored)
        return tuned if tuned.pop("checksum", None) == checksum(tuned) else {}

    def remember_tuned(self, model_id: str, key: str, tuned: Record) -> None:
        self.objects.put(f"tuned/{model_id}/{key}", orjson.dumps(tuned | {"checksum": checksum(tuned)}))

    def delete(self, model_id: str, force: bool = False) -> None:
        """Delete a model with its name. If it has several, raise `ModelInUse`, unless `force` is set."""
        with self.objects.write_lock():
            if len(names := self.names(model_id)) > 1 and not force:
                shown = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
                raise ModelInUse(
                    f"Model {model_id} has {len(names)} names ({shown}), which would all go with their histories: "
                    "remove one alone with DELETE /names/{name}, or add ?force=true."
                )
            self._remove(model_id, names)

    def _remove(self, model_id: str, names: list[str]) -> None:
        """Delete all of a model, names first, so that none outlives an interruption and returns with the bytes."""
        self._remove_names(model_id, names)
        for key in self._keys(f"tuned/{model_id}"):
            self.objects.delete(f"tuned/{model_id}/{key}")
        # The record goes twice, since in a bucket another server's upload can bring it back before the blob is gone.
        for key in f"records/{model_id}.json", f"blobs/{model_id}", f"records/{model_id}.json":
            self.objects.delete(key)
        # A name that another server has moved here meanwhile would otherwise outlive the model.
        self._remove_names(model_id, names)
        self.objects.delete(f"settings/{model_id}.json")
        self.objects.delete(f"uploading/{model_id}")

    def _remove_names(self, model_id: str, names: list[str]) -> None:
        """Remove `names`. Any other name that has come to the model since goes back to the one that it had."""
        for key in self._keys(f"aliases/{model_id}"):
            if not NAME.fullmatch(name := name_of(key)):
                self.objects.delete(f"aliases/{model_id}/{key}")
                continue
            with self.naming.changing(name) as history:
                if holder(history) == model_id:
                    self.naming.write(name, history, [] if name in names else history[1:])
                self.objects.delete(f"aliases/{model_id}/{key}")


def _changed(model_id: str) -> DamagedModel:
    return DamagedModel(f"The stored bytes of model {model_id} no longer have that hash: upload it again.")


def _parsed(key: str, stored: bytes) -> Record:
    """The stored JSON object, or an empty one if it is damaged."""
    with suppress(orjson.JSONDecodeError):
        if isinstance(parsed := orjson.loads(stored.removeprefix(BOM_UTF8)), dict):
            return parsed
    log.warning("The store's %s is damaged, and is read as empty", key)
    return {}
