"""Generates the demo videos. Each has a random speed, and motion that is not time-symmetric."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import av
import numpy as np
from etils import epath
from PIL import Image, ImageDraw

from data_pipelines.common.concurrency import map_shards
from data_pipelines.common.logging import make_progress_bar
from data_pipelines.common.resources import get_core_count
from data_pipelines.common.types import PathLike
from data_pipelines.storage import atomic, cache

_HEIGHT_PIXELS = 48
_WIDTH_PIXELS = 64
_FPS = 25
_FRAME_COUNT = 75
_OBJECT_COUNT = 9
_SUPERSAMPLING_FACTOR = 3  # Rendering at a larger size and downscaling allows subpixel motion.
_VIDEOS_PER_CLASS = {"train": 60, "test": 20}

_Color = tuple[int, ...]


def ensure_demo_videos() -> epath.Path:
    """Returns a cache directory of `split/class/video.mp4` files, generating it on first use."""
    video_keys = [
        (split, class_name, index)
        for split, video_count in _VIDEOS_PER_CLASS.items()
        for class_name in _DRAW_FUNCTIONS
        for index in range(video_count)
    ]
    arguments_by_name = {
        f"{split}/{class_name}/{class_name}_{index:02d}.mp4": (class_name, seed)
        for seed, (split, class_name, index) in enumerate(video_keys)
    }

    def create_videos(directory: epath.Path, names: list[str]) -> None:
        jobs = [(directory / name, *arguments_by_name[name]) for name in names]
        with make_progress_bar("Generating", len(jobs), "video") as progress_bar:
            for _ in map_shards(_generate_video, jobs, get_core_count()):
                progress_bar.update()

    return cache.ensure_files("demo-1", arguments_by_name, create_videos)


def write_video(
    path: PathLike | IO[bytes], frames: Iterable[np.ndarray], fps: int = _FPS, crf: int = 16
) -> None:
    """Writes frames as an H.264 MP4 file.

    Args:
        path: The output path or binary file.
        frames: uint8 RGB frames of shape [H, W, 3], with H and W even.
        fps: The frame rate.
        crf: x264's constant rate factor. Lower values give higher quality.
    """
    output = str(path) if isinstance(path, os.PathLike) else path
    with av.open(output, "w", format="mp4") as container:
        stream = container.add_stream("libx264", fps, {"crf": str(crf), "preset": "veryfast"})
        stream.codec_context.thread_count = 1  # x264's output depends on its thread count.
        for index, rgb in enumerate(frames):
            if index == 0:
                stream.codec_context.height, stream.codec_context.width = rgb.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, format="rgb24")))
        container.mux(stream.encode())


def _generate_video(path: epath.Path, class_name: str, seed: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replace_file(path) as temporary_path:
        write_video(temporary_path, _render_frames(class_name, np.random.default_rng(seed)))


def _render_frames(class_name: str, rng: np.random.Generator) -> Iterator[np.ndarray]:
    size = np.array([_WIDTH_PIXELS, _HEIGHT_PIXELS]) * _SUPERSAMPLING_FACTOR
    noise = Image.fromarray(rng.integers(0, 110, (5, 6, 3), np.uint8))
    background = noise.resize(tuple(size), Image.Resampling.BICUBIC)
    speed = 2 ** rng.uniform(-0.5, 0.5)
    objects = [
        (rng.random(2) * size, rng.random(), tuple(rng.integers(150, 256, 3).tolist()))
        for _ in range(_OBJECT_COUNT)
    ]
    for frame_index in range(_FRAME_COUNT):
        image = background.copy()
        draw = ImageDraw.Draw(image)
        for position, phase, color in objects:
            _DRAW_FUNCTIONS[class_name](draw, position, phase, speed * frame_index / _FPS, color)
        yield np.asarray(image.reduce(_SUPERSAMPLING_FACTOR))


def _wrap_position(position: np.ndarray) -> np.ndarray:
    """Wraps a position around the frame's edges, with a margin that hides the jump."""
    margin = 8 * _SUPERSAMPLING_FACTOR
    size = np.array([_WIDTH_PIXELS, _HEIGHT_PIXELS]) * _SUPERSAMPLING_FACTOR
    return (position + margin) % (size + 2 * margin) - margin


def _draw_snowflake(
    draw: ImageDraw.ImageDraw, position: np.ndarray, phase: float, time: float, color: _Color
) -> None:
    """Draws a disc that falls and sways."""
    displacement = np.array([12 * np.sin(2 * time + 6 * phase), 48 * time])
    draw.circle(tuple(_wrap_position(position + displacement)), 8 + 6 * phase, color)


def _draw_ripple(
    draw: ImageDraw.ImageDraw, position: np.ndarray, phase: float, time: float, color: _Color
) -> None:
    """Draws a ring that expands and becomes thinner."""
    age = (phase + time / 1.6) % 1
    draw.circle(tuple(position), 3 + 48 * age, outline=color, width=round(9 * (1 - age)))


def _draw_comet(
    draw: ImageDraw.ImageDraw, position: np.ndarray, phase: float, time: float, color: _Color
) -> None:
    """Draws a disc that moves in a straight line, followed by a tail of smaller discs."""
    direction = np.array([np.cos(2 * np.pi * phase), np.sin(2 * np.pi * phase)])
    head = _wrap_position(position + 48 * time * direction)
    for index in range(6):
        draw.circle(tuple(head - 5 * index * direction), 11 - 1.8 * index, color)


_DRAW_FUNCTIONS: dict[str, Callable[..., None]] = {
    "comets": _draw_comet,
    "ripples": _draw_ripple,
    "snow": _draw_snowflake,
}
