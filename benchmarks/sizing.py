"""Estimates the host cores and read bandwidth for 8, 64 and 256 chips from loader throughput.

    python -m benchmarks.sizing VIDEOS...

Each of VIDEOS is looped and resized to a Kinetics clip: 300 frames of 456x256. The YouTube-8M
shards are generated. Data is read from the page cache, and from a mock bucket on loopback, whose
CPU time is not counted. No chip is measured: its rate is derived from `benchmarks.compile_gpu`.
"""

import argparse
import functools
import itertools
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import av
import humanize
import numpy as np
import psutil
from jax.sharding import Mesh

import vidjax
from benchmarks.compile_gpu import compile_step
from benchmarks.full_size import (
    KINETICS_FRAME_COUNT,
    KINETICS_FRAME_SIZE,
    FullSizeStep,
    make_full_size_step,
    write_placeholder_data,
)
from benchmarks.gpu_targets import H100, make_compile_only_mesh
from data_pipelines.common.types import HostBatch
from data_pipelines.loader import training_batches
from tests.helpers.fake_gcs import FakeGcsServer
from vidjax.api.datasets import open_config_dataset
from vidjax.configuration import has_clip_input
from vidjax.runtime.malloc import retain_freed_memory

RECIPES = "transrank", "dsm", "finetune", "tanet", "yt8m_moe", "yt8m_dbof", "yt8m_nextvlad"
CHIP_COUNTS = 8, 64, 256
# Measured on an H100 with a large bfloat16 matrix product and a large copy.
_MATMUL_FLOPS_PER_SECOND = 790e12
_COPY_BYTES_PER_SECOND = 3.0e12
_STEP_COUNT = 4
_ROUND_COUNT = 3
_MAX_FEATURE_BATCH_SIZE = 256
_CLIP_BATCH_SIZE = 32


def main() -> None:
    """Prints each recipe's host requirements for local and remote data."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", help="real video files")
    video_paths = parser.parse_args().videos
    server = FakeGcsServer(latency=0.0)
    mesh = make_compile_only_mesh(H100, 1)
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        os.environ.update(server.environment, VIDJAX_CACHE=str(directory / "cache"))
        clips = map(_read_kinetics_size_clip, video_paths)
        write_placeholder_data(directory, clips, frame_record_count=1280)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for recipe in RECIPES:
                step = make_full_size_step(recipe, directory)
                chip_rate = _compute_max_rate(step, mesh)
                print(f"{recipe}: {chip_rate:,.0f} videos per second on an H100")
                local_path = _prepare_data(step, directory)
                for data_path in str(local_path), server.upload(local_path, local_path.name):
                    measure_round = functools.partial(
                        _measure_loading, recipe, directory, data_path
                    )
                    pool.submit(measure_round).result()
                    server.bytes_sent = 0
                    cpu_seconds, read_bytes, video_counts = np.transpose(
                        [pool.submit(measure_round).result() for _ in range(_ROUND_COUNT)]
                    )
                    _print_requirements(
                        data_path,
                        core_rate=statistics.median(video_counts / cpu_seconds),
                        video_bytes=(server.bytes_sent or read_bytes.sum()) / video_counts.sum(),
                        chip_rate=chip_rate,
                    )


def _read_kinetics_size_clip(path: str) -> np.ndarray:
    height, width = KINETICS_FRAME_SIZE
    with av.open(path) as container:
        frames = [
            frame.to_ndarray(width=width, height=height, format="rgb24")
            for frame in itertools.islice(container.decode(video=0), KINETICS_FRAME_COUNT)
        ]
    return np.array(frames)[np.arange(KINETICS_FRAME_COUNT) % len(frames)]


def _prepare_data(step: FullSizeStep, directory: Path) -> Path:
    """Returns the directory of the step's records, preparing the videos if it reads clips."""
    if not has_clip_input(step.config):
        return Path(step.data.origin.path)
    short_side = step.config.input.short_side
    vidjax.prepare(directory / "videos", directory / f"{short_side}px", short_side)
    return directory / f"{short_side}px"


def _compute_max_rate(step: FullSizeStep, mesh: Mesh) -> float:
    """Returns an H100's videos per second if kernels run serially at peak compute or bandwidth."""
    report, _ = compile_step(step, mesh, "replicated", H100.defaults)
    seconds = report["model_flops"] / _MATMUL_FLOPS_PER_SECOND
    seconds += report["non_convolution_bytes"] / _COPY_BYTES_PER_SECOND
    return report["batch_size"] / seconds


@functools.cache
def _make_loader(
    recipe: str, directory: Path, data_path: str
) -> tuple[Callable[[], Iterator[HostBatch]], int]:
    """Returns a function that loads the batches of one round, and the round's video count."""
    retain_freed_memory()
    step = make_full_size_step(recipe, directory)
    batch_size = min(step.config.batch_size, _MAX_FEATURE_BATCH_SIZE)
    source = open_config_dataset(step.config, data_path).train
    if has_clip_input(step.config):
        batch_size = _CLIP_BATCH_SIZE
        source = source.take(np.arange(2**16) % len(source))  # Grain shuffles tiny sources slowly.
    load_batches = functools.partial(
        training_batches, source, step.learner.method.sample, batch_size, range(_STEP_COUNT)
    )
    return load_batches, batch_size * _STEP_COUNT


def _measure_loading(recipe: str, directory: Path, data_path: str) -> tuple[float, int, int]:
    """Returns one round's CPU seconds, bytes read from files, and video count."""
    load_batches, video_count = _make_loader(recipe, directory, data_path)
    start_time = time.process_time()
    start_bytes = psutil.Process().io_counters().read_chars
    for _ in load_batches():
        pass
    cpu_seconds = time.process_time() - start_time
    return cpu_seconds, psutil.Process().io_counters().read_chars - start_bytes, video_count


def _print_requirements(
    data_path: str, core_rate: float, video_bytes: float, chip_rate: float
) -> None:
    requirements = (
        f"{chip_count} chips: {math.ceil(chip_count * chip_rate / core_rate):,} cores, "
        f"{humanize.metric(chip_count * chip_rate * video_bytes, 'B/s')}"
        for chip_count in CHIP_COUNTS
    )
    storage_type = "bucket" if data_path.startswith("gs://") else "disk"
    throughput = f"{core_rate:,.0f} videos per CPU-second, {humanize.naturalsize(video_bytes)} each"
    print(f"  {storage_type}: {throughput}; {'; '.join(requirements)}", flush=True)


if __name__ == "__main__":
    main()
