"""The bound on compiled code, with plain files in place of a compiler's."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

from litesplit.workers.compilers import cache as compile_cache
from litesplit.workers.compilers import inductor as compiler
from litesplit.workers.compilers.cache import CompileCache
from tools.local_server import wait_for


def aged(folder, *names):
    """Files of 100 bytes that were last used long ago, the oldest first."""
    for position, name in enumerate(names):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(100))
        os.utime(path, (1000 + position,) * 2)


def left(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(compiler, "import_compiler", lambda: None)
    monkeypatch.setattr(os, "environ", os.environ.copy())


def test_the_least_recently_used_go_at_start_and_other_files_stay(tmp_path, no_compiler):
    aged(tmp_path, "notes", "compiling-1/x", "a.compiled", "inductor/fx/1/x", "b.compiled", "inductor/ab/x")
    compiler.ChildCompiler(tmp_path, 200)
    assert left(tmp_path) == {"notes", "b.compiled", "inductor/ab/x"}
    assert not (tmp_path / "inductor/fx").exists()


def test_a_file_that_a_worker_asks_for_counts_as_used(tmp_path, no_compiler):
    aged(tmp_path, "a.compiled", "b.compiled")
    assert compiler.ChildCompiler(tmp_path).poll(SimpleNamespace(key="a")) == tmp_path / "a.compiled"
    CompileCache(tmp_path, 100).prune(wait=True)
    assert left(tmp_path) == {"a.compiled"}


def test_the_files_of_one_kernel_go_together(tmp_path):
    aged(tmp_path, "inductor/triton/k/group", "inductor/triton/k/binary", "a.compiled")
    CompileCache(tmp_path, 200).prune(wait=True)
    assert left(tmp_path) == {"a.compiled"}


def test_a_compile_prunes_all_but_what_it_made(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "_IN_USE_SECONDS", 0)
    aged(tmp_path, "a.compiled")
    with CompileCache(tmp_path, 10).adding("b") as output:
        # File times come from a coarser clock.
        time.sleep(0.05)
        output.write_bytes(bytes(100))
    assert left(tmp_path) == {"b.compiled"}


def test_nothing_is_removed_under_another_workers_compile(tmp_path):
    cache = CompileCache(tmp_path, 10)
    aged(tmp_path, "inductor/ab/x")

    def compile_another():
        with cache.adding("b") as output:
            output.write_bytes(b"b")

    with ThreadPoolExecutor() as threads:
        with cache.adding("a") as output:
            cache.prune(wait=False)
            other = threads.submit(compile_another)
            wait_for(lambda: cache.find("b"))
            time.sleep(0.1)
            assert left(tmp_path) == {"inductor/ab/x", "b.compiled"}
            output.write_bytes(b"a")
        other.result()
    assert left(tmp_path) == {"a.compiled", "b.compiled"}


def failure(child, key):
    with pytest.raises(compiler.CompilingFailed) as raised:
        wait_for(lambda: child.poll(SimpleNamespace(key=key)))
    return str(raised.value)


def obey(job, _):
    if job.key == "raise":
        raise SyntaxError("no such thing")
    if job.key == "hang":
        time.sleep(600)
    os._exit(1)


@pytest.fixture
def obeying(monkeypatch, no_compiler):
    monkeypatch.setattr(compiler, "_compile", obey)
    monkeypatch.setattr(compiler, "ChildProcess", partial(compiler.ChildProcess, fork=True))


def test_only_the_latest_failures_are_remembered(tmp_path, monkeypatch, obeying):
    monkeypatch.setattr(compiler, "_REMEMBERED_FAILURES", 2)
    child = compiler.ChildCompiler(tmp_path)
    for key in "abc":
        assert child.poll(SimpleNamespace(key=key)) is None
        assert failure(child, key) == "the compiler ended with exit status 1"
    assert list(child.failures) == ["b", "c"]


def test_a_compiler_that_raises_or_hangs_fails_its_job(tmp_path, monkeypatch, obeying, caplog):
    child = compiler.ChildCompiler(tmp_path)
    assert failure(child, "raise") == "the compiler raised SyntaxError" and "no such thing" in caplog.text
    monkeypatch.setattr(compiler, "_COMPILE_SECONDS", 0.1)
    assert failure(child, "hang") == "the compiler did not finish in 0.1 s"
