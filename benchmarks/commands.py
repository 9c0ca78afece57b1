"""Measures the wall time and peak memory of a Python process."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

_POLL_INTERVAL_SECONDS = 0.02


class ProcessUsage(NamedTuple):
    """A process's wall time, peak memory excluding mapped files, and standard output."""

    seconds: float
    peak_memory_bytes: int
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_memory_bytes / 1e9:.2f} GB"


def measure_python_process(
    *arguments: str | Path, environment: Mapping[str, str] | None = None
) -> ProcessUsage:
    """Runs Python with `arguments`. Raises CalledProcessError if it fails."""
    with tempfile.TemporaryFile("w+") as output_file:
        start_time = time.perf_counter()
        peak_bytes = 0
        process = psutil.Popen([sys.executable, *arguments], stdout=output_file, env=environment)
        while process.poll() is None:
            memory = process.memory_info()
            peak_bytes = max(peak_bytes, memory.rss - getattr(memory, "shared", 0))
            time.sleep(_POLL_INTERVAL_SECONDS)
        elapsed_seconds = time.perf_counter() - start_time
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        output_file.seek(0)
        return ProcessUsage(elapsed_seconds, peak_bytes, output_file.read())
