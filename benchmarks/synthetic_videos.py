"""Generates videos for timing benchmarks. They are cached, since encoding them is slow."""

import functools
import io
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from PIL import Image

from data_pipelines.storage import atomic, cache
from data_pipelines.synthetic.videos import write_video

FPS = 25
_WIDTHS_BY_HEIGHT = {240: 320, 360: 640, 720: 1280, 1080: 1920}
_CLASS_COUNT = 4


def ensure_synthetic_videos(
    video_count: int, height: int = 240, seconds: float = 7, scene_count: int = 32
) -> Path:
    """Returns a directory of H.264 videos in class directories. The default size is UCF101's.

    Only `scene_count` videos are encoded. The others repeat them, with different file contents.
    """
    directory = Path(
        cache.get_cache_directory(),
        "footage",
        f"{video_count}x{seconds:g}s-{height}p-{scene_count}",
    )
    for index in range(video_count):
        path = directory / f"class{index % _CLASS_COUNT}" / f"{index:04d}.mp4"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic.replace_file(path) as temporary_path:
                _remux_with_title(
                    _encode_scene(index % scene_count, height, seconds),
                    str(index),
                    str(temporary_path),
                )
    return directory


def list_video_paths(directory: Path) -> list[str]:
    """Returns the sorted paths of all MP4 files below `directory`."""
    return sorted(map(str, directory.rglob("*.mp4")))


@functools.cache
def _encode_scene(seed: int, height: int, seconds: float) -> bytes:
    video = io.BytesIO()
    write_video(
        video, _render_scene(np.random.default_rng(seed), height, round(seconds * FPS)), FPS, 23
    )
    return video.getvalue()


def _render_scene(rng: np.random.Generator, height: int, frame_count: int) -> Iterator[np.ndarray]:
    """Yields frames that pan back and forth over a texture, with a patch moving the other way."""
    width = _WIDTHS_BY_HEIGHT[height]

    def make_noise_layer(grid_size: int) -> np.ndarray:
        noise = Image.fromarray(rng.integers(0, 256, (grid_size, grid_size, 3), np.uint8))
        return np.asarray(noise.resize((2 * width, 2 * height), Image.Resampling.BICUBIC)) // 3

    scene = make_noise_layer(6) + make_noise_layer(24) + make_noise_layer(96)
    patch = scene[: height // 3, : height // 3, ::-1]
    for progress in np.abs(np.arange(frame_count) / 200 % 2 - 1):
        top, left = int(progress * height), int(progress * width)
        frame = scene[top : top + height, left : left + width].copy()
        corner = int((1 - progress) * (height - len(patch)))
        frame[corner : corner + len(patch), corner : corner + len(patch)] = patch
        yield frame


def _remux_with_title(video: bytes, title: str, path: str) -> None:
    with av.open(io.BytesIO(video)) as source, av.open(path, "w", format="mp4") as output:
        output.metadata["title"] = title
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.dts is not None:
                packet.stream = stream
                output.mux(packet)
