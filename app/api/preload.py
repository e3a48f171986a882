"""`serve --load`: storing files before the first request is taken."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from litesplit.api.catalog import Catalog
from litesplit.api.counters import Counters
from litesplit.api.uploads import add_file, name_from
from litesplit.config import Config
from litesplit.errors import BadConfiguration, InvalidModel, TooLarge
from litesplit.workers.ipc.messages import INSPECTION
from litesplit.workers.ipc.worker_spec import WorkerSpec
from litesplit.workers.pool.link import LocalLink
from litesplit.workers.pool.routing import Pool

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


async def preload(config: Config, specs: Sequence[WorkerSpec], counters: Counters) -> list[str]:
    """Store the files of `--load`, and return a name or id for each model.

    A bad file in a folder is skipped, but one that was named stops the server.
    """
    pool = Pool([LocalLink(spec) for spec in specs if spec.role == INSPECTION], config.limits)
    catalog, taken, loaded = Catalog(config, pool, counters), set[str](), []
    try:
        for path in dict.fromkeys(_files(config.load)):
            taken.add(name := name_from(path.stem, taken))
            try:
                with path.open("rb") as file:
                    uploaded, _ = await add_file(catalog, file, name)
            except (OSError, InvalidModel, TooLarge) as error:
                problem = f"Cannot load {path}: {getattr(error, 'strerror', error)}"
                if path in config.load:
                    raise BadConfiguration(problem) from error
                log.error("%s", problem)
                continue
            for model in uploaded.get("models", [uploaded]):
                log.info("Loaded %s as %s", path, ", ".join(model["names"]))
                loaded.append(name if name in model["names"] else model["id"])
    finally:
        pool.close()
    return loaded
