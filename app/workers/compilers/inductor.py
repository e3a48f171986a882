"""Compiling in a child process, one function at a time, into a cache on disk that every worker reads."""

import logging
import os
from functools import partial
from pathlib import Path

import torch
from cachetools import LRUCache

from litesplit.config import DEFAULT_LIMITS
from litesplit.engine.runtime.backends.torch.tiers.compiling import (
    CompileJob,
    CompilingFailed,
    compile_to,
    import_compiler,
)
from litesplit.system.processes import ChildProcess, Crashed, finished
from litesplit.workers.compilers.cache import CompileCache

log = logging.getLogger(__name__)
_REMEMBERED_FAILURES = 1024
# Generous, since the compiler gets only the time that serving leaves.
_COMPILE_SECONDS = 3600


def _compile(job: CompileJob, cache: CompileCache) -> None:
    os.nice(10)
    torch.set_num_threads(job.threads)
    with cache.adding(job.key) as output:
        compile_to(job, output)


class ChildCompiler:
    def __init__(self, cache: Path, max_bytes: int = DEFAULT_LIMITS.max_compile_cache_bytes) -> None:
        # Private, because these files are run as code.
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.cache = CompileCache(cache, max_bytes)
        self.cache.prune(wait=False)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self.cache.inductor_folder)
        # With more threads, inductor starts a pool of processes that would outlive a killed worker.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        import_compiler()
        self.child = ChildProcess(__name__)
        self.running_key: str | None = None
        self.failures: LRUCache[str, str] = LRUCache(_REMEMBERED_FAILURES)

    def poll(self, job: CompileJob) -> Path | None:
        """The compiled function's file, or None while it is being made. Raises `CompilingFailed` if it cannot be."""
        if self.running_key and finished([self.child]):
            key, self.running_key = self.running_key, None
            try:
                self.child.result()
            except Crashed as crash:
                self.failures[key] = f"the compiler {crash}"
            except Exception as error:
                log.warning("The compiler failed", exc_info=error)
                self.failures[key] = f"the compiler raised {type(error).__name__}"
        if path := self.cache.find(job.key):
            return path
        if failure := self.failures.get(job.key):
            raise CompilingFailed(failure)
        if self.running_key is None:
            log.info("Compiling a partition into %s", self.cache.path(job.key))
            self.child.start(partial(_compile, job, self.cache), _COMPILE_SECONDS)
            self.running_key = job.key
        return None
