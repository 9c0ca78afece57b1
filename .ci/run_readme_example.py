"""Runs the README's Python example in the current directory, after the demo has been trained there.

    python - CODE < .ci/run_readme_example.py

The code is unchanged, but its recipe gets the demo's size and its `workdir` a copy of the demo's
run. So `train` finds a finished run, where 800 steps would take several minutes.
"""

import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import vidjax
from vidjax import train


def train_at_demo_size(recipe: str, data: str, workdir: str) -> vidjax.Run:
    config = vidjax.load_config(recipe)
    config.demo(config)
    Path(data).symlink_to(vidjax.demo_data())
    shutil.copytree("runs/transrank-demo", workdir)
    return train(config, data, workdir)


def main() -> None:
    shutil.copy(min(Path(vidjax.demo_data()).rglob("*.mp4")), "new.mp4")
    variables = {}
    with mock.patch.object(vidjax, "train", train_at_demo_size):
        exec(sys.argv[1], variables)
    vectors = variables["vectors"]
    assert len(vectors) == 1 and np.isfinite(vectors).all() and vectors.any(), vectors


if __name__ == "__main__":
    main()
