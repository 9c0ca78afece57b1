"""The cores and memory that this process may use, under its CPU affinity and its cgroups."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

import joblib
import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMORY_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")
# The memory.stat keys of cgroup v2 and v1. They exclude the page cache, which is reclaimable.
_UNRECLAIMABLE_KEYS = (("anon", "shmem"), ("total_rss", "total_shmem"))


@dataclasses.dataclass(frozen=True)
class HostUsage:
    """How the JAX processes of one job use this process's host.

    Attributes:
        accelerator_count: The number of accelerators that this process feeds, or 0 if the model
            runs on the CPU.
        processes_per_cpu_set: The processes whose CPU affinity overlaps this one's, itself
            included.
        processes_per_host: The processes that share the host's memory.
    """

    accelerator_count: int = 1
    processes_per_cpu_set: int = 1
    processes_per_host: int = 1


_host_usage = HostUsage()


def get_host_usage() -> HostUsage:
    """Returns the usage that `set_host_usage` recorded, or the single-process default."""
    return _host_usage


def set_host_usage(usage: HostUsage) -> None:
    """Records the host usage for the rest of this process's lifetime.

    Args:
        usage: How the job's processes share this host.
    """
    global _host_usage
    _host_usage = usage


def get_core_count() -> int:
    """Returns the cores in this process's affinity, within the CPU quota of each of its cgroups."""
    return min([joblib.cpu_count(), *filter(None, map(_read_cpu_quota, _iter_cgroups("cpu")))])


def get_cores_per_process() -> int:
    """Returns the core count divided among the processes that share those cores."""
    return max(get_core_count() // _host_usage.processes_per_cpu_set, 1)


def get_memory_limit() -> int:
    """Returns the host's RAM in bytes, or the lowest limit of this process's cgroups."""
    limits = map(_read_memory_limit, _iter_cgroups("memory"))
    return min([psutil.virtual_memory().total, *filter(None, limits)])


def get_available_memory() -> int:
    """Returns the bytes that this process can allocate before the host or a cgroup runs out."""
    available_bytes = psutil.virtual_memory().available
    for cgroup in _iter_cgroups("memory"):
        if limit := _read_memory_limit(cgroup):
            available_bytes = min(available_bytes, limit - _read_unreclaimable_bytes(cgroup))
    return max(available_bytes, 0)


def _iter_cgroups(controller: str) -> Iterator[Path]:
    """Yields this process's cgroup directories and their ancestors. Slurm limits an ancestor."""
    for line in _read_text(CGROUP_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            cgroup = Path(path.lstrip("/"))
            yield from (mount / ancestor for ancestor in (cgroup, *cgroup.parents))


def _read_cpu_quota(cgroup: Path) -> int | None:
    fields = _read_text(cgroup / "cpu.max").split() or [
        _read_text(cgroup / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    if len(fields) == 2 and all(map(str.isdigit, fields)):  # Unlimited is "max" or "-1".
        return math.ceil(int(fields[0]) / int(fields[1]))
    return None


def _read_memory_limit(cgroup: Path) -> int | None:
    values = (_read_text(cgroup / name) for name in _MEMORY_LIMIT_FILES)
    return min((int(value) for value in values if value.isdigit()), default=None)


def _read_unreclaimable_bytes(cgroup: Path) -> int:
    fields = _read_text(cgroup / "memory.stat").split()
    statistics = dict(zip(fields[::2], fields[1::2], strict=False))
    return max(sum(int(statistics.get(key, 0)) for key in keys) for keys in _UNRECLAIMABLE_KEYS)


def _read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
