"""Tests the launchers against stubs of gcloud and Slurm that follow the documented behavior."""

import os
import subprocess
import sys

import pytest

from tests.helpers.paths import PROJECT_DIRECTORY

LAUNCHER_DIRECTORY = PROJECT_DIRECTORY / "launchers"
SHELL_SENSITIVE_ARGUMENTS = ["--data", "a  b", 'it\'s "$(touch run)"; `touch run` *\n\\ видео', ""]
# Each stub logs its arguments. `next FILE` pops a file's first line, or repeats its last line.
_PRELUDE = r"""#!/bin/bash
printf '%s\0' "${0##*/}" "$@" $'\1' >>"$WORK/calls"
next() { read -r line <"$WORK/$1"; (($(wc -l <"$WORK/$1") > 1)) && sed -i 1d "$WORK/$1"; }
"""
_STUB_SCRIPTS = {
    "vidjax": """next statuses
        [[ $line == killed ]] && kill -KILL $$
        [[ $line == signal ]] && kill "$SHELL_ID" && line=143; exit "$line"
    """,
    "srun": 'while [[ $1 == --* ]]; do shift; done; SHELL_ID=$PPID "$@"',
    "gcloud": """for word; do [[ $word == --command=* ]] && command=$word; done
    case $4 in
        list) next states; echo "$line"; [[ $line != down ]] ;;
        ssh) for _ in {1..10}; do  # AttemptRunWithRetries repeats the command after status 255.
            ssh "${command#*=}"; status=$?; ((status == 255)) || break
        done; exit $status ;;
    esac""",
    # ssh exits with 255 if a signal kills the remote process.
    "ssh": """[[ $1 == *distributed* && -e refuse ]] && rm refuse && exit 255
        exec "$PYTHON" -Sc 'import os, sys; code = os.spawnlp(0, "bash", "bash", "-c", sys.argv[1])
os._exit(255 if code < 0 else code)' "$1"
    """,
    # pip skips its check for an externally managed environment (PEP 668) only with these options.
    "python3": """[[ " $* " =~ " --"(target|prefix|root)" "([^ ]+) ]] || exit 1
        mkdir -p "${BASH_REMATCH[2]}/bin" && cp "$(command -v sleep)" "${BASH_REMATCH[2]}/bin/uv"
    """,
    **dict.fromkeys(("scontrol", "sleep"), ""),
}


@pytest.fixture
def launch(tmp_path):
    """A function that runs a launcher, and returns its exit status and the stubs' calls."""
    (stub_directory := tmp_path / "vidjax-venv" / "bin").mkdir(parents=True)
    for name, body in _STUB_SCRIPTS.items():
        (stub_directory / name).write_text(f"{_PRELUDE}{body}\n")
        (stub_directory / name).chmod(0o755)
    (tmp_path / "my wheel.whl").touch()
    environment = {"ZONE": "z", "TYPE": "t", "RUNTIME": "r", "WHEEL": "my wheel.whl"}
    environment |= {
        "SLURM_JOB_ID": "7",
        "WORK": str(tmp_path),
        "PYTHON": sys.executable,
        "PATH": f"{stub_directory}:{os.defpath}",
    }

    def run_launcher(script, *arguments, statuses=(0,), states=("ACTIVE",)):
        for name, lines in ("statuses", statuses), ("states", states), ("calls", ()):
            (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
        command = [LAUNCHER_DIRECTORY / script, *arguments]
        status = subprocess.run(command, cwd=tmp_path, env=environment, timeout=60).returncode
        calls = (tmp_path / "calls").read_text().split("\0\1\0")[:-1]
        return status, [call.split("\0") for call in calls]

    return run_launcher


def list_operations(calls):
    """Returns the names of the calls that modify a TPU slice or run vidjax."""
    names = (call[4] if call[0] == "gcloud" else call[0] for call in calls)
    return [name for name in names if name in ("create", "delete", "scp", "vidjax")]


@pytest.mark.parametrize("launcher_arguments", [["slurm.sh"], ["tpu.sh", "slice"]])
def test_launcher_passes_arguments_without_shell_expansion(launch, tmp_path, launcher_arguments):
    status, calls = launch(*launcher_arguments, "train", *SHELL_SENSITIVE_ARGUMENTS)
    assert (status, calls[-1]) == (
        0,
        ["vidjax", "train", "--distributed", *SHELL_SENSITIVE_ARGUMENTS],
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("script", ["slurm.sh", "tpu.sh"])
def test_launcher_runs_nothing_when_subcommand_is_missing(launch, script):
    assert launch(script) == (2, [])


@pytest.mark.parametrize(
    ("task_status", "status", "is_requeued"),
    [(0, 0, False), (1, 1, False), (2, 2, False), (143, 143, True), ("signal", 143, True)],
)
def test_slurm_launcher_requeues_only_when_job_was_terminated(
    launch, task_status, status, is_requeued
):
    actual_status, calls = launch("slurm.sh", "train", statuses=[task_status])
    assert (actual_status, ["scontrol", "requeue", "Incomplete", "7"] in calls) == (
        status,
        is_requeued,
    )


def test_tpu_launcher_recreates_and_reinstalls_slice_when_preempted(launch):
    states = ["", "PROVISIONING", "ACTIVE", "down", "SUSPENDING", "SUSPENDED", "", "ACTIVE"]
    status, calls = launch("tpu.sh", "slice", "train", statuses=[143, 0], states=states)
    assert status == 0
    assert list_operations(calls) == [
        "create",
        "scp",
        "vidjax",
        "delete",
        "create",
        "scp",
        "vidjax",
    ]
    assert "--spot" in calls[1] and not any("--force" in call for call in calls)
    assert ["./my wheel.whl[tpu]"] in [call[-1:] for call in calls]


@pytest.mark.parametrize(("failure", "ssh_count"), [(255, 2), ("killed", 1)])
def test_tpu_launcher_never_restarts_one_worker_alone(launch, failure, ssh_count):
    status, calls = launch("tpu.sh", "slice", "train", statuses=[failure, 0])
    assert (status, list_operations(calls)) == (0, ["scp", "vidjax", "scp", "vidjax"])
    assert sum(call[0] == "ssh" and "distributed" in call[1] for call in calls) == ssh_count + 1


def test_tpu_launcher_lets_gcloud_retry_when_connection_is_refused(launch, tmp_path):
    (tmp_path / "refuse").touch()
    status, calls = launch("tpu.sh", "slice", "train")
    assert (status, list_operations(calls)) == (0, ["scp", "vidjax"])
    assert not (tmp_path / "refuse").exists()


@pytest.mark.parametrize(
    ("statuses", "states", "status", "run_count"),
    [
        ([2], ["ACTIVE"], 2, 1),
        ([1], ["ACTIVE"], 1, 5),
        ([255, 0], ["ACTIVE"], 0, 2),
        ([143] * 6 + [0], ["ACTIVE"], 0, 7),
        ([255] * 6 + [0], ["ACTIVE", "SUSPENDED", ""] * 6 + ["ACTIVE"], 0, 7),
        ([0], ["FAILED"], 1, 0),
        ([0], ["down"], 1, 0),
    ],
)
def test_tpu_launcher_limits_retries_and_never_retries_user_errors(
    launch, statuses, states, status, run_count
):
    actual_status, calls = launch("tpu.sh", "slice", "train", statuses=statuses, states=states)
    assert (actual_status, list_operations(calls).count("vidjax")) == (status, run_count)
