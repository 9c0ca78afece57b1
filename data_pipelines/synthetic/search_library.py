"""Generates a small video library for the search demo, with duplicates and edited queries."""

import numpy as np
from etils import epath
from PIL import Image, ImageDraw

from data_pipelines.storage import atomic, cache
from data_pipelines.synthetic.videos import write_video

_HEIGHT_PIXELS = 144
_WIDTH_PIXELS = 192
_FPS = 10
_DURATION_SECONDS = 6


def ensure_demo_library() -> epath.Path:
    """Returns a cache directory with `library/` and `queries/`, generating it on first use."""
    frames_by_name = {f"{stem}.mp4": frames for stem, frames in _render_videos().items()}

    def create_videos(directory: epath.Path, names: list[str]) -> None:
        for name in names:
            (directory / name).parent.mkdir(exist_ok=True)
            with atomic.replace_file(directory / name) as temporary_path:
                write_video(temporary_path, np.ascontiguousarray(frames_by_name[name]), _FPS)

    return cache.ensure_files("demo-library-1", frames_by_name, create_videos)


def _render_videos() -> dict[str, np.ndarray]:
    scenes = [_render_panning_scene(np.random.default_rng(seed)) for seed in range(9)]
    half_size = np.array([Image.fromarray(frame).reduce(2) for frame in scenes[0]])
    grayscale = scenes[7].mean(-1, keepdims=True).astype(np.uint8).repeat(3, -1)
    return {f"library/scene_{index}": scene for index, scene in enumerate(scenes[:7])} | {
        "library/scene_0_halved": half_size,
        "library/scene_1_mirrored": scenes[1][:, :, ::-1],
        "library/scenes_2_7_8": np.concatenate([scenes[2], scenes[7], scenes[8]]),
        "queries/scene_5_cropped": scenes[5][2 * _FPS :, 16:-16, 20:-20],
        "queries/scene_7_grey": grayscale,
    }


def _render_panning_scene(rng: np.random.Generator) -> np.ndarray:
    """Returns [T, H, W, 3] frames that pan over polygons of a random palette and shape."""
    colors = [tuple(color) for color in rng.integers(0, 256, (5, 3)).tolist()]
    scene_image = Image.new("RGB", (2 * _WIDTH_PIXELS, 2 * _HEIGHT_PIXELS), colors[0])
    side_count = int(rng.choice([3, 4, 6, 30]))
    max_radius = rng.uniform(12, 45)
    for index in range(int(90_000 / max_radius**2)):
        x, y, radius, rotation = rng.random(4) * (*scene_image.size, max_radius, 360)
        ImageDraw.Draw(scene_image).regular_polygon(
            (x, y, radius + 4), side_count, rotation, fill=colors[1 + index % 4], outline="black"
        )
    times = np.arange(_DURATION_SECONDS * _FPS)[:, None] / _FPS
    trajectory = 0.5 + 0.5 * np.sin(times * rng.uniform(0.4, 1.2, 2) + rng.uniform(0, 7, 2))
    corners = (trajectory * (_HEIGHT_PIXELS, _WIDTH_PIXELS)).astype(int)
    image = np.asarray(scene_image)
    return np.stack([image[y : y + _HEIGHT_PIXELS, x : x + _WIDTH_PIXELS] for y, x in corners])
