"""Compares the time to a target GAP of the default mixture of experts and the starter's recipe.

    python -m benchmarks.youtube8m_training SHARDS [--gap 0.65] [--epochs 100]

Both run sequentially through `vidjax train`. The output gives the duration of the training steps
up to the first evaluation that reaches the GAP, and the duration of the entire command.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

from benchmarks.tables import describe_hardware


def main() -> None:
    """Trains both recipes, and prints their GAP per epoch and their time to the target."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    parser.add_argument("--gap", type=float, default=0.65)
    parser.add_argument("--epochs", type=int, default=100, help="epochs of the starter's recipe")
    arguments = parser.parse_args()
    starter_recipe = ["yt8m_moe:starter", f"--config.epochs={arguments.epochs}"]
    for recipe in ["yt8m_moe"], starter_recipe:
        with tempfile.TemporaryDirectory() as run_directory:
            command = [sys.executable, "-m", "vidjax.main", "--quiet", "--json", "--config"]
            command += [*recipe, "--data", arguments.shards, "--workdir", run_directory]
            command += ["--config.eval.every=38"]
            start_time = time.perf_counter()
            results = json.loads(subprocess.check_output(command))
            total_seconds = time.perf_counter() - start_time
            records = map(json.loads, Path(run_directory, "metrics.jsonl").read_text().splitlines())
            gap_by_step = {
                record["step"]: record["eval/gap"] for record in records if "eval/gap" in record
            }
            batch_size = json.loads(Path(run_directory, "config.json").read_text())["config"][
                "batch_size"
            ]
        gap_by_step[results["steps"]] = results["gap"]
        print(f"\n{recipe[0]}: GAP {results['gap']:.3f}, {total_seconds:.0f} s in total")
        print(
            "  by epoch:",
            *(
                f"{step * batch_size / results['train_videos']:.0f}: {gap:.3f},"
                for step, gap in gap_by_step.items()
            ),
        )
        if steps_at_target := [step for step, gap in gap_by_step.items() if gap >= arguments.gap]:
            seconds = steps_at_target[0] * batch_size / results["videos_per_second"]
            print(f"  {arguments.gap} after {seconds:.0f} s of training steps")
    # This comes last, since `jax.devices` initializes the GPU and reserves its memory.
    print(describe_hardware(jax.devices()[0].device_kind))


if __name__ == "__main__":
    main()
