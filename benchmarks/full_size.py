"""Builds a recipe's full-size training step from shapes, and small placeholder data for it."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

import vidjax
from data_pipelines.datasets.dataset import Dataset
from data_pipelines.loader import training_batches
from data_pipelines.records import tfrecord
from data_pipelines.synthetic.videos import write_video
from data_pipelines.youtube8m.schema import encode_record
from vidjax.api.datasets import open_config_dataset
from vidjax.configuration import has_clip_input
from vidjax.configuration.recipes import get_recipe_directory
from vidjax.numerics.types import Batch, PyTree
from vidjax.training.optimizer import make_optimizer, make_schedule
from vidjax.training.train_step import Learner
from vidjax.visil.region_extractor import ExtractorSpec, RegionExtractor

RECIPES = sorted(path.stem for path in get_recipe_directory().glob("[!_]*.py"))
KINETICS_FRAME_SIZE = 256, 456
KINETICS_FRAME_COUNT = 300
_KINETICS_FPS = 30
_KINETICS_VIDEO_COUNT = 240_000
_KINETICS_CLASS_COUNT = 400
_YOUTUBE8M_VIDEO_COUNT = 3_900_000
_YOUTUBE8M_CLASS_COUNT = 3862
_YOUTUBE8M_MIN_FRAME_COUNT = 120
_YOUTUBE8M_MAX_FRAME_COUNT = 300
_YOUTUBE8M_RGB_DIM = 1024
_YOUTUBE8M_AUDIO_DIM = 128


class FullSizeStep(NamedTuple):
    """A recipe's learner, with an example batch of size 1 and its placeholder dataset."""

    config: vidjax.Config
    learner: Learner
    example: Batch
    data: Dataset | None

    def get_input_shapes(self, batch_size: int) -> tuple[PyTree, Batch]:
        """Returns the shapes of the training state and of a batch."""
        batch = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((batch_size, *x.shape[1:]), x.dtype), self.example
        )
        return jax.eval_shape(self.learner.init, batch), batch


def write_placeholder_data(
    directory: Path, clips: Iterable[np.ndarray] = (), frame_record_count: int = 4
) -> None:
    """Writes `clips` (by default, blank Kinetics-size ones) and random YouTube-8M shards."""
    blank_clips = (
        np.full((2, *KINETICS_FRAME_SIZE, 3), 50 * index, np.uint8) for index in range(4)
    )
    for index, clip in enumerate(clips or blank_clips):
        path = directory / "videos" / "train" / str(index % 2) / f"{index}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        write_video(path, clip, _KINETICS_FPS)
    rng = np.random.default_rng(0)
    for level, record_count in ("video", 32 * frame_record_count), ("frame", frame_record_count):
        (directory / level).mkdir()
        with (directory / level / "train0000.tfrecord").open("wb") as file:
            for index in range(record_count):
                payload = _make_random_record(rng, index, has_frames=level == "frame")
                tfrecord.write_record(file, payload)


def make_full_size_step(
    recipe: str,
    data_directory: Path,
    precision: str = "bfloat16",
    overrides: Mapping[str, object] | None = None,
) -> FullSizeStep:
    """Returns the step for Kinetics-400 or YouTube-8M, with shapes from placeholder data."""
    config = vidjax.load_config(recipe)
    config.update_from_flattened_dict({"precision": precision, **(overrides or {})})
    if "visil" in config:
        method, example, data = _make_visil_method(config)
    else:
        method, example, data = _make_sampled_method(config, data_directory)
    schedule = make_schedule(config, 10**5)
    learner = Learner(method, make_optimizer(config, schedule), schedule, config.seed)
    return FullSizeStep(config=config, learner=learner, example=example, data=data)


def _make_random_record(rng: np.random.Generator, index: int, has_frames: bool) -> bytes:
    if not has_frames:
        frame_count = 1
    elif index < 2:
        frame_count = _YOUTUBE8M_MAX_FRAME_COUNT
    else:
        frame_count = rng.integers(_YOUTUBE8M_MIN_FRAME_COUNT, _YOUTUBE8M_MAX_FRAME_COUNT + 1)
    codes = rng.integers(0, 256, (frame_count, _YOUTUBE8M_RGB_DIM + _YOUTUBE8M_AUDIO_DIM), np.uint8)
    rgb, audio = np.split(codes, [_YOUTUBE8M_RGB_DIM], 1)
    labels = rng.choice(_YOUTUBE8M_CLASS_COUNT, 3, replace=False).tolist()
    return encode_record(f"{index:04x}", labels, rgb, audio, has_frames=has_frames)


def _make_sampled_method(
    config: vidjax.Config, data_directory: Path
) -> tuple[vidjax.Method, Batch, Dataset]:
    if has_clip_input(config):
        subdirectory = "videos"
        video_count = _KINETICS_VIDEO_COUNT
        class_count = _KINETICS_CLASS_COUNT
    else:
        subdirectory = "video" if config.input.sampling == "mean" else "frame"
        video_count = _YOUTUBE8M_VIDEO_COUNT
        class_count = _YOUTUBE8M_CLASS_COUNT
    data = open_config_dataset(config, data_directory / subdirectory)
    class_names = tuple(map(str, range(class_count)))
    info = dataclasses.replace(data.info, classes=class_names, train_size=video_count)
    method = config.method(config, info)
    if method.setup:
        method = method.with_assets(method.setup(data.train))
    (example,) = training_batches(data.train, method.sample, batch_size=1, steps=range(1))
    return method, example, data


def _make_visil_method(config: vidjax.Config) -> tuple[vidjax.Method, Batch, None]:
    """Mocks the extractor: the step reads cached region vectors, so it needs no weights."""
    spec = ExtractorSpec(digest="unread", grid=config.visil.grid)
    with mock.patch.object(RegionExtractor, "spec", spec):
        info = vidjax.DataInfo((), _KINETICS_VIDEO_COUNT, 0, labelled=False)
        method = config.method(config, info)
    region_count, feature_dim = spec.region_shape
    whitened_dim = config.visil.dimensions
    asset_shapes = {"mean": (feature_dim,), "projection": (feature_dim, whitened_dim)}
    example = {
        "vectors": np.empty((1, 3, config.input.frames, region_count, whitened_dim), np.float16),
        "lengths": np.empty((1, 3), np.int32),
    }
    assets = {name: np.empty(shape, np.float32) for name, shape in asset_shapes.items()}
    return method.with_assets(assets), example, None
