"""Compiling in a child process, one function at a time, into a cache on disk that every worker reads."""

import logging
import os
import subprocess
import tempfile
from pathlib import Path

from litesplit.engine.backends.torch.tiers.compiling import CompileJob, CompilingFailed, compile_to, import_compiler
from litesplit.workers.processes import ending, spawn

log = logging.getLogger(__name__)


def _compile(job: CompileJob, path: Path) -> None:
    os.nice(10)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        compile_to(job, Path(scratch) / path.name)
        (Path(scratch) / path.name).replace(path)


class ChildCompiler:
    def __init__(self, cache: Path) -> None:
        # What lies here is run as code.
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.cache = cache
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "inductor")
        # More would be a pool of processes that outlive a killed worker.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        import_compiler()
        self.child: tuple[str, subprocess.Popen[bytes]] | None = None
        self.failures: dict[str, str] = {}

    def poll(self, job: CompileJob) -> Path | None:
        if self.child and self.child[1].poll() is not None:
            (key, process), self.child = self.child, None
            with process:
                if process.returncode:
                    self.failures[key] = f"the compiler ended with {ending(process.returncode)}"
        path = self.cache / f"{job.key}.compiled"
        if path.exists():
            return path
        if job.key in self.failures:
            raise CompilingFailed(self.failures[job.key])
        if self.child is None:
            log.info("Compiling a partition into %s", path)
            self.child = job.key, spawn(_compile, job, path)
        return None
