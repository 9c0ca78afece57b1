"""Kills real commands at random times, reruns them, and compares with an uninterrupted run.

    python -m benchmarks.fault_injection [JOBS...] [--kills N] [--seed S]

SIGKILL goes to the main process only, not to its workers. The kill times are uniform between the
first and the last file that an uninterrupted run writes. `index` and `extract` download their
networks' weights once.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data_pipelines.storage import locks
from data_pipelines.storage.paths import to_absolute_path
from data_pipelines.synthetic.videos import write_video
from data_pipelines.synthetic.youtube8m import write_shards
from vidjax.runs import checkpoints
from vidjax.runs.run_directory import RunDirectory


def read_file_contents(directory: Path) -> dict[str, bytes]:
    """Returns every file except the lock by relative path, so that leftover files show up."""
    paths = (
        path for path in directory.rglob("*") if path.is_file() and path.name != locks.LOCK_NAME
    )
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def make_video_writer(
    video_count: int, duration_seconds: int, frame_size: int
) -> Callable[[Path], None]:
    """Returns a writer of two classes of moving noise, plus an empty and a truncated file."""

    def write_videos(directory: Path) -> None:
        for video_index in range(video_count):
            frame = np.random.default_rng(video_index).integers(0, 256, (8, 8, 3), np.uint8)
            frame = frame.repeat(frame_size // 8, 0).repeat(frame_size // 8, 1)
            (path := directory / str(video_index % 2) / f"{video_index}.mp4").parent.mkdir(
                exist_ok=True
            )
            write_video(
                path, (np.roll(frame, shift, 1) for shift in range(25 * duration_seconds)), 25
            )
        (directory / "0" / "empty.mp4").touch()
        (directory / "1" / "cut.mp4").write_bytes(path.read_bytes()[:600])

    return write_videos


def write_feature_shards(directory: Path) -> None:
    """Writes small synthetic YouTube-8M shards."""
    write_shards(
        to_absolute_path(directory),
        (400, 80),
        class_count=8,
        feature_dims=(32, 8),
        frame_count_range=(3, 18),
    )


def read_training_result(directory: Path) -> Any:
    """Returns the newest checkpoint's arrays, the metrics and the results, without timings."""
    run = RunDirectory.open(directory)
    items = [
        checkpoints.read_checkpoint_item(run, checkpoints.get_latest_step(run), name)
        for name in checkpoints.ITEM_NAMES
    ]
    arrays = {
        name: value.tobytes() for item in items for name, value in item.items() if name != "meter"
    }
    records = map(json.loads, (directory / "metrics.jsonl").read_text().splitlines())
    blank_timings = dict.fromkeys(["videos_per_second", "input_wait"])
    return arrays, [record | blank_timings for record in [*records, run.read_results() or {}]]


def make_train_command(recipe: str, step_count: int, *overrides: str) -> list[str]:
    """Returns a train command that saves often, so that many kills interrupt a checkpoint."""
    intervals = (
        f"checkpoint_every={step_count // 12}",
        f"log_every={step_count // 20}",
        f"eval.every={step_count // 2}",
    )
    flags = (
        f"--config.{override}"
        for override in (f"steps={step_count}", "report=false", *intervals, *overrides)
    )
    return ["train", f"--config={recipe}", "--data", "DATA", "--workdir", "OUT", *flags]


_TINY_OVERRIDES = "batch_size=4", "model.width=4", "input.frames=4", "input.size=16", "eval.clips=1"


class Job(NamedTuple):
    """A command to kill, its input data, and the result to compare."""

    command: Sequence[str]
    """The arguments, in which DATA and OUT are placeholders for directories."""
    write_data: Callable[[Path], None]
    kill_count: int
    first_file_glob: str = "out"
    """Matches a file once work has begun. Relative to the parent of OUT and of the cache."""
    read_result: Callable[[Path], Any] = read_file_contents
    """Reads from OUT the value that must equal that of an uninterrupted run."""


JOBS = {
    "prepare": Job(["prepare", "DATA", "OUT"], make_video_writer(150, 2, 128), kill_count=20),
    "prepare_processes": Job(
        ["prepare", "DATA", "OUT", "--workers=5"],
        make_video_writer(70, 4, 128),
        kill_count=5,
        first_file_glob="out/*.tfrecord",
    ),
    "index": Job(
        ["index", "DATA", "OUT"],
        make_video_writer(20, 2, 64),
        kill_count=20,
        first_file_glob="out/videos-0.jsonl",
    ),
    "extract": Job(
        ["extract", "DATA", "OUT"],
        make_video_writer(12, 2, 64),
        kill_count=5,
        first_file_glob="cache/features",
    ),
    **{
        name: Job(command, write_data, kill_count=7, read_result=read_training_result)
        for name, command, write_data in [
            (
                "transrank",
                make_train_command("transrank:small", 240, *_TINY_OVERRIDES),
                make_video_writer(30, 2, 64),
            ),
            (
                "dsm",
                make_train_command("dsm:small", 240, *_TINY_OVERRIDES),
                make_video_writer(30, 2, 64),
            ),
            (
                "yt8m",
                make_train_command("yt8m_dbof:small", 600, "batch_size=32"),
                write_feature_shards,
            ),
        ]
    },
}


def main() -> None:
    """Runs the selected jobs, and exits with an error if any kill changed a result."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--kills", type=int, help="kills per job; overrides each job's default")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    failure_count = 0
    for name in arguments.jobs:
        with tempfile.TemporaryDirectory() as directory:
            kill_count = arguments.kills or JOBS[name].kill_count
            for delay_seconds, byte_count, is_same in run_kill_trials(
                JOBS[name], Path(directory), kill_count, arguments.seed
            ):
                outcome = "the same result" if is_same else "A DIFFERENT RESULT"
                print(
                    f"{name}: killed at {delay_seconds:.2f} s, {byte_count:,} bytes: {outcome}",
                    flush=True,
                )
                if not is_same:
                    failure_count += 1
    if failure_count:
        raise SystemExit(f"{failure_count} kills changed the result.")


def run_kill_trials(
    job: Job, directory: Path, kill_count: int, seed: int
) -> Iterator[tuple[float, int, bool]]:
    """Yields each kill's delay, the bytes left in OUT, and whether the rerun's result matches."""
    (directory / "data").mkdir()
    job.write_data(directory / "data")
    if job.read_result is read_training_result:  # Excludes compilation from the time span.
        _wait_for_success(_start_command(job, directory / "compiling"), directory / "compiling")
    process = _start_command(job, directory / "uninterrupted")
    start_time = time.time()
    _wait_for_success(process, directory / "uninterrupted")
    output_directory = directory / "uninterrupted" / "out"
    rng = random.Random(seed)
    completed_count = 0
    expected = job.read_result(output_directory)
    span_seconds = max(path.stat().st_mtime for path in output_directory.rglob("*")) - start_time
    complete_contents = read_file_contents(output_directory)
    for attempt in range(10 * kill_count):
        process = _start_command(job, trial_directory := directory / str(attempt))
        time.sleep(delay_seconds := rng.uniform(0, max(span_seconds, 0)))
        process.kill()
        exit_code = process.wait()
        partial_contents = read_file_contents(trial_directory / "out")
        if exit_code == 0 or partial_contents == complete_contents:  # The command had finished.
            continue
        _wait_for_success(_start_command(job, trial_directory), trial_directory)
        byte_count = sum(map(len, partial_contents.values()))
        yield delay_seconds, byte_count, job.read_result(trial_directory / "out") == expected
        completed_count += 1
        if completed_count == kill_count:
            return
    raise SystemExit(
        f"Only {completed_count} of {kill_count} kills came before the command had finished."
    )


def _start_command(job: Job, trial_directory: Path) -> subprocess.Popen[bytes]:
    """Starts the job and returns once its work has begun. Trials share only JAX's cache."""
    paths_by_placeholder = {
        "DATA": str(trial_directory.parent / "data"),
        "OUT": str(trial_directory / "out"),
    }
    caches = {
        "VIDJAX_CACHE": trial_directory / "cache",
        "JAX_COMPILATION_CACHE_DIR": trial_directory.parent / "jax",
    }
    arguments = [paths_by_placeholder.get(argument, argument) for argument in job.command]
    with (trial_directory.parent / "log").open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "vidjax", *arguments],
            env=os.environ | {name: str(path) for name, path in caches.items()},
            stdout=log,
            stderr=log,
        )
    while not any(trial_directory.glob(job.first_file_glob)) and process.poll() is None:
        time.sleep(0.005)
    return process


def _wait_for_success(process: subprocess.Popen[bytes], trial_directory: Path) -> None:
    if process.wait():
        raise SystemExit(f"The command failed:\n{(trial_directory.parent / 'log').read_text()}")


if __name__ == "__main__":
    main()
