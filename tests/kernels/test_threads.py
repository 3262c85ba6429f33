import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from qtool.kernels import IntegerWeights, Quant, ToInt32, get_backend
from qtool.kernels.bandwidth import read_bandwidth
from qtool.kernels.cpus import available_cpus, cgroup_cpus
from tests.kernels.backends import needs_native


def product(backend, seed=0):
    """A kernel of many tasks, its output, and what that should hold."""
    rng = np.random.default_rng(seed)
    x, w = rng.integers(0, 256, (200, 64), np.uint8), rng.integers(-64, 64, (64, 256), np.int8)
    out = np.zeros((200, 256), np.int32)
    return (
        backend.gemm(Quant(), IntegerWeights(w), ToInt32()).bind(x, out),
        out,
        x @ w.astype(np.int32),
    )


def is_right(kernel, out, want, repeats=1):
    for _ in range(repeats):
        out[:] = 0
        kernel()
        if not np.array_equal(out, want):
            return False
    return True


@needs_native
def test_several_callers_share_one_pool():
    backend = get_backend("native", 3)
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(lambda seed: is_right(*product(backend, seed), 100), range(4)))


@needs_native
@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning")
def test_the_pool_survives_a_fork_in_mid_job():
    import signal

    backend = get_backend("native", 3)
    mine, done = product(backend), threading.Event()

    def keep_busy(kernel=product(backend)[0]):  # noqa: B008
        while not done.is_set():
            kernel()

    busy = threading.Thread(target=keep_busy)
    busy.start()
    try:
        for _ in range(5):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(0 if is_right(*mine, 3) else 1)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
        busy.join()


@needs_native
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_workers_sleep_and_wake():
    tasks = Path("/proc/self/task")
    before = set(tasks.iterdir())
    job = product(get_backend("native", 5))
    workers = set(tasks.iterdir()) - before
    assert len(workers) == 4
    for _ in range(2):
        assert is_right(*job)
        deadline = time.monotonic() + 30
        while any((w / "stat").read_text().rpartition(")")[2].split()[0] != "S" for w in workers):
            assert time.monotonic() < deadline
            time.sleep(0.01)


@needs_native
def test_a_kernel_releases_the_gil():
    backend = get_backend("native", 1)
    kernel, _, _ = product(backend)
    many, go, ran = backend.chain([kernel] * 20), threading.Event(), []
    other = threading.Thread(target=lambda: go.wait() and ran.append(True))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # now the other thread runs only if this one lets go
    try:
        other.start()
        go.set()
        for _ in range(500):
            if not ran:
                many()
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        (
            "4:cpu,acct:/x",
            {"cpu,acct/cpu.cfs_quota_us": "300", "cpu,acct/cpu.cfs_period_us": "100"},
            3,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None),
    ],
)
def test_container_quotas(tmp_path, groups, files, cpus):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_cpus(tmp_path) == cpus


@pytest.mark.parametrize(("quota", "want"), [(None, 3), (2, 2), (8, 3)])
def test_the_default_respects_affinity_and_quota(monkeypatch, quota, want):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 5, 9}, raising=False)
    monkeypatch.setattr("qtool.kernels.cpus.cgroup_cpus", lambda: quota)
    assert available_cpus() == want


def test_the_memory_bandwidth_can_be_measured():
    assert read_bandwidth(3, size=1 << 16) > 0
