"""Starts JAX's distributed runtime."""

import re
import socket

import jax

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_parameter, is_command_line
from vidjax.distributed.gpu_assignment import assign_local_gpus


def connect(
    coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Connects this process to the others that run the same program. Call it before using JAX.

    Pass all three arguments or none. With none, JAX detects them from a TPU pod or a Slurm job.

    Args:
        coordinator: The address of process 0 as HOST:PORT, with a free port.
        num_processes: The total number of processes.
        process_id: The index of this process, from 0.

    Raises:
        InputError: If the arguments are incomplete or invalid, or the hosts' device counts differ.
    """
    jax.config.update("jax_enable_preemption_service", False)  # The service intercepts SIGTERM.
    if coordinator is None and num_processes is None and process_id is None:
        _initialize_from_environment()
    elif coordinator is None or num_processes is None or process_id is None:
        alternative = f"{format_parameter('distributed')} alone" if is_command_line() else "none"
        raise InputError(f"Pass all three of {_format_manual_parameters()}, or {alternative}.")
    else:
        _initialize_manually(coordinator, num_processes, process_id)
    if jax.device_count() != jax.process_count() * jax.local_device_count():
        raise InputError(
            f"Every host needs the same number of devices, but this host has "
            f"{jax.local_device_count()} of {jax.device_count()} on {jax.process_count()} hosts."
        )


def _format_manual_parameters() -> str:
    coordinator = format_parameter("coordinator", "HOST:PORT")
    return (
        f"{coordinator}, {format_parameter('num_processes')} and {format_parameter('process_id')}"
    )


def _initialize_from_environment() -> None:
    try:
        jax.distributed.initialize()
    except ValueError as error:
        raise InputError(
            f"JAX found no TPU pod or Slurm job. Pass {_format_manual_parameters()}."
        ) from error


def _initialize_manually(coordinator: str, process_count: int, process_index: int) -> None:
    address = re.fullmatch(r"(\S+):(\d{1,5})", coordinator)
    if not address or not 0 < (port := int(address[2])) < 2**16:
        raise InputError(
            f"{format_parameter('coordinator')} must be HOST:PORT, such as 10.0.0.2:8476. Got "
            f"{coordinator}."
        )
    if not 0 <= process_index < process_count:
        raise InputError(
            f"{format_parameter('process_id')} must be between 0 and {process_count - 1}. Got "
            f"{process_index}."
        )
    is_loopback = bool(re.fullmatch(r"localhost|127(\.\d+){3}", address[1]))
    if process_index == 0:
        try:  # JAX crashes if the port is in use.
            socket.create_server((address[1] if is_loopback else "", port)).close()
        except OSError as error:
            raise InputError(
                f"{format_parameter('coordinator', coordinator)} cannot be opened: "
                f"{error.strerror}. Choose another port."
            ) from None
    log.info(
        "Host %d of %d is waiting for the others at %s.", process_index, process_count, coordinator
    )
    jax.distributed.initialize(
        coordinator,
        process_count,
        process_index,
        cluster_detection_method="deactivate",  # Otherwise JAX may still query a metadata server.
        coordinator_bind_address=coordinator if is_loopback else None,
    )
    assign_local_gpus(process_index, process_count)
