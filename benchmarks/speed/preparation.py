"""Compares `prepare` with the ffmpeg command, writing the same frames as JPEG files.

FFmpeg runs one process per core, with vidjax's bilinear scaler and fixed Huffman tables, which are
faster than its defaults. Its quality level is the one closest to vidjax's file size.
"""

import dataclasses
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import simplejpeg
from etils import epath

import vidjax
from benchmarks.synthetic_videos import ensure_synthetic_videos, list_video_paths
from benchmarks.timing import BenchmarkOptions, ComparisonRow, MeasureFn, compare_with_fastest_peer
from data_pipelines.common.resources import get_core_count
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.preparation.manifest import open_prepared

_SHORT_SIDE = 128
_FFMPEG_QUALITY = "2"


def measure_rows(options: BenchmarkOptions) -> Iterator[ComparisonRow]:
    """Yields one comparison per resolution."""
    for height, videos_per_core, scene_count in (240, 16, 32), (1080, 2, 2):
        video_count, seconds = (
            (2, 0.4) if options.is_smoke_test else (videos_per_core * get_core_count(), 7)
        )
        directory = ensure_synthetic_videos(video_count, height, seconds, scene_count)
        yield _compare_preparation(directory, height, options)


def _compare_preparation(directory: Path, height: int, options: BenchmarkOptions) -> ComparisonRow:
    vidjax_output = options.temporary_directory / "vidjax"
    ffmpeg_output = options.temporary_directory / "ffmpeg"
    videos = list_video_paths(directory)
    frame_count = vidjax.prepare(directory, vidjax_output)["frames"]
    _extract_with_ffmpeg(videos, ffmpeg_output)
    note = _check_same_frames(vidjax_output, ffmpeg_output)
    row = compare_with_fastest_peer(
        f"`prepare`, {height}p",
        "frames per second",
        _make_write_measure(
            lambda: vidjax.prepare(directory, vidjax_output), vidjax_output, frame_count
        ),
        {
            _get_ffmpeg_version(): _make_write_measure(
                lambda: _extract_with_ffmpeg(videos, ffmpeg_output), ffmpeg_output, frame_count
            )
        },
        1,
        options,
    )
    shutil.rmtree(vidjax_output)
    shutil.rmtree(ffmpeg_output)
    return dataclasses.replace(row, note=note)


def _make_write_measure(
    write: Callable[[], object], output_directory: Path, frame_count: int
) -> MeasureFn:
    def measure() -> float:
        shutil.rmtree(output_directory)
        start = time.perf_counter()
        write()
        return frame_count / (time.perf_counter() - start)

    return measure


def _extract_with_ffmpeg(videos: list[str], output_directory: Path) -> None:
    def extract_frames(video: str) -> None:
        (directory := output_directory / Path(video).stem).mkdir(parents=True)
        scale = f"scale=-1:{_SHORT_SIDE}:flags=bilinear"
        command = ["ffmpeg", "-nostdin", "-v", "error", "-threads", "1", "-i", video]
        command += ["-filter_threads", "1", "-vf", scale, "-threads", "1", "-huffman", "default"]
        command += ["-q:v", _FFMPEG_QUALITY, f"{directory}/%05d.jpg"]
        subprocess.run(command, check=True)

    with ThreadPoolExecutor(get_core_count()) as pool:
        list(pool.map(extract_frames, videos))


def _get_ffmpeg_version() -> str:
    words = subprocess.run(["ffmpeg", "-version"], capture_output=True, text=True).stdout.split()
    return f"FFmpeg {words[2].partition('-')[0]}"


def _check_same_frames(vidjax_output: Path, ffmpeg_output: Path) -> str:
    """Asserts equal frame counts and shapes and similar pixels. Returns a note on file sizes."""
    collection = open_prepared(epath.Path(vidjax_output))
    source = VideoSource(collection, collection.videos[:2], _SHORT_SIDE)
    sizes = []
    for index, video in enumerate(source.videos):
        vidjax_jpegs = source.read_encoded_frames(index, np.arange(video.frame_count)).values()
        ffmpeg_jpegs = [
            path.read_bytes() for path in sorted((ffmpeg_output / Path(video.id).stem).iterdir())
        ]
        for pair in zip(vidjax_jpegs, ffmpeg_jpegs, strict=True):
            actual, expected = (simplejpeg.decode_jpeg(jpeg).astype(float) for jpeg in pair)
            assert actual.shape == expected.shape and np.abs(actual - expected).mean() < 6
            sizes.append([len(jpeg) for jpeg in pair])
    return "kB per frame: vidjax {:.1f}, FFmpeg {:.1f}".format(*np.mean(sizes, 0) / 1000)
