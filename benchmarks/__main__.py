"""Benchmarks vidjax against its fastest peers, for docs/benchmarks/performance.md.

    python -m benchmarks [GROUPS...] [--data VIDEOS] [--repeats N] [--rehearse]

Uses a GPU if there is one. Every row first checks that both implementations' outputs agree.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import tables
from benchmarks.timing import BenchmarkOptions, ComparisonRow, TableRow
from vidjax.runtime.malloc import retain_freed_memory

_MODULE_BY_GROUP = {
    "training": "training",
    "steps": "steps",
    "loading": "clip_loading",
    "preparing": "preparation",
    "youtube8m": "youtube8m",
    "inference": "inference",
    "scoring": "similarity",
    "adapting": "adaptation",
    "verbs": "subcommands",
}


def main() -> None:
    """Runs the requested groups, and prints their tables as Markdown."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    group_names = ", ".join(_MODULE_BY_GROUP)
    parser.add_argument("groups", nargs="*", help=f"any of {group_names} (default: all)")
    parser.add_argument("--data", help="labeled videos to use in addition to the synthetic ones")
    parser.add_argument(
        "--repeats", type=int, default=3, help="timed rounds per implementation (default: 3)"
    )
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="smoke test: run every row once at a tiny size, including the GPU rows",
    )
    arguments = parser.parse_args()
    if unknown_groups := set(arguments.groups) - set(_MODULE_BY_GROUP):
        parser.error(f"unknown group {min(unknown_groups)}. Choose from: {group_names}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peers share the GPU.

    device_kind, has_gpu = describe_device()
    rows = []
    failed_groups = []
    for group in arguments.groups or _MODULE_BY_GROUP:
        with tempfile.TemporaryDirectory() as directory:
            options = BenchmarkOptions(
                temporary_directory=Path(directory),
                round_count=1 if arguments.rehearse else arguments.repeats,
                has_gpu=has_gpu,
                is_smoke_test=arguments.rehearse,
                data_path=arguments.data,
            )
            try:
                rows += _run_in_subprocess(_measure_group, group, options)
            except Exception as error:
                print(f"{group} failed: {error.__cause__ or error}", file=sys.stderr)
                failed_groups.append(group)
    print(tables.format_page(rows, device_kind, options))
    if failed_groups:
        raise SystemExit(f"These groups failed: {', '.join(failed_groups)}.")


def _run_in_subprocess[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Uses a new process, so that no group inherits another's threads or memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def describe_device() -> tuple[str, bool]:
    """Returns the device's kind and whether it is a GPU, without opening it in this process."""
    return _run_in_subprocess(_query_device)


def _query_device() -> tuple[str, bool]:
    import jax

    return jax.devices()[0].device_kind, jax.default_backend() == "gpu"


def _measure_group(group: str, options: BenchmarkOptions) -> list[ComparisonRow | TableRow]:
    retain_freed_memory()  # As in the command line. It benefits the peers too.
    rows = []
    with contextlib.redirect_stdout(sys.stderr):
        module = importlib.import_module(f"benchmarks.speed.{_MODULE_BY_GROUP[group]}")
        for row in module.measure_rows(options):
            print(*tables.format_cells(row).values(), sep=" | ", flush=True)
            rows.append(row)
    return rows


if __name__ == "__main__":
    # A spawned process cannot unpickle the functions of a package's module named `__main__`.
    importlib.import_module("benchmarks.__main__").main()
