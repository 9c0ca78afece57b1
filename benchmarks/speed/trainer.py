"""Measures the trainer's throughput, time to first step and fraction of peak FLOP/s."""

import dataclasses
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import vidjax
from benchmarks.timing import BenchmarkOptions, TableRow, format_number, make_rate_measure
from vidjax.runtime import backend

_TRAINING_ONLY_OVERRIDES = {"eval.final": False, "eval.every": 0, "report": False}


class TrainerBenchmark:
    """A `MeasureFn` that runs `vidjax.train` and returns the videos per second that it reports.

    The rate includes data loading and every step. It excludes preparation, compilation and saving.
    """

    def __init__(
        self, recipe: str, data: Any, overrides: Mapping[str, Any], options: BenchmarkOptions
    ) -> None:
        """Loads `recipe` with `overrides`, such as `{"steps": 20, "model.width": 8}`."""
        self._recipe = recipe
        self._data = data
        self._options = options
        self._overrides = {**_TRAINING_ONLY_OVERRIDES, **overrides}
        self.config = vidjax.load_config(recipe)
        self.config.update_from_flattened_dict(self._overrides)
        self.input_wait = 0.0

    def __call__(self) -> float:
        config = vidjax.Config(self.config)
        config.method = lambda *arguments: dataclasses.replace(
            self.config.method(*arguments), finish=None
        )
        with tempfile.TemporaryDirectory(dir=self._options.temporary_directory) as directory:
            results = vidjax.train(config, self._data, Path(directory, "run")).results
        self.input_wait = results["input_wait"]
        return results["videos_per_second"]

    def make_summary_line(self, workload: str, flops_per_second: float) -> TableRow:
        """Returns the table row, given the direct algorithm's FLOP/s. Call it after measuring."""
        with tempfile.TemporaryDirectory(dir=self._options.temporary_directory) as cache_directory:
            cold_seconds = self._measure_first_step_seconds(cache_directory)
            warm_seconds = self._measure_first_step_seconds(cache_directory)
        peak_flops = measure_peak_flops()
        cells = {
            "Work": workload,
            "GFLOP/s": format_number(flops_per_second / 1e9),
            "Share of the peak": (
                f"{flops_per_second / peak_flops:.0%} of {format_number(peak_flops / 1e9)}"
            ),
            "Input wait": f"{self.input_wait:.1%}",
            "First step, cold": f"{cold_seconds:.0f} s",
            "Warm": f"{warm_seconds:.0f} s",
        }
        return TableRow("Training runs", cells)

    def _measure_first_step_seconds(self, cache_directory: str) -> float:
        """Returns the time from starting the command until it logs its first step."""
        with tempfile.TemporaryDirectory(dir=self._options.temporary_directory) as directory:
            command = [sys.executable, "-m", "vidjax", "train", "--quiet", "--config", self._recipe]
            command += [f"--config.{name}={value}" for name, value in self._overrides.items()]
            command += ["--data", str(self._data), "--workdir", directory]
            cache_environment = {
                "JAX_COMPILATION_CACHE_DIR": cache_directory,
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": str(
                    backend.MIN_CACHED_COMPILE_SECONDS
                ),
            }
            metrics_path = Path(directory, "metrics.jsonl")
            start_time = time.perf_counter()
            with subprocess.Popen(
                command, env=os.environ | cache_environment, stdout=sys.stderr
            ) as process:
                while not (metrics_path.exists() and metrics_path.stat().st_size):
                    if process.poll() is not None:
                        raise RuntimeError(f"The command exited before its first step: {command}")
                    time.sleep(0.02)
                seconds = time.perf_counter() - start_time
                process.kill()
            return seconds


@functools.cache
def measure_peak_flops() -> float:
    """Returns the device's best FLOP/s on a large matrix product in the compute dtype."""
    matrix_size = 2048 if jax.default_backend() == "cpu" else 8192
    x = jax.random.normal(
        jax.random.key(0), (matrix_size, matrix_size), backend.get_compute_dtype()
    )
    matmul = jax.jit(jnp.matmul)
    measure = make_rate_measure(
        lambda: matmul(x, x).block_until_ready(), 2 * matrix_size**3, round_seconds=0.2
    )
    return max(measure() for _ in range(8))
