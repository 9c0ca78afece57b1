"""End-to-end tests of the command line."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.paths import PROJECT_DIRECTORY
from tests.helpers.recipes import TINY_FLAGS
from vidjax.cli import main
from vidjax.training import time_estimate

TRAIN_COMMAND = "train --config transrank:small"


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Runs a command in a temporary directory, and returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    Path("clips").mkdir()
    Path("configs").symlink_to(PROJECT_DIRECTORY / "configs")

    def run_command(command):
        return main(shlex.split(command)), *capsys.readouterr()

    return run_command


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean 'train'?"),
        ("--config transrank", "The subcommand must come first"),
        ("train", "--config"),
        ("train --config transrnak", "Did you mean 'transrank'?"),
        ("train --config transrank:smal", "Did you mean 'small'?"),
        ("train --config configs/transrnak.py:small", "Did you mean 'configs/transrank.py'?"),
        (f"{TRAIN_COMMAND} --dat clips", "Did you mean '--data'?"),
        (f"{TRAIN_COMMAND} --data clisp", "clips'?"),
        (f"{TRAIN_COMMAND} --data clips", "There are no videos in"),
        (f"{TRAIN_COMMAND} --data ''", "--data is empty"),
        (f"{TRAIN_COMMAND} --steps 5", "Did you mean '--config.steps'?"),
        (f"{TRAIN_COMMAND} --config.stesp=5", "Did you mean '--config.steps'?"),
        (f"{TRAIN_COMMAND} --config.lr=1", "Did you mean '--config.optimizer.learning_rate'?"),
        (f"{TRAIN_COMMAND} --config.steps=many", "takes a whole number"),
        (f"{TRAIN_COMMAND} --config.steps=0", "must be from 1"),
        (f"{TRAIN_COMMAND} --config.optimizer.learning_rate=nan", "must be at least 0"),
        (f"{TRAIN_COMMAND} --config.model.backbone=r3d18", "Did you mean 'r3d_18'?"),
        (f"{TRAIN_COMMAND} --config.transrank.transforms=1x,shufle", "Did you mean 'shuffle'?"),
        (f"{TRAIN_COMMAND} --config.transrank.transforms=1x", "at least two transforms"),
        (f"{TRAIN_COMMAND} --config.input.size=200", "--config.input.short_side"),
        (f"{TRAIN_COMMAND} --config.microbatches=3", "one of 1, 2, 4"),
        (f"{TRAIN_COMMAND} --workdir configs", "is not a run"),
        ("evaluate clips", "is not a run directory"),
        ("evaluate clisp", "Did you mean 'clips'?"),
        ("embed clips clips --out e.txt", ".npz"),
        ("prepare clips", "OUT"),
        ("train --config finetune --init clips", "is not a run directory"),
        ("train --config dsm --config.dsm.loss=triplets", "Did you mean 'triplet'?"),
        ("train --config dsm:triplet --config.dsm.flow=no --config.dsm.shift=no", "a negative"),
        ("train --config finetune --config.optimizer.milestones=60,120", "fractions of the run"),
        ("predict clips clips", "is not a run directory"),
        ("compare clisp", "Did you mean 'clips'?"),
        ("sweep method", "Did you mean 'methods'?"),
        ("sweep methods:smal", "Did you mean 'small'?"),
        ("sweep methods --data pretran=clips", "Did you mean 'pretrain'?"),
        ("sweep methods --data pretrain=clips", "'random' has no data"),
        ("sweep methods --config.stesp=1", "Did you mean '--config.steps'?"),
        ("sweep heads --config.transrank.head=fc", "The sweep varies transrank.head"),
    ],
)
def test_cli_exits_with_status_2_and_one_line_hint_when_input_is_invalid(run_cli, command, message):
    status, stdout, stderr = run_cli(command)
    assert (status, stdout) == (2, "")
    assert message in stderr
    assert len(stderr.splitlines()) == 1
    assert not Path("runs").exists()


def test_cli_prepares_trains_evaluates_and_embeds(run_cli, mixed_format_videos, tiny_run):
    status, stdout, stderr = run_cli(f"prepare {mixed_format_videos} ready --short_side 20 --json")
    assert (status, json.loads(stdout)["videos"]) == (0, 16)
    assert "Preparing" in stderr

    status, stdout, stderr = run_cli(f"{TRAIN_COMMAND} {' '.join(TINY_FLAGS)} --data ready --json")
    train_results = json.loads(stdout)
    assert train_results["ranking_accuracy"] == tiny_run.results["ranking_accuracy"]
    assert "videos/s" in stderr
    assert "input wait" in stderr

    eval_results = json.loads(run_cli("evaluate runs/transrank-small --json")[1])
    assert eval_results == pytest.approx(eval_results | train_results) and len(eval_results) > len(
        train_results
    )
    status, stdout, stderr = run_cli("embed runs/transrank-small ready --out e.npz --json --quiet")
    assert (json.loads(stdout), stderr) == ({"videos": 16, "dimensions": 32, "skipped": 0}, "")
    assert np.load("e.npz")["embeddings"].shape == (16, 32)


def test_time_estimate_suggests_small_variant_when_cpu_run_is_long(monkeypatch, caplog):
    monkeypatch.setattr(time_estimate, "_measure_flops_per_second", lambda: 1e11)
    time_estimate.log_time_estimate(
        "transrank", step_count=1000, step_flops=3e13, evaluation_flops=4.56e15
    )
    assert "roughly 4 days" in caplog.text
    assert "transrank:small" in caplog.text


def test_help_does_not_import_jax():
    script = """
import sys, vidjax.cli
try:
    vidjax.cli.main(["train", "--help"])
finally:
    print("jax" in sys.modules)
"""
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "--workdir" in process.stdout
    assert process.stdout.endswith("False\n")
