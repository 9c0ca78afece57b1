"""Synthetic videos for similarity tests, and a small extractor that needs no download."""

import jax
import numpy as np
from PIL import Image, ImageDraw
from safetensors.numpy import save_file

import vidjax
from data_pipelines.synthetic.videos import write_video
from vidjax.models import ImageResNet
from vidjax.pretrained.converters.torch import to_torch
from vidjax.visil.region_extractor import ExtractorSpec

FPS = 10
RESNET_WIDTH = 4


def make_scene(seed, seconds=6.0, camera=None, size=(72, 96)):
    """Returns a video of moving discs. Scenes with one `camera` seed differ only in the motion."""
    appearance_rng = np.random.default_rng([1, seed if camera is None else camera])
    motion_rng = np.random.default_rng([2, seed])
    grid_shape = appearance_rng.integers(3, 9), appearance_rng.integers(3, 9), 3
    cells = appearance_rng.integers(0, 256, grid_shape, np.uint8)
    background = Image.fromarray(cells).resize(size[::-1], Image.Resampling.NEAREST)
    colors = appearance_rng.integers(0, 256, (4, 3)).tolist()
    frequencies = motion_rng.uniform(0.3, 2.0, (4, 2, 2))
    phases = motion_rng.uniform(0, 7, (4, 2, 2))
    frames = []
    for frame_index in range(round(seconds * FPS)):
        image = background.copy()
        offsets = np.sin(frequencies * frame_index / FPS + phases).sum(2)
        centers = (0.5 + 0.22 * offsets) * size[::-1]
        for center, color in zip(centers, colors, strict=True):
            ImageDraw.Draw(image).circle(tuple(center), size[0] / 9, tuple(color), "white")
        frames.append(np.asarray(image))
    return np.array(frames)


def make_blank_video(seconds):
    """Returns black frames."""
    return np.zeros((round(seconds * FPS), 72, 96, 3), np.uint8)


def write_videos(directory, crf=18, **videos):
    """Writes each array, or list of arrays to concatenate, as NAME.mp4. Returns `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, video in videos.items():
        frames = np.concatenate(video) if isinstance(video, list) else video
        write_video(directory / f"{name}.mp4", np.ascontiguousarray(frames), FPS, crf)
    return directory


def write_resnet_weights(path, seed=0):
    """Writes random weights of a narrow ResNet-50 in PyTorch's layout, and returns the path."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(
        ImageResNet(width=RESNET_WIDTH).init, jax.random.key(0), np.ones((1, 1, 8, 8, 3))
    )

    def init_leaf(key_path, x):
        if x.ndim == 1:
            return np.full(x.shape, key_path[-1].key in ("scale", "var"), np.float32)
        return rng.standard_normal(x.shape, np.float32) * (1.5 / np.prod(x.shape[:3])).item() ** 0.5

    save_file(to_torch(jax.tree.map_with_path(init_leaf, shapes)), path)
    return str(path)


def make_small_model(weights):
    """Returns ViSiL_f on the ResNet of `write_resnet_weights`."""
    spec = ExtractorSpec(weights, grid=2, width=RESNET_WIDTH, size=66, short_side=72)
    return vidjax.SimilarityModel.create_untrained(spec)
