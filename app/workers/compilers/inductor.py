"""Compiling in a child process, one function at a time, into a cache on disk that every worker reads."""

import logging
import os
import subprocess
from pathlib import Path

import torch

from litesplit.config import DEFAULT_LIMITS
from litesplit.engine.lru import Lru
from litesplit.engine.runtime.backends.torch.tiers.compiling import (
    CompileJob,
    CompilingFailed,
    compile_to,
    import_compiler,
)
from litesplit.system.processes import describe_exit, spawn
from litesplit.workers.compilers.cache import CompileCache

log = logging.getLogger(__name__)
_REMEMBERED_FAILURES = 1024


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
        self.child: tuple[str, subprocess.Popen[bytes]] | None = None
        self.failures: Lru[str, str] = Lru(_REMEMBERED_FAILURES)

    def poll(self, job: CompileJob) -> Path | None:
        """The compiled function's file, or None while it is being made. Raises `CompilingFailed` if it cannot be."""
        if self.child and self.child[1].poll() is not None:
            (key, process), self.child = self.child, None
            with process:
                if process.returncode:
                    self.failures.get(key, lambda: f"the compiler ended with {describe_exit(process.returncode)}")
        if path := self.cache.find(job.key):
            return path
        if failure := self.failures.entries.get(job.key):
            raise CompilingFailed(failure)
        if self.child is None:
            log.info("Compiling a partition into %s", self.cache.path(job.key))
            self.child = job.key, spawn(_compile, job, self.cache)
        return None
