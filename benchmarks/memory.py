"""Checks that each recipe's full-size step fits a small GPU, and that a long run does not leak.

    python -m benchmarks.memory fit [RECIPES...] [--gigabytes G]
    python -m benchmarks.memory flat TRAIN_ARGUMENTS...

`fit` compiles the float32 step as the trainer would for a T4 of that size, with the `cuda` extra.
`flat` runs `vidjax train`, and prints its peak resident memory in each tenth of the steps.
"""

import argparse
import dataclasses
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from etils import epath
from jax.sharding import Mesh

from benchmarks.full_size import RECIPES, make_full_size_step, write_placeholder_data
from benchmarks.gpu_targets import T4, make_compile_only_mesh
from vidjax.distributed.sharding import ShardingPlan
from vidjax.runs.run_directory import read_metric_records
from vidjax.runtime import backend
from vidjax.training import memory

_USABLE_MEMORY_FRACTION = 0.75 * 0.9
"""JAX allocates 75% of a GPU's memory, and the trainer budgets 90% of that for the step."""
_POLL_SECONDS = 0.5
_INTERVAL_COUNT = 10


def main() -> None:
    """Runs the check named on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["fit", "flat"])
    parser.add_argument("--gigabytes", type=float, default=15.8, help="GPU memory (default: T4)")
    arguments, extra_arguments = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.check == "flat":
            print_resident_memory(extra_arguments, Path(directory))
            return
        mesh = make_compile_only_mesh(T4, 1)
        write_placeholder_data(Path(directory))
        budget_bytes = _USABLE_MEMORY_FRACTION * 1e9 * arguments.gigabytes
        for recipe in extra_arguments or RECIPES:
            print_step_memory(recipe, Path(directory), mesh=mesh, budget_bytes=budget_bytes)


def print_step_memory(recipe: str, data_directory: Path, mesh: Mesh, budget_bytes: float) -> None:
    """Prints the microbatching and rematerialization that the trainer chooses for a budget."""
    with (
        backend.use_backend(T4.defaults),
        backend.use_precision("float32"),
        mock.patch.object(memory, "_get_local_memory_budget", lambda: budget_bytes),
    ):
        step = make_full_size_step(recipe, data_directory, "float32")
        state, batch = step.get_input_shapes(step.config.batch_size)
        learner = dataclasses.replace(step.learner, plan=ShardingPlan(mesh))
        compiled_step = memory.compile_step(learner, state, batch, None)
    usage = compiled_step.run.memory_analysis()
    used_bytes = usage.argument_size_in_bytes + usage.temp_size_in_bytes
    print(
        f"{recipe}, batch size {step.config.batch_size}: "
        f"microbatches={compiled_step.microbatch_count}, remat={compiled_step.use_remat}, "
        f"{used_bytes / 1e9:.1f} of {budget_bytes / 1e9:.1f} GB",
        flush=True,
    )


def print_resident_memory(train_arguments: list[str], run_directory: Path) -> None:
    """Runs `vidjax train`, and prints its peak resident memory in each interval of steps."""
    command = [sys.executable, "-m", "vidjax", "train", "--quiet", f"--workdir={run_directory}"]
    process = psutil.Popen([*command, *train_arguments], stdout=subprocess.DEVNULL)
    samples = []
    while process.poll() is None:
        if records := list(read_metric_records(epath.Path(run_directory))):
            samples.append((records[-1]["step"], process.memory_info().rss))
        time.sleep(_POLL_SECONDS)
    if process.returncode:
        raise SystemExit(f"Training failed with exit code {process.returncode}.")
    steps, resident_bytes = np.transpose(samples)
    for end_step in np.linspace(1 / _INTERVAL_COUNT, 1, _INTERVAL_COUNT) * steps[-1]:
        is_in_interval = (steps >= end_step - steps[-1] / _INTERVAL_COUNT) & (steps < end_step)
        peak_bytes = resident_bytes[is_in_interval].max(initial=0)
        print(f"up to step {end_step:>8.0f}: at most {peak_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
