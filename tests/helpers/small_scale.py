"""Patches vidjax so that the examples in the docs and notebooks run offline, in seconds.

The commands run unmodified. Only the sizes of the demo data, networks and training change.
"""

import contextlib
import copy
import functools

import jax
import pytest
from safetensors.numpy import save_file

import vidjax
from data_pipelines.synthetic import videos, youtube8m
from tests.helpers.recipes import SHALLOW_BACKBONE, TINY_OVERRIDES
from tests.helpers.visil import RESNET_WIDTH, write_resnet_weights
from tests.vidjax.youtube8m.test_extraction import IMAGE, KEY, SmallInception
from vidjax.api import sweep
from vidjax.api import train as train_module
from vidjax.configuration import has_clip_input
from vidjax.models import BACKBONES, ResNet3D
from vidjax.pretrained.converters.torch import to_torch
from vidjax.visil import region_extractor
from vidjax.youtube8m import feature_extractor

_COMMON_OVERRIDES = {"steps": 2, "batch_size": 4, "eval.every": 0, "eval.batch_size": 4}
_VIDEO_OVERRIDES = TINY_OVERRIDES | {
    "model.backbone": SHALLOW_BACKBONE,
    "classifier.image_weights": "",
}
_FEATURE_OVERRIDES = {"model.width": 8, "model.hidden": 8}
_VISIL_OVERRIDES = {
    "input.size": 66,
    "input.short_side": 72,
    "visil.grid": 2,
    "visil.dimensions": 16,
}


@contextlib.contextmanager
def use_small_scale(cache_directory, write_reports):
    """Applies the patches, with `cache_directory` as VIDJAX_CACHE."""
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("VIDJAX_CACHE", str(cache_directory))
            _shrink_training(patch, write_reports)
            _shrink_image_networks(patch, cache_directory)
            yield
    finally:
        jax.clear_caches()


def _shrink_training(patch, write_reports):
    patch.setattr(videos, "_VIDEOS_PER_CLASS", {"train": 3, "test": 2})
    patch.setattr(videos, "_FRAME_COUNT", 50)
    write_small_shards = functools.partial(
        youtube8m.write_shards, video_counts=(40, 12), class_count=6
    )
    patch.setattr(youtube8m, "write_shards", write_small_shards)
    patch.setitem(BACKBONES, SHALLOW_BACKBONE, functools.partial(ResNet3D, "basic", (1, 1)))
    train = functools.partial(_train_at_small_scale, train_module.train, write_reports)
    patch.setattr(vidjax, "train", train)  # lazy-loader keeps the first value that it resolves.
    patch.setattr(train_module, "train", train)
    patch.setattr(sweep, "check_training_setup", _check_training_setup)


def _shrink_image_networks(patch, cache_directory):
    """Writes random weights to the cache paths at which an offline user installs the real ones."""
    patch.setattr(feature_extractor, "InceptionV3", SmallInception)
    narrow_spec = region_extractor.ExtractorSpec(grid=2, width=RESNET_WIDTH, size=66, short_side=72)
    create_untrained = vidjax.SimilarityModel.create_untrained
    patch.setattr(
        vidjax.SimilarityModel,
        "create_untrained",
        lambda spec=narrow_spec, **kwargs: create_untrained(spec, **kwargs),
    )
    weights_directories = {
        name: cache_directory / "weights" / name
        for name in (feature_extractor.DEFAULT_WEIGHTS, region_extractor.DEFAULT_RESNET_WEIGHTS)
    }
    for directory in weights_directories.values():
        directory.mkdir(parents=True, exist_ok=True)
    write_resnet_weights(
        weights_directories[region_extractor.DEFAULT_RESNET_WEIGHTS] / "model.safetensors"
    )
    variables = SmallInception().init(KEY, IMAGE)
    save_file(
        to_torch(variables),
        weights_directories[feature_extractor.DEFAULT_WEIGHTS] / "model.safetensors",
    )


def _check_training_setup(config, workdir):
    if "visil" in config:  # The check loads ResNet's weights, whose width must match.
        config.model.width = RESNET_WIDTH
    train_module.check_training_setup(config, workdir)


def _train_at_small_scale(train, write_reports, config, *args, **kwargs):
    config = vidjax.load_config(config) if isinstance(config, str) else copy.deepcopy(config)
    if "visil" in config:
        overrides = _VISIL_OVERRIDES
    else:
        overrides = _VIDEO_OVERRIDES if has_clip_input(config) else _FEATURE_OVERRIDES
    _check_training_setup(config, None)  # The config must be valid before it is reduced.
    for key, value in (overrides | _COMMON_OVERRIDES | {"report": write_reports}).items():
        if key in config.to_flat_dict():
            config[key] = value
    return train(config, *args, **kwargs)
