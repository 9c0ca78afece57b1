"""Measures host CPU time per training example, when streaming and with data in device memory.

    python -m benchmarks.host_cost [--data VIDEOS]

Each variant produces the trainer's batches and copies them to the device. Streaming copies the
data, and the device cache copies indices. The gather runs on the device, so it is excluded.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Generator
from pathlib import Path

import jax

import vidjax
from benchmarks.shards import write_shards
from benchmarks.synthetic_videos import ensure_synthetic_videos
from benchmarks.tables import format_page
from benchmarks.timing import (
    BenchmarkOptions,
    ComparisonRow,
    MeasureFn,
    make_rate_measure,
    measure_interleaved,
)
from data_pipelines.common.types import HostBatch, PathLike
from data_pipelines.loader import Workers
from vidjax.api.datasets import open_config_dataset
from vidjax.distributed import devices
from vidjax.input_pipeline.planning import BatchStream, make_planner
from vidjax.runtime.malloc import retain_freed_memory

_TARGET_SPEEDUP = 20


def main() -> None:
    """Prints the comparison table for a video recipe and a YouTube-8M recipe."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="videos for TransRank (default: generated ones)")
    videos = parser.parse_args().data or ensure_synthetic_videos(64)
    retain_freed_memory()
    with tempfile.TemporaryDirectory() as directory:
        options = BenchmarkOptions(Path(directory), round_count=5)
        write_shards(shards := Path(directory, "shards"), 2**15, has_frames=False)
        rows = [
            _measure_recipe("transrank", videos, 8, options),
            _measure_recipe("yt8m_moe", shards, 512, options),
        ]
    print(format_page(rows, jax.devices()[0].device_kind, options))


def _measure_recipe(
    recipe: str, data_path: PathLike, step_count: int, options: BenchmarkOptions
) -> ComparisonRow:
    config = vidjax.load_config(recipe)
    data = open_config_dataset(config, data_path)
    sample = config.method(config, data.info).sample
    stream = BatchStream(data.train, sample, config.batch_size, 0, slice(None), Workers(1))
    (example,) = stream.load_batches(range(1))
    planner = make_planner(stream, sum(x.nbytes for x in jax.tree.leaves(example)))

    def make_measure(load_batches: Callable[[range], Generator[HostBatch]]) -> MeasureFn:
        def load_all_batches() -> None:
            for batch in devices.prefetch_to_devices(load_batches(range(step_count))):
                jax.block_until_ready(batch)

        return make_rate_measure(
            load_all_batches, step_count * config.batch_size, clock=time.process_time
        )

    loaders = {"resident": planner.plan_steps, "streaming": stream.load_batches}
    rates = measure_interleaved(
        {name: make_measure(load) for name, load in loaders.items()}, options
    )
    workload = f"`{recipe}`, resident"
    return ComparisonRow(
        workload,
        "examples per CPU-second",
        rates["resident"],
        "streaming",
        rates["streaming"],
        _TARGET_SPEEDUP,
    )


if __name__ == "__main__":
    main()
