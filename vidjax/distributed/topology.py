"""Reports to the data loader this process's device count and the processes on its host."""

import functools
import os
import socket

import jax

from data_pipelines.common import resources
from vidjax.distributed.coordination import gather_json_values
from vidjax.runtime import backend


@functools.cache
def publish_host_usage() -> None:
    """Stores this process's `HostUsage` for the data loader. Every process must call it.

    Processes that Slurm binds to disjoint CPU sets each keep all of their cores.
    """
    hostname = socket.gethostname()
    cpu_ids = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    local_cpu_ids = [
        ids for name, ids in gather_json_values((hostname, [*cpu_ids])) if name == hostname
    ]
    usage = resources.HostUsage(
        accelerator_count=0 if backend.get_backend().is_cpu else jax.local_device_count(),
        processes_per_cpu_set=sum(not cpu_ids.isdisjoint(ids) for ids in local_cpu_ids),
        processes_per_host=len(local_cpu_ids),
    )
    resources.set_host_usage(usage)
