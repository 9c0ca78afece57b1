"""Generates a dataset that tests DSM's claim: motion defines the class, and the scene is spurious.

    python -m benchmarks.scene_bias OUT

All videos show discs, and the class is their type of motion. In the training split, each class has
its own background pattern. In the test split, each class has every pattern equally often, so a
network that relies on the scene scores at chance, 0.25. The metric is recall@1.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from data_pipelines.synthetic.videos import write_video

_FRAME_SIZE = (56, 72)
_FRAME_COUNT = 75
_FPS = 25
_DISC_COUNT = 10
_MARGIN_PIXELS = 8
"""Discs wrap around this far outside the frame."""
_MOTIONS = ("falling", "rising", "swaying", "pulsing")
_VIDEOS_PER_CLASS = {"train": 60, "test": 100}


def main() -> None:
    """Writes the dataset to the directory that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "--seed", type=int, default=0, help="use another seed to generate a dataset for tuning"
    )
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    for split, video_count in _VIDEOS_PER_CLASS.items():
        for class_index, motion in enumerate(_MOTIONS):
            class_directory = arguments.out / split / motion
            class_directory.mkdir(parents=True)
            for video_index in range(video_count):
                scene_index = class_index if split == "train" else video_index % len(_MOTIONS)
                frames = _render_frames(motion, scene_index, rng)
                write_video(class_directory / f"{video_index}.mp4", frames, _FPS)


def _render_background(scene_index: int, rng: np.random.Generator) -> np.ndarray:
    """Renders horizontal bars, vertical bars, a checkerboard or rings, in two dark colors."""
    y, x = (np.indices(_FRAME_SIZE) - rng.uniform(0, 56, (2, 1, 1))) * rng.uniform(0.3, 0.6)
    patterns = np.sin(y), np.sin(x), np.sin(y) * np.sin(x), np.sin(np.hypot(y, x))
    darker_color = rng.uniform(10, 60, 3)
    lighter_color = rng.uniform(70, 140, 3)
    pattern = patterns[scene_index][..., None]
    return darker_color + (lighter_color - darker_color) * (pattern + 1) / 2


def _render_frames(motion: str, scene_index: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    background = _render_background(scene_index, rng)
    canvas_size = np.add(_FRAME_SIZE, 2 * _MARGIN_PIXELS)
    start_positions = rng.random((_DISC_COUNT, 2)) * canvas_size
    phases = rng.uniform(0, 2 * np.pi, _DISC_COUNT)
    colors = rng.uniform(150, 255, (_DISC_COUNT, 3))
    speed = 2 ** rng.uniform(-0.5, 0.5)
    pixel_coordinates = np.moveaxis(np.indices(_FRAME_SIZE), 0, -1) + _MARGIN_PIXELS
    for time in np.arange(_FRAME_COUNT) * speed / _FPS:
        frame = background
        for start_position, phase, color in zip(start_positions, phases, colors, strict=True):
            oscillation = np.sin(4 * time + phase)
            displacements = {
                "falling": (16 * time, 0),
                "rising": (-16 * time, 0),
                "swaying": (0, 6 * oscillation),
            }
            radius = 5 + 2 * (oscillation if motion == "pulsing" else np.sin(phase))
            center = (start_position + displacements.get(motion, 0)) % canvas_size
            distances = np.linalg.norm(pixel_coordinates - center, axis=-1)
            opacity = (radius + 0.5 - distances).clip(0, 1)
            frame = frame + opacity[..., None] * (color - frame)
        yield frame.astype(np.uint8)


if __name__ == "__main__":
    main()
