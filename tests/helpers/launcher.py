"""Runs a test function on simulated hosts: loopback processes, by default with separate caches."""

import importlib
import json
import os
import socket
import subprocess
import sys
from typing import NamedTuple

from tests.helpers.paths import PROJECT_DIRECTORY

TIMEOUT_SECONDS = 600


class ProcessResult(NamedTuple):
    """The exit status and the captured output of one host."""

    status: int
    stdout: str
    stderr: str


def launch_hosts(directory, arguments, host_count=2, device_count=2, use_shared_cache=False):
    """Runs `python ARGUMENTS` with the coordinator flags, in a separate directory per host."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        flags = [
            f"--coordinator=127.0.0.1:{server.getsockname()[1]}",
            f"--num_processes={host_count}",
        ]
    host_directories = [directory / f"host{index}" for index in range(host_count)]
    processes = []
    for host_index, host_directory in enumerate(host_directories):
        host_directory.mkdir(parents=True, exist_ok=True)
        environment = os.environ | {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(device_count),
            "VIDJAX_CACHE": str((directory if use_shared_cache else host_directory) / "cache"),
            "PYTHONPATH": str(PROJECT_DIRECTORY),
        }
        command = [sys.executable, *map(str, arguments), *flags, f"--process_id={host_index}"]
        with (
            open(host_directory / "stdout", "w") as stdout,
            open(host_directory / "stderr", "w") as stderr,
        ):
            processes.append(
                subprocess.Popen(
                    command, cwd=host_directory, env=environment, stdout=stdout, stderr=stderr
                )
            )
    try:
        return [
            ProcessResult(
                process.wait(TIMEOUT_SECONDS),
                *((host_directory / name).read_text() for name in ("stdout", "stderr")),
            )
            for process, host_directory in zip(processes, host_directories, strict=True)
        ]
    finally:
        for process in processes:
            process.kill()


def run_on_hosts(directory, function, *arguments, **options):
    """Calls `function(*arguments)` on each host. Paths are passed as strings."""
    call = json.dumps([function.__module__, function.__name__, arguments], default=str)
    return launch_hosts(directory, ["-m", __name__, call], **options)


if __name__ == "__main__":
    import vidjax.distributed

    address, process_count, process_index = (flag.partition("=")[2] for flag in sys.argv[2:])
    vidjax.distributed.connect(address, int(process_count), int(process_index))
    module_name, name, values = json.loads(sys.argv[1])
    getattr(importlib.import_module(module_name), name)(*values)
