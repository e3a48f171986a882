"""What the target `auto` has measured, kept in a folder so that the next run starts without timing its plans."""

import json
import logging
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from litesplit import __version__
from litesplit.bulk.inputs import sha256
from litesplit.engine.results.encoding import to_json
from litesplit.engine.results.runs import Timing

log = logging.getLogger(__name__)


def cached_timing(folder: Path, model: bytes, conditions: tuple[object, ...], measure: Callable[[], Timing]) -> Timing:
    """The timing in the folder, or else a new one. One with a note is not kept, as that may be its sample's doing."""
    versions = __version__, version("torch"), version("ai-edge-litert")
    path = folder / f"{sha256(repr((sha256(model), versions, conditions)).encode())}.json"
    try:
        return Timing.from_plain(json.loads(path.read_bytes()))
    except FileNotFoundError:
        pass
    except (OSError, ValueError, TypeError, KeyError) as error:
        log.warning("The timing in %s cannot be read, so it is measured again: %s", path, error)
    timing = measure()
    if not timing.note:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            path.write_bytes(to_json(timing))
        except OSError as error:
            log.warning("The target auto will time its plans on each run, as %s cannot be written: %s", folder, error)
    return timing
