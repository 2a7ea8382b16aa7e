"""The NumPy backend on machines unlike this one: containers, and other BLAS libraries."""

import math
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import headwise as hw
from headwise_numpy import _blas, _cores, _threads
from headwise_numpy._backend import NumpyBackend

V2 = "1 0 0:1 {top} /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"
V1 = "1 0 0:1 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
V1 += "2 0 0:2 {top} /sys/fs/cgroup/cpu rw shared:3 - cgroup cgroup rw,cpu,cpuacct\n"
GROUPS = {
    "a container": ("0::/", V2, "/", {"cpu.max": "150000 100000\n"}, 1.5),
    "no limit": ("0::/", V2, "/", {"cpu.max": "max 100000\n"}, math.inf),
    "a parent's limit": ("0::/a/b", V2, "/", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
    "part of the tree": ("0::/pod/c", V2, "/pod", {"c/cpu.max": "50000 100000"}, 0.5),
    "version 1": ("4:cpu,cpuacct:/d", V1, "/d", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, 3),
    "version 1, no limit": ("4:cpu:/", V1, "/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "9"}, math.inf),
}


@pytest.mark.parametrize(("groups", "mounts", "top", "limits", "cores"), GROUPS.values(), ids=GROUPS)
def test_the_quota_is_read(tmp_path, groups, mounts, top, limits, cores):
    files = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts.format(top=top)}
    for name, text in (files | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _cores.quota(tmp_path) == cores


def test_a_system_without_control_groups_has_no_quota(tmp_path):
    assert _cores.quota(tmp_path) == math.inf


def blas_threads():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_eight_threads_on_a_quota_of_one_core_become_one(monkeypatch):
    seen = []

    class Watched(NumpyBackend):
        def __init__(self):
            self._pool = _threads.ThreadPool()  # one that knows each BLAS that other tests have loaded

        def linear(self, x, weight, bias):
            seen.append((self.worker_count(), blas_threads()))
            return super().linear(x, weight, bias)

    monkeypatch.setattr(_cores, "quota", lambda: 1.0)
    with threadpool_limits(8):
        before, layer = blas_threads(), hw.Linear(2, 2, device=Watched())
        layer(np.ones(2, np.float32))
        assert blas_threads() == before
    assert seen == [(1, {1})]


class PerThread(threading.local):
    """A library like MKL, or OpenBLAS on OpenMP: a limit holds only in the thread that sets it."""

    num_threads = 4

    @contextmanager
    def limit(self, limits):
        before, self.num_threads = self.num_threads, limits
        yield
        self.num_threads = before


class Accelerate(threading.local):
    mode = 0

    def BLASGetThreading(self):
        return self.mode

    def BLASSetThreading(self, mode):
        self.mode = mode


def workers_on(monkeypatch, library=None, accelerate=None):
    found = SimpleNamespace(lib_controllers=[library] if library else [], limit=library and library.limit)
    monkeypatch.setattr(_blas, "ThreadpoolController", lambda: SimpleNamespace(select=lambda user_api: found))
    monkeypatch.setattr(_blas, "_accelerate", lambda: accelerate)
    monkeypatch.setattr(_threads, "usable_cores", lambda: 2)
    for name in ("OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    return _threads.ThreadPool()


def on_both_threads(workers, look):
    seen, together = [], threading.Barrier(2, timeout=30)
    workers.run(lambda _: (together.wait(), seen.append(look())), [0, 1])
    return seen


def test_a_limit_that_belongs_to_a_thread_is_set_in_each(monkeypatch):
    library = PerThread()
    assert on_both_threads(workers_on(monkeypatch, library), lambda: library.num_threads) == [1, 1]
    assert library.num_threads == 4


def test_a_mac_uses_every_core_and_holds_accelerate_to_one(monkeypatch):
    accelerate = Accelerate()
    workers = workers_on(monkeypatch, accelerate=accelerate)
    assert on_both_threads(workers, accelerate.BLASGetThreading) == [1, 1]
    assert accelerate.mode == 0
    monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", "1")
    assert workers.count() == 1
