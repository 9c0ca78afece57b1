"""Shards the work of opening a dataset across hosts, and caches the result in the run directory."""

import contextlib
import os
from pathlib import Path

from etils import epath

from data_pipelines.common.cluster import Cluster, use_cluster
from data_pipelines.storage import cache
from data_pipelines.storage.paths import is_local
from vidjax.distributed.coordination import gather_json_values, get_process_count, get_process_index
from vidjax.distributed.work_distribution import find_hosts_without_access, run_leader_first

RUN_CACHE_NAME = ".cache"
"""A dot-prefixed name, so that a run directory with only the cache still counts as empty."""


def share_data_work(run_directory: epath.Path | None) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the hosts divide the work of opening a dataset.

    Every host must open the same datasets inside the context.

    Args:
        run_directory: The directory that stores the shared cache, or None if there is no run.
    """
    host_cache = cache.get_cache_directory()
    run_cache = None if run_directory is None else run_directory / RUN_CACHE_NAME
    if get_process_count() == 1 or not find_hosts_without_access(host_cache):
        shared_cache: epath.Path | None = host_cache
        if run_cache and _is_on_same_disk(host_cache, run_cache) and not run_cache.exists():
            run_cache = None  # A copy on the same disk would be lost along with `host_cache`.
    elif run_directory and not find_hosts_without_access(run_directory, should_retry=True):
        shared_cache = run_cache
    else:
        shared_cache = None
    return use_cluster(
        Cluster(
            process_index=get_process_index(),
            process_count=get_process_count(),
            shared_cache=shared_cache,
            run_cache=run_cache,
            gather=gather_json_values,
            run_leader_first=run_leader_first,
        )
    )


def _is_on_same_disk(*directories: epath.Path) -> bool:
    if not all(map(is_local, directories)):
        return False
    paths = map(Path, directories)
    ancestors = (next(filter(os.path.exists, [path, *path.parents])) for path in paths)
    return len({os.stat(ancestor).st_dev for ancestor in ancestors}) == 1
