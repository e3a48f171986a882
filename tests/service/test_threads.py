import os

import psutil
import pytest

from litesplit.system import threads
from tests.service.client import own_server


@pytest.fixture
def sixteen_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))


V1 = "4:memory:/docker/x\n1:cpu,cpuacct:/docker/x\n0::/\n"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (None, {}, 16),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 16),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/pod/app:1\n", {"pod/cpu.max": "300000 100000\n", "pod/app:1/cpu.max": "max 100000\n"}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        (V1, {"cpu/docker/x/cpu.cfs_quota_us": "-1\n", "cpu/docker/x/cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_a_containers_quota_bounds_the_cores(groups, files, cores, sixteen_cores, tmp_path):
    written = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (written | {"proc/self/cgroup": groups} if groups else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("variable", "workers", "count"), [("", 4, 4), ("", 32, 1), ("2", 4, 2), (" 3,1", 1, 3), ("64", 2, 8), ("0", 2, 8)]
)
def test_workers_share_the_cores_within_omp_num_threads(variable, workers, count, monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 16)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert threads.default_threads(workers) == count


def test_threads_spin_briefly_unless_the_user_has_chosen_how_they_wait(monkeypatch):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    assert int(threads.thread_environment(4)["GOMP_SPINCOUNT"]) < 300_000
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    assert "GOMP_SPINCOUNT" not in threads.thread_environment(4)


@pytest.mark.parametrize(("flags", "count"), [((), 1), (("--threads", 3), 3)])
def test_a_worker_gets_the_flags_threads_or_else_the_variables(flags, count):
    with own_server(*flags, environment={"OMP_NUM_THREADS": 1}) as api:
        (worker,) = (worker for worker in api.http.get("/workers").json() if worker["role"] == "inference")
        assert (worker["threads"], psutil.Process(worker["pid"]).environ()["OMP_NUM_THREADS"]) == (count, str(count))
