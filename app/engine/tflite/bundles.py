"""A bundle, such as a MediaPipe `.task`, with its models read."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from litesplit.config import Limits
from litesplit.engine.tflite.archives import is_model
from litesplit.engine.tflite.external_weights import unpacked
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.reader import read_model
from litesplit.errors import LitesplitError, UnknownSignature

_LISTED_MEMBERS = 8


class BundleContents(NamedTuple):
    # Both by their paths through any nested bundles.
    models: Mapping[str, TfliteModel]
    files: Mapping[str, bytes]


def read_bundle(content: bytes, limits: Limits) -> BundleContents | None:
    """None if the content is a model, or no zip."""
    files = unpacked(content, limits)
    models = {}
    for path in [path for path in files if is_model(files[path])]:
        with naming_member(path):
            models[path] = read_model(files.pop(path), limits)
    return BundleContents(models, files) if models else None


def listed_members(paths: Collection[str]) -> str:
    listed = ", ".join(repr(path[-80:]) for path in list(paths)[:_LISTED_MEMBERS])
    return listed + ", and more" * (len(paths) > _LISTED_MEMBERS)


def not_one_model(paths: Collection[str]) -> UnknownSignature:
    """The error for what only a model with tensors of its own can do."""
    return UnknownSignature(
        f"A bundle has no tensors of its own: predict with it, or use one of its models, {listed_members(paths)}."
    )


@contextmanager
def naming_member(path: str) -> Iterator[None]:
    """Say in an error which of a bundle's models it is about. A lone model's path is empty."""
    try:
        yield
    except LitesplitError as error:
        if not path:
            raise
        raise type(error)(f"In the bundle's {path[-120:]!r}: {error}") from error
