"""Multi-host coordination, device meshes and sharding.

All processes run the same command, and the primary process (index 0) writes the outputs. The
coordination functions also work in a single process, where they do not communicate.
"""

from vidjax.distributed.coordination import (
    barrier,
    check_same_across_processes,
    gather_json_values,
    get_process_count,
    get_process_index,
    is_primary_process,
    run_on_primary,
)
from vidjax.distributed.data_sharing import share_data_work
from vidjax.distributed.failure_detection import monitor_failures
from vidjax.distributed.initialize import connect
from vidjax.distributed.topology import publish_host_usage
from vidjax.distributed.work_distribution import (
    check_shared_directory,
    enable_work_sharding,
    map_across_processes,
    run_leader_first,
)

__all__ = [
    "barrier",
    "check_same_across_processes",
    "check_shared_directory",
    "connect",
    "enable_work_sharding",
    "gather_json_values",
    "get_process_count",
    "get_process_index",
    "is_primary_process",
    "map_across_processes",
    "monitor_failures",
    "publish_host_usage",
    "run_leader_first",
    "run_on_primary",
    "share_data_work",
]
