"""Minimal configs of the built-in recipes, and synthetic videos to train them on."""

import json

import numpy as np

import vidjax
from data_pipelines.synthetic.videos import write_video
from vidjax.runs import checkpoints
from vidjax.runs.run_directory import RunDirectory

TINY_OVERRIDES = {
    "steps": 2,
    "report": False,
    "batch_size": 4,
    "model.width": 4,
    "input.frames": 4,
    "input.size": 16,
    "input.short_side": 20,
    "eval.clips": 2,
    "eval.batch_size": 4,
}
SHALLOW_BACKBONE = "shallow"
"""A ResNet of two blocks, which compiles several times faster. conftest.py registers it."""
TINY_FLAGS = [f"--config.{name}={value}" for name, value in TINY_OVERRIDES.items()]


def make_tiny_config(recipe, **overrides):
    """Returns a recipe's config at the smallest size that uses every layer. "__" stands for "."."""
    config = vidjax.load_config(recipe)
    for key, value in (TINY_OVERRIDES | overrides).items():
        config[key.replace("__", ".")] = value
    return config


def make_shallow_config(recipe, **overrides):
    """Returns the tiny config of a recipe's `small` variant, with the shallow backbone."""
    return make_tiny_config(f"{recipe}:small", **{"model.backbone": SHALLOW_BACKBONE, **overrides})


def read_logged_metric(run_path, name):
    """Returns a metric's values by step, from the run's metrics.jsonl."""
    records = map(json.loads, (run_path / "metrics.jsonl").read_text().splitlines())
    return {record["step"]: record[name] for record in records if name in record}


def read_latest_weights(run):
    """Returns the "params" and "state" of a run's latest checkpoint."""
    run_directory = RunDirectory.open(run)
    return checkpoints.restore_model(run_directory, checkpoints.get_latest_step(run_directory))


def make_drifting_frames(seed, frame_count=40, size=(32, 48)):
    """Returns uint8 frames [T, H, W, 3] of a smooth random pattern that moves horizontally."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(size)[..., None]
    x_frequency, y_frequency, phase = rng.uniform(0.1, 0.4, (3, 3))
    frames = [
        np.sin(x_frequency * (columns + frame_index) + 20 * phase) * np.cos(y_frequency * rows)
        for frame_index in range(frame_count)
    ]
    return (127 + 100 * np.array(frames)).astype(np.uint8)


def write_mixed_videos(directory):
    """Writes two classes of landscape, portrait, small, one-frame and long videos."""
    video_formats = [  # (frame_count, size, fps)
        (40, (32, 48), 25),
        (90, (48, 32), 60),
        (20, (16, 18), 15),
        (1, (32, 32), 25),
        (700, (20, 60), 30),
    ]
    seed = 0
    for split, video_count in ("train", 5), ("test", 3):
        for label in "cat", "dog":
            (directory / split / label).mkdir(parents=True)
            for index, (frame_count, size, fps) in enumerate(video_formats[:video_count]):
                seed += 1
                frames = make_drifting_frames(seed, frame_count, size)
                write_video(directory / split / label / f"{index}.mp4", frames, fps)
    return directory


def write_moving_videos(directory):
    """Writes horizontally moving, vertically moving and static patterns, as three classes."""
    for split, seeds in ("train", range(8)), ("test", range(8, 12)):
        for class_index, label in enumerate(("across", "down", "still")):
            (directory / split / label).mkdir(parents=True)
            for seed in seeds:
                frames = make_drifting_frames(100 * class_index + seed, 30, (24, 24))
                frames_by_label = {
                    "across": frames,
                    "down": frames.swapaxes(1, 2),
                    "still": frames[[0] * 30],
                }
                path = directory / split / label / f"{seed}.mp4"
                write_video(path, np.ascontiguousarray(frames_by_label[label]))
    return directory
