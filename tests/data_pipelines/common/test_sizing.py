"""Tests that the loader's size follows the host's cores, devices and cgroup limits."""

from types import SimpleNamespace

import joblib
import psutil
import pytest

from data_pipelines.common import resources, sizing
from data_pipelines.common.resources import HostUsage

GIB = 1 << 30
SLURM_V2 = {
    "membership": "0::/slurm/job_7/task_0\n",
    "slurm/job_7/cpu.max": "550000 100000\n",
    "slurm/job_7/memory.max": f"{8 * GIB}\n",
    "slurm/job_7/memory.stat": f"anon {2 * GIB}\nfile {5 * GIB}\nshmem {GIB}\n",
    "slurm/job_7/task_0/cpu.max": "max 100000\n",
    "slurm/job_7/task_0/memory.max": "max\n",
}
DOCKER_V1 = {
    "membership": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n",
    "cpu/cpu.cfs_quota_us": "600000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "memory/memory.limit_in_bytes": f"{8 * GIB}\n",
    "memory/memory.stat": f"total_cache {5 * GIB}\ntotal_rss {2 * GIB}\ntotal_shmem {GIB}\n",
}
UNLIMITED_V1 = DOCKER_V1 | {
    "cpu/cpu.cfs_quota_us": "-1\n",
    "memory/memory.limit_in_bytes": "9223372036854771712\n",
}


@pytest.fixture
def mock_host(monkeypatch, tmp_path):
    def configure_host(core_count=128, memory_gib=1024, cgroup_files=None, **usage):
        memory = SimpleNamespace(total=memory_gib * GIB, available=memory_gib * GIB)
        monkeypatch.setattr(joblib, "cpu_count", lambda: core_count)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
        monkeypatch.setattr(resources, "_host_usage", HostUsage(**usage))
        monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
        monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP", tmp_path / "membership")
        for name, content in (cgroup_files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    return configure_host


@pytest.mark.parametrize(
    ("cgroup_files", "expected"),
    [
        (SLURM_V2, (6, 8, 5)),
        (DOCKER_V1, (6, 8, 5)),
        (UNLIMITED_V1, (128, 1024, 1024)),
        ({}, (128, 1024, 1024)),
    ],
)
def test_resources_follow_cgroup_limits(mock_host, cgroup_files, expected):
    mock_host(cgroup_files=cgroup_files)
    memory_gib = resources.get_memory_limit() / GIB, resources.get_available_memory() / GIB
    assert (resources.get_core_count(), *memory_gib) == expected


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ({"core_count": 112, "accelerator_count": 8}, 104),
        ({"core_count": 112, "processes_per_cpu_set": 8}, 13),
        ({"core_count": 112}, 16),
        ({"core_count": 4}, 4),
        ({"core_count": 2}, 0),
        ({"core_count": 112, "accelerator_count": 0}, 0),
    ],
)
def test_process_count_follows_cores_and_devices(mock_host, host, expected):
    mock_host(**host)
    assert sizing.choose_process_count(batch_seconds=2.5, batch_count=1000) == expected


def test_process_count_is_low_when_batches_are_few_or_cheap(mock_host):
    mock_host(accelerator_count=8)
    assert sizing.choose_process_count(batch_seconds=0.3, batch_count=4) == 0
    assert sizing.choose_process_count(batch_seconds=0.0002, batch_count=10**6) == 0
    assert sizing.choose_process_count(batch_seconds=0.0045, batch_count=10**6) == 4


def test_pool_prefetches_four_batches_when_batches_are_chunked():
    assert sizing.PoolSize(104, 1, max_chunks_per_batch=512).prefetch_count == 4
    assert sizing.PoolSize(6, 1, max_chunks_per_batch=1).prefetch_count == 12


def test_pool_and_prefetch_shrink_when_memory_is_limited(mock_host):
    size = sizing.PoolSize(104, 1, max_chunks_per_batch=512)
    mock_host(memory_gib=1024)
    assert sizing.shrink_to_memory(size, GIB, 0, 0) == size
    assert sizing.choose_prefetch_count(8, GIB) == 8
    # The budget of 11 GiB fits 8 slots and 10 processes of 0.3 GiB.
    mock_host(memory_gib=44, processes_per_host=2)
    assert sizing.shrink_to_memory(size, GIB, 0, 0).process_count == 10
    assert sizing.choose_prefetch_count(8, GIB) == 7
    assert sizing.choose_prefetch_count(8, 4 * GIB) == 1
    with pytest.raises(MemoryError):
        sizing.shrink_to_memory(size, 4 * GIB, 0, 0)
