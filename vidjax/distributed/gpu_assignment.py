"""Divides a host's GPUs among its processes. Otherwise each process would open all of them."""

import importlib.util
import os
import socket
from pathlib import Path

import jax

from data_pipelines.common.errors import InputError
from vidjax.distributed.coordination import exchange_json_values

DEVICE_DIRECTORY = Path("/dev")


def assign_local_gpus(process_index: int, process_count: int) -> None:
    """Restricts this process to its share of the GPUs that other processes see too.

    Every process must call it after `jax.distributed.initialize`, and before JAX opens a device.

    Args:
        process_index: The index of this process, from 0.
        process_count: The number of processes on all hosts.

    Raises:
        InputError: If more processes than GPUs share a host.
    """
    gpu_names = _list_unassigned_gpus()
    visible_gpus = [socket.gethostname(), *gpu_names]
    all_visible_gpus = exchange_json_values(visible_gpus, process_index, process_count)
    local_indices = [index for index, gpus in enumerate(all_visible_gpus) if gpus == visible_gpus]
    if not gpu_names or len(local_indices) == 1:
        return
    gpu_count = len(gpu_names) // len(local_indices)
    if not gpu_count:
        raise InputError(
            f"{len(local_indices)} processes on {visible_gpus[0]} share {len(gpu_names)} GPUs. "
            "Start at most one process per GPU, or set JAX_PLATFORMS=cpu."
        )
    first_id = local_indices.index(process_index) * gpu_count
    # This is the effect of `local_device_ids`, which must be known before the processes connect.
    device_ids = ",".join(map(str, range(first_id, first_id + gpu_count)))
    jax.config.update("jax_cuda_visible_devices", device_ids)


def _list_unassigned_gpus() -> list[str]:
    """Returns the GPUs that JAX would open, unless the user selected them or another platform."""
    platforms = jax.config.values["jax_platforms"] or "cuda"
    is_assigned = jax.config.values["jax_cuda_visible_devices"] != "all"
    has_plugin = importlib.util.find_spec("jax_plugins") is not None
    if is_assigned or not has_plugin or {"cuda", "gpu"}.isdisjoint(platforms.split(",")):
        return []
    if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in names.split(",") if name and not name.startswith("-")]
    return sorted(path.name for path in DEVICE_DIRECTORY.glob("nvidia[0-9]*"))
