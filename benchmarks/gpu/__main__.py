"""Measures GPU rows in order of priority, and prints each when done. Needs no network access.

    python -m benchmarks.gpu [ROWS...] [--data VIDEOS] [--minutes M] [--rehearse]

The rows are transrank, r3d_18, yt8m_moe, and then the other backbones. The implementations compile
concurrently in separate processes, and are timed one at a time. Requires Linux.
"""

import argparse
import contextlib
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import vidjax
from benchmarks import tables
from benchmarks.__main__ import describe_device
from benchmarks.gpu import jobs
from benchmarks.gpu.scheduler import Job, JobError, Scheduler
from benchmarks.synthetic_videos import ensure_synthetic_videos
from benchmarks.timing import (
    STEP_GPU_TARGET,
    TUNED_GPU_TARGET,
    USUAL_GPU_TARGET,
    BenchmarkOptions,
    ComparisonRow,
    format_number,
)
from benchmarks.weights import STEP_BACKBONES
from data_pipelines.common.resources import get_core_count

ROW_NAMES = list(dict.fromkeys(["transrank", "r3d_18", "yt8m_moe", *STEP_BACKBONES]))
_LOSS_TOLERANCE = 3e-2


def main() -> None:
    """Measures the requested rows until the time limit."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", choices=ROW_NAMES, metavar="ROWS", help="default: all")
    parser.add_argument("--data", help="labeled videos for TransRank (default: synthetic ones)")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time limit (default: 9.5)")
    parser.add_argument("--rehearse", action="store_true", help="smoke test, on any device")
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The jobs share the GPU.
    device_kind, has_gpu = describe_device()
    if not (has_gpu or arguments.rehearse):
        parser.error("JAX finds no GPU. --rehearse checks on a CPU that the rows run")
    print(tables.describe_hardware(device_kind), flush=True)
    row_names = arguments.rows or ROW_NAMES
    data_path = None
    if "transrank" in row_names:
        data_path = os.path.abspath(
            arguments.data or ensure_synthetic_videos(8 if arguments.rehearse else 256)
        )
        vidjax.open_dataset(data_path, vidjax.base_config().input.short_side)
    with tempfile.TemporaryDirectory() as directory:
        options = BenchmarkOptions(
            temporary_directory=Path(directory),
            round_count=1 if arguments.rehearse else 2,
            has_gpu=has_gpu,
            is_smoke_test=arguments.rehearse,
            data_path=data_path,
        )
        scheduler = Scheduler(_make_jobs(row_names, options), get_core_count() - 1, deadline)
        with contextlib.closing(scheduler):
            unmeasured_names = _print_rows(row_names, scheduler)
    if unmeasured_names:
        raise SystemExit(f"Unmeasured: {', '.join(unmeasured_names)}.")


def _make_jobs(row_names: list[str], options: BenchmarkOptions) -> dict[str, Job]:
    """Starts PyTorch's jobs first: they compile longest, and do not use the GPU while compiling."""
    backbones = [name for name in row_names if name in STEP_BACKBONES]
    calls = {}
    if "transrank" in row_names:
        calls["transrank"] = [jobs.time_transrank]
        calls["tuned"] = [jobs.time_pytorch_transrank, True]
        calls["usual"] = [jobs.time_pytorch_transrank, False]
    calls |= {f"pytorch/{name}": [jobs.time_pytorch_step, name] for name in backbones}
    if "yt8m_moe" in row_names:
        calls["yt8m_moe"] = [jobs.time_moe]
    calls |= {name: [jobs.time_step, name] for name in backbones}
    return {name: functools.partial(*call, options) for name, call in calls.items()}


def _print_rows(row_names: list[str], scheduler: Scheduler) -> list[str]:
    """Returns the names of the rows that failed or ran out of time."""
    ratios, unmeasured_names = [], []
    for name in row_names:
        try:
            if name in STEP_BACKBONES:
                row = _measure_step(name, scheduler)
                ratios.append(row.ratio)
                print(_format_row(row), flush=True)
            else:
                for line in (_measure_moe if name == "yt8m_moe" else _measure_transrank)(scheduler):
                    print(line, flush=True)
        except JobError as error:
            print(f"{name} is unmeasured: {error}.", flush=True)
            unmeasured_names.append(name)
    if len(ratios) > 1:
        print(f"Median of {len(ratios)} backbones: {format_number(statistics.median(ratios))}x")
    return unmeasured_names


def _measure_transrank(scheduler: Scheduler) -> Iterator[str]:
    timings = scheduler.run_job("transrank")
    workload = f"TransRank, files to weights, {jobs.TRANSRANK_CORE_COUNT} cores"
    yield from _format_training(workload, timings)
    for job_name, target in ("tuned", TUNED_GPU_TARGET), ("usual", USUAL_GPU_TARGET):
        peer = scheduler.run_job(job_name)
        yield _format_row(
            ComparisonRow(
                workload=workload,
                unit="videos/s",
                vidjax_rates=timings[0].rates,
                peer_name=peer.title,
                peer_rates=peer.rates,
                target_ratio=target,
            )
        )


def _measure_moe(scheduler: Scheduler) -> Iterator[str]:
    workload = f"YouTube-8M MoE, shards to weights, {jobs.MOE_CORE_COUNT} cores"
    return _format_training(workload, scheduler.run_job("yt8m_moe"))


def _measure_step(backbone: str, scheduler: Scheduler) -> ComparisonRow:
    peer = scheduler.run_job(f"pytorch/{backbone}")
    timing = scheduler.run_job(backbone)
    if not np.isclose(timing.first_loss, peer.first_loss, rtol=_LOSS_TOLERANCE):
        raise JobError(f"the losses differ: {timing.first_loss} and {peer.first_loss}")
    return ComparisonRow(
        workload=timing.title,
        unit="clips/s",
        vidjax_rates=timing.rates,
        peer_name=peer.title,
        peer_rates=peer.rates,
        target_ratio=STEP_GPU_TARGET,
    )


def _format_training(workload: str, timings: list[jobs.Timing]) -> Iterator[str]:
    for mode, timing in zip(jobs.CACHE_MODES, timings, strict=True):
        rate = format_number(timing.rates[0])
        input_wait = f"input wait {timing.input_wait:.1%}"
        yield f"{workload}, loader.cache={mode} | {rate} videos/s | {input_wait}"


def _format_row(row: ComparisonRow) -> str:
    return " | ".join(filter(None, tables.format_cells(row).values()))


if __name__ == "__main__":
    main()
