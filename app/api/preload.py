"""`serve --load`: storing files before the first request is taken."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from app.api.catalog import Catalog
from app.api.counters import Counters
from app.api.uploads import add_file, name_from
from app.config import Config
from app.errors import BadConfiguration, InvalidModel, TooLarge
from app.workers.jobs import INSPECTION
from app.workers.link import LocalLink
from app.workers.pool import Pool
from app.workers.seat import Seat

log = logging.getLogger(__name__)


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        found = [file for file in path.rglob("[!.]*") if file.suffix.lower() in (".tflite", ".task") and file.is_file()]
        if not found:
            log.warning("%s holds no .tflite or .task file", path)
        yield from sorted(found)


async def preload(config: Config, seats: Sequence[Seat], counters: Counters) -> None:
    """A bad file in a folder is passed over, but one that was asked for by name stops the server."""
    pool = Pool([LocalLink(seat) for seat in seats if seat.role == INSPECTION], config.limits)
    catalog, taken = Catalog(config, pool, counters), set[str]()
    try:
        for path in dict.fromkeys(_files(config.load)):
            taken.add(name := name_from(path.stem, taken))
            try:
                with path.open("rb") as file:
                    shown, _ = await add_file(catalog, file, name)
            except (OSError, InvalidModel, TooLarge) as error:
                problem = f"Cannot load {path}: {getattr(error, 'strerror', error)}"
                if path in config.load:
                    raise BadConfiguration(problem) from error
                log.error("%s", problem)
                continue
            for model in shown.get("models", [shown]):
                log.info("Loaded %s as %s", path, ", ".join(model["names"]))
    finally:
        pool.close()
