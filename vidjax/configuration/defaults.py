"""The config keys that every recipe has, with their defaults and valid ranges."""

import difflib
import math
from collections.abc import Mapping

from ml_collections.config_dict import placeholder

from data_pipelines.common.errors import InputError, check_choice
from data_pipelines.common.parameter_names import format_config_key
from data_pipelines.metadata import DEFAULT_FPS
from data_pipelines.splits.holdout import check_holdout_fraction
from vidjax.configuration.config import Config

RESUME_MUTABLE_KEYS = (
    "checkpoint_every",
    "checkpoint_minutes",
    "demo",
    "deterministic",
    "eval",
    "pinned",
    "loader",
    "log_every",
    "microbatches",
    "profile_steps",
    "recipe",
    "remat",
    "report",
    "sharding",
    "shards",
)
"""The config keys and sections that may change when a run is resumed."""

VIEW_PROTOCOL_NAMES = ("whole_frame", "center_crop")
"""The values of `eval.views`."""

_MIN_TYPO_SIMILARITY = 0.85
_SHORT_SIDE_PER_CROP_SIZE = 8 / 7  # Default `input.short_side` / `input.size`.
MAX_CROP_COUNT = 9
_TRAINING_LIMITS = {
    "eval.fold_count": (2, 100),
    "optimizer.layer_decay": (0, 1),
    "optimizer.frozen_blocks": (0, math.inf),
    "optimizer.average_decay": (0, 1),
}
_COMMON_LIMITS = {
    "seed": (0, 2**31 - 1),
    "steps": (1, 10**9),
    "epochs": (1e-9, 10**6),
    "fewest_steps": (1, 10**9),
    "batch_size": (1, 2**20),
    "microbatches": (1, 2**20),
    "checkpoint_every": (1, math.inf),
    "checkpoint_minutes": (0, math.inf),
    "log_every": (1, math.inf),
    "data.fps": (0.001, 1000),
    "model.dropout_rate": (0, 0.99),
    "optimizer.learning_rate": (0, math.inf),
    "optimizer.reference_batch": (1, math.inf),
    "optimizer.momentum": (0, 0.9999),
    "optimizer.weight_decay": (0, math.inf),
    "optimizer.warmup": (0, 1),
    "optimizer.decay": (0, 1),
    "optimizer.decay_examples": (1, math.inf),
    "optimizer.clip_norm": (0, math.inf),
    "eval.every": (0, math.inf),
    "eval.videos": (1, math.inf),
    "eval.batch_size": (1, 2**20),
    "loader.threads": (0, 1024),
    "loader.processes": (0, 1024),
}
_CLIP_LIMITS = {
    "model.width": (1, 4096),
    "input.frames": (1, 1024),
    "input.interval": (0.001, 60),
    "input.size": (8, 2160),
    "input.short_side": (8, 2160),
    "augment.min_area": (0.001, 1),
    "augment.max_aspect": (1, 4),
    "augment.hue": (0, 0.5),
    **{
        f"augment.{name}": (0, 1)
        for name in ("flip", "colour", "brightness", "contrast", "saturation", "grey", "invert")
    },
    "eval.clips": (1, 256),
    "eval.crops": (1, MAX_CROP_COUNT),
}


def base_config() -> Config:
    """Returns the unlocked default config that a recipe starts from.

    docs/reference/config.md describes every key.
    """
    config = Config()
    config.method = None
    config.demo = None
    config.recipe = "run"
    config.pinned = ()
    config.seed = 0
    config.steps = placeholder(int)
    config.epochs = placeholder(float)
    config.fewest_steps = 1
    config.batch_size = 64
    config.microbatches = placeholder(int)
    config.remat = placeholder(bool)
    config.precision = "auto"
    config.sharding = "auto"
    config.deterministic = False
    config.profile_steps = placeholder(tuple)
    config.checkpoint_every = 500
    config.checkpoint_minutes = 5.0
    config.log_every = 20
    config.report = True
    config.data = {
        "split": placeholder(int),
        "fps": DEFAULT_FPS,
        "subset": placeholder(str),
        "video_feature": placeholder(str),
        "holdout_fraction": placeholder(float),
        "infer_annotations": True,
    }
    config.model = {"backbone": "r3d_18", "stem": "torchvision", "width": 64, "dropout_rate": 0.0}
    config.input = {
        "frames": 16,
        "interval": 0.08,
        "size": 112,
        "short_side": 128,
        "modality": "rgb",
    }
    config.augment = {
        "min_area": 0.08,
        "max_aspect": 4 / 3,
        "flip": 0.5,
        "colour": 0.8,
        "brightness": 0.4,
        "contrast": 0.4,
        "saturation": 0.4,
        "hue": 0.1,
        "grey": 0.2,
        "invert": 0.0,
    }
    config.optimizer = {
        "name": "sgd",
        "learning_rate": 0.1,
        "reference_batch": 64,
        "momentum": 0.9,
        "weight_decay": 1e-4,
        "schedule": "cosine",
        "milestones": (0.6, 0.8),
        "decay": 0.1,
        "decay_examples": 4_000_000,
        "warmup": 0.05,
        "clip_norm": 0.0,
        "clip_each": False,
        "layer_decay": 1.0,
        "frozen_blocks": 0,
        "average_decay": 0.0,
    }
    config.eval = {
        "every": placeholder(int),
        "videos": 256,
        "clips": 10,
        "views": "whole_frame",
        "crops": placeholder(int),
        "squeeze": placeholder(bool),
        "paper_crops": 1,
        "batch_size": placeholder(int),
        "final": True,
        "thorough": False,
        "fold_count": placeholder(int),
    }
    config.loader = {"threads": 0, "processes": 0, "cache": "auto"}
    config.epochs = 100.0
    return config


def has_clip_input(config: Config) -> bool:
    """Returns whether `config.input` describes video clips, as it does in `base_config`.

    Args:
        config: A training config.
    """
    return "short_side" in config.input


def check_config(config: Config) -> None:
    """Validates the keys and values of a config that do not depend on its method.

    Args:
        config: The config to train.

    Raises:
        InputError: If `config.method` is unset, a key is misspelled, or a value is invalid.
    """
    if not callable(config.method):
        raise InputError("Set config.method to a function from (config, data) to a Method.")
    _check_keys(config)
    check_config_values(config)
    # Only training reads these keys, and a stored config may lack them.
    check_holdout_fraction(config.data.holdout_fraction)
    check_limits(config, _TRAINING_LIMITS)
    check_choice("sharding", config.sharding, ("auto", "replicated", "fsdp"))
    check_choice("loader.cache", config.loader.cache, ("auto", "device", "off"))
    if "views" in config.eval:
        check_choice("eval.views", config.eval.views, VIEW_PROTOCOL_NAMES)
        check_limits(config, {"eval.paper_crops": (0, MAX_CROP_COUNT)})


def _check_keys(config: Config) -> None:
    """Rejects unknown keys in the fixed sections, and likely typos. A recipe may add other keys."""
    defaults = base_config()
    sections = ["data", "optimizer", "eval", "loader"]
    if has_clip_input(config):
        sections += ["input", "augment"]
    for section in sections:
        for key in config[section]:
            check_choice(f"key of config.{section}", key, list(defaults[section]))
    for key in sorted({*config} - {*defaults}):
        if matches := difflib.get_close_matches(key, defaults, n=1, cutoff=_MIN_TYPO_SIMILARITY):
            raise InputError(f"The recipe sets config.{key}. Did you mean config.{matches[0]}?")


def check_config_values(config: Config) -> None:
    """Validates the values that both training and evaluation read.

    Args:
        config: A training config, or one that was restored from a run.

    Raises:
        InputError: If a value is out of range, or inconsistent with another.
    """
    if config.steps is None and config.epochs is None:
        raise InputError(
            f"The training length is unset. Set {format_config_key('steps')} or "
            f"{format_config_key('epochs')}."
        )
    check_limits(config, _COMMON_LIMITS)
    check_choice("precision", config.precision, ("auto", "bfloat16", "float32"))
    if not has_clip_input(config):
        return
    check_limits(config, _CLIP_LIMITS)
    if config.input.size > config.input.short_side:
        raise InputError(
            f"input.size ({config.input.size}) exceeds input.short_side "
            f"({config.input.short_side}), the size of the frames that it is cropped from. Set "
            f"{format_config_key('input.short_side')} to, for example, "
            f"{round(config.input.size * _SHORT_SIDE_PER_CROP_SIZE)}."
        )


def check_limits(config: Config, limits: Mapping[str, tuple[float, float]]) -> None:
    """Validates that numeric config values are in range. Values of None are not checked.

    Args:
        config: The config to check.
        limits: The inclusive (minimum, maximum) of each dotted key.

    Raises:
        InputError: If a value is out of range or not finite.
    """
    for key, (minimum, maximum) in limits.items():
        value = config[key]
        if value is not None and not (minimum <= value <= maximum and math.isfinite(value)):
            if maximum == math.inf:
                valid_range = f"at least {minimum:g}"
            else:
                valid_range = f"from {minimum:g} to {maximum:g}"
            raise InputError(f"{format_config_key(key)} must be {valid_range}, not {value}.")
