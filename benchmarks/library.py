"""Measures the end-to-end time of queries and of `duplicates` in large libraries.

    python -m benchmarks.library OUTPUT_DIRECTORY [VIDEO_COUNT...]

It writes one index per VIDEO_COUNT, with 100 seconds and 0.5 MB per video. The features are random,
except that 1% of the videos are excerpts of others. The query is a real file.
"""

import functools
import os
import statistics
import sys
import timeit
from pathlib import Path

import numpy as np

import vidjax
from benchmarks.commands import measure_python_process
from benchmarks.synthetic_videos import ensure_synthetic_videos, list_video_paths
from vidjax.runtime.malloc import retain_freed_memory
from vidjax.visil.index import update
from vidjax.visil.index.store import IndexItem, IndexStore, acquire_write_lock

_VIDEO_SECONDS = 100
_SHORT_QUERY_SECONDS = 10
_VIDEOS_PER_EXCERPT = 100
_REPEAT_COUNT = 3
_DEFAULT_VIDEO_COUNTS = 1000, 10_000
_rng = np.random.default_rng(0)


def build_index(directory: Path, video_count: int) -> None:
    """Writes an index of random codes, without decoding any video."""
    model = vidjax.SimilarityModel.create_untrained()
    with acquire_write_lock(directory):
        store = IndexStore.create(directory, model.identity, model.to_arrays())
        for video_index in range(video_count):
            if (video_index + 1) % _VIDEOS_PER_EXCERPT == 0:
                codes = store.get_rows("codes", video_index - 1)[20:60]
                motion = store.get_rows("motion", video_index - 1)[20:60]
            else:
                random_bytes = _rng.bytes(_VIDEO_SECONDS * 9 * 512)
                codes = np.frombuffer(random_bytes, np.int8).reshape(-1, 9, 512)
                motion = _rng.integers(-90, 90, (_VIDEO_SECONDS, 8, 25), np.int8)
            item = IndexItem(
                id=str(video_index),
                path=None,
                root=None,
                digest=f"{video_index:016x}",
                frame_count=len(codes),
                duration_seconds=len(codes),
            )
            derived_arrays = update.compute_derived_arrays(model, codes, whitening=None)
            store.append(item, {"codes": codes, "motion": motion, **derived_arrays})
        update.compact_or_refit(model, store)


def measure_library(directory: Path, video_count: int) -> None:
    """Prints the size and the timings of an index, and first builds it if it does not exist."""
    if not directory.exists():
        build_index(directory, video_count)
    byte_count = sum(path.stat().st_size for path in directory.iterdir())
    frame_bytes = byte_count / IndexStore(directory).frame_offsets[-1]
    print(f"{video_count:,} videos: {byte_count / 1e9:.2f} GB, {frame_bytes:,.0f} bytes per frame")
    index = vidjax.Index(directory)
    for seconds in _VIDEO_SECONDS, _SHORT_QUERY_SECONDS:
        (query_path,) = list_video_paths(ensure_synthetic_videos(1, seconds=seconds))
        search = functools.partial(index.search, query_path)
        _, *durations = timeit.repeat(search, number=1, repeat=_REPEAT_COUNT + 1)
        print(f"  a {seconds} s query, from its file: {statistics.median(durations):.2f} s")
        usage = measure_python_process("-m", "vidjax", "search", directory, query_path, "--quiet")
        print("    as a command:", usage)
    usage = measure_python_process("-m", "vidjax", "duplicates", directory, "--quiet")
    print("  duplicates, as a command:", usage)


def main(output_directory: str, *video_counts: str) -> None:
    retain_freed_memory()
    for video_count in map(int, video_counts or _DEFAULT_VIDEO_COUNTS):
        measure_library(Path(os.path.abspath(output_directory), f"{video_count}.idx"), video_count)


if __name__ == "__main__":
    main(*sys.argv[1:])
