"""Every subcommand's time and peak memory, from the command line and from Python.

Each cell is a new process, whose cache holds only compiled programs. A command's time covers the
whole process. A Python call's excludes interpreter startup and imports. The 1,000 videos are very
short and the network is small, so that a subcommand's overhead dominates the network's cost.
`train`, `evaluate` and `adapt` read the output of `prepare`, so resolution does not affect them.
"""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.commands import ProcessUsage, measure_python_process
from benchmarks.synthetic_videos import ensure_synthetic_videos, list_video_paths
from benchmarks.timing import BenchmarkOptions, TableRow
from data_pipelines.storage import cache as storage_cache

_RECIPE = "finetune:small"
_SHORT_SIDE = 56
_CONFIG_OVERRIDES = {"steps": 5, "eval.clips": 2, "report": False}
_INTERFACES = "command", "Python"
_MIN_LABELED_VIDEO_COUNT = 4
_CACHE_DIRECTORY_NAME = "cache"
_PYTHON_CALL_SCRIPT = """
import json, sys, time, vidjax
name, arguments, options = json.loads(sys.argv[1])
function = getattr(vidjax, "write_report" if name == "report" else name)
start = time.perf_counter()
settings = {key[7:]: options.pop(key) for key in list(options) if key.startswith("config.")}
if name == "train":
    options["config"] = vidjax.load_config(options["config"])
    options["config"].update_from_flattened_dict(settings)
elif settings:
    options["settings"] = settings
function(*arguments, **options)
print(time.perf_counter() - start)
"""


class Invocation(NamedTuple):
    """A subcommand with its arguments, which its Python function accepts under the same names."""

    subcommand: str
    arguments: list[str | Path]
    options: dict[str, Any]


class VideoPaths(NamedTuple):
    """The inputs of the subcommands that read videos."""

    inputs: Path
    labeled: Path
    """The training data. For a single input, the four videos that a holdout split requires."""
    query: Path


def measure_rows(options: BenchmarkOptions) -> Iterator[TableRow]:
    """Yields one row per subcommand and resolution."""
    video_count, seconds = options.select_size((8, 2), (1000, 7), (1000, 7))
    first_directory = options.temporary_directory / "240-0-command"
    cache_directory = options.temporary_directory / _CACHE_DIRECTORY_NAME
    cache_directory.mkdir()
    (cache_directory / "weights").symlink_to(storage_cache.get_cache_directory() / "weights")
    for height in options.select_size([240], [240, 1080], [240, 1080]):
        long_videos = ensure_synthetic_videos(_MIN_LABELED_VIDEO_COUNT, height, seconds)
        short_videos = ensure_synthetic_videos(video_count, height, 0.2)
        query = Path(*list_video_paths(ensure_synthetic_videos(1, height, seconds - 1)))
        video_sets = {
            f"one of {seconds} s": VideoPaths(
                Path(list_video_paths(long_videos)[0]), long_videos, query
            ),
            f"{video_count:,} of 0.2 s": VideoPaths(short_videos, short_videos, query),
        }
        run_path = None if height == 240 else first_directory / "run"
        if not (run_path or options.is_smoke_test):  # This fills the compilation cache.
            _measure_video_subcommands(
                options.temporary_directory / "warmup",
                next(iter(video_sets.values())),
                run_path=None,
                interface="command",
            )
        columns = {
            f"{name}, {interface}": _measure_video_subcommands(
                options.temporary_directory / f"{height}-{set_index}-{interface}",
                videos,
                run_path=run_path,
                interface=interface,
            )
            for set_index, (name, videos) in enumerate(video_sets.items())
            for interface in _INTERFACES
        }
        for subcommand in next(iter(columns.values())):
            cells = {title: str(usages[subcommand]) for title, usages in columns.items()}
            yield TableRow(f"Subcommands at {height}p", {"Subcommand": f"`{subcommand}`", **cells})

    for invocations in zip(
        *(_iter_other_invocations(first_directory, interface) for interface in _INTERFACES),
        strict=True,
    ):
        cells = {
            interface: ""
            if (invocation.subcommand, interface) == ("--help", "Python")
            else str(_measure_invocation(invocation, cache_directory, interface))
            for invocation, interface in zip(invocations, _INTERFACES, strict=True)
        }
        yield TableRow(
            "Other subcommands. The Python call reuses the programs that the command compiled",
            {"Subcommand": f"`{invocations[0].subcommand}`", **cells},
        )


def _measure_video_subcommands(
    directory: Path, videos: VideoPaths, run_path: Path | None, interface: str
) -> dict[str, ProcessUsage]:
    return {
        invocation.subcommand: _measure_invocation(
            invocation, directory.parent / _CACHE_DIRECTORY_NAME, interface
        )
        for invocation in _iter_video_invocations(directory, videos, run_path)
    }


def _iter_video_invocations(
    directory: Path, videos: VideoPaths, run_path: Path | None
) -> Iterator[Invocation]:
    """Yields invocations in dependency order. With `run_path`, only those that decode files."""
    inputs = videos.inputs
    index = directory / "index"
    prepared = directory / "prepared"
    yield Invocation("prepare", [videos.labeled, prepared], {"short_side": _SHORT_SIDE})
    if not run_path:
        run_path = directory / "run"
        video_count = len(list_video_paths(inputs)) or 1
        overrides = {f"config.{name}": value for name, value in _CONFIG_OVERRIDES.items()}
        yield Invocation(
            "train", [], {"config": _RECIPE, "data": prepared, "workdir": run_path, **overrides}
        )
        yield Invocation("evaluate", [run_path], {})
        yield Invocation(
            "adapt", [run_path], {"out": directory / "adapted", "config.stream.videos": video_count}
        )
    yield Invocation("predict", [run_path, inputs], {})
    yield Invocation("embed", [run_path, inputs], {"out": directory / "embeddings.npz"})
    yield Invocation("extract", [inputs, directory / "records"], {})
    yield Invocation("index", [inputs, index], {})
    yield Invocation("search", [index, videos.query], {})
    yield Invocation("duplicates", [index], {})


def _iter_other_invocations(directory: Path, output_name: str) -> Iterator[Invocation]:
    labels, submission, study = (
        directory / name for name in ("labels.csv", "sub.csv", "study.toml")
    )
    predictions = " ".join(f"{label} {1 / (label + 2):.4f}" for label in range(20))
    labels.write_text("".join(f"v{index},{index % 30}\n" for index in range(1000)))
    submission.write_text(
        "VideoId,LabelConfidencePairs\n"
        + "".join(f"v{index},{predictions}\n" for index in range(1000))
    )
    overrides = "".join(
        f"set.{name} = {json.dumps(value)}\n" for name, value in _CONFIG_OVERRIDES.items()
    )
    study.write_text(f'[only]\nconfig = "{_RECIPE}"\n{overrides}')
    yield Invocation("--help", [], {})
    yield Invocation("recipes", [], {})
    yield Invocation("config", [_RECIPE], {})
    yield Invocation("score", [submission], {"labels": labels})
    yield Invocation("report", [directory / "run"], {})
    yield Invocation(
        "compare", [directory / "run"], {"out": directory / output_name / "comparison"}
    )
    yield Invocation("export", [directory / "run", directory / output_name / "export"], {})
    yield Invocation(
        "sweep",
        [study],
        {"data": directory / "prepared", "workdir": directory / output_name / "study"},
    )


def _measure_invocation(
    invocation: Invocation, cache_directory: Path, interface: str
) -> ProcessUsage:
    """All invocations share one cache, because its path is part of a compiled program's key."""
    shutil.rmtree(cache_directory / "features", ignore_errors=True)
    arguments: list[str | Path] = ["-c", _PYTHON_CALL_SCRIPT, json.dumps(invocation, default=str)]
    if is_command := interface == "command":
        flags = [f"--{name}={value}" for name, value in invocation.options.items()]
        arguments = [
            "-m",
            "vidjax",
            invocation.subcommand,
            *invocation.arguments,
            *flags,
            "--quiet",
        ]
    usage = measure_python_process(
        *arguments, environment={**os.environ, "VIDJAX_CACHE": str(cache_directory)}
    )
    return usage if is_command else usage._replace(seconds=float(usage.output))
