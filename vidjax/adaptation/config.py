"""The adaptation config, and each method's overrides of it. See docs/reference/config.md."""

from collections.abc import Mapping
from typing import Any

from ml_collections.config_dict import placeholder

from data_pipelines.common.errors import InputError, check_choice
from data_pipelines.common.parameter_names import format_config_key, format_parameter
from vidjax.adaptation.corruptions import CORRUPTION_STRENGTHS
from vidjax.configuration import Config, apply_override, check_limits, format_config_value

SAMPLING_STRATEGIES = ("even", "dense", "dense_random", "uniform", "uniform_random", "random")
_OFFICIAL_OVERRIDES = {
    "gate": False,
    "guard": False,
    "match": False,
    "crop": True,
    "dropout": True,
    "optimizer": "sgd",
}
METHOD_OVERRIDES: dict[str, dict[str, Any]] = {
    "vitta": {},
    "official": _OFFICIAL_OVERRIDES
    | {"learning_rate": 5e-5, "consistency": 0.1, "zero_start": True},
    "official_swin": _OFFICIAL_OVERRIDES
    | {"learning_rate": 1e-5, "alpha": 0.05, "consistency": 0.05, "zero_start": True},
    "norm": {},
    "tent": {"learning_rate": 1e-5, "trains": "norms"},
    "dua": {},
    "shot": {"learning_rate": 5e-5, "optimizer": "sgd"},
    "t3a": {},
}
_METHODS_WITH_VIEWS = ("norm", "tent", "dua", "shot")
_LIMITS = {
    "seed": (0, 2**31 - 1),
    "batch_size": (1, 1024),
    "updates": (1, 1000),
    "views": (1, 64),
    "stages": (1, 9),
    "learning_rate": (0, 10),
    "alpha": (1e-4, 1),
    "alignment": (0, 1e6),
    "consistency": (0, 1e6),
    "memory": (1, 10**9),
    "dua_videos": (1, 10**9),
    "supports": (1, 10**4),
    "stream.severity": (1, 5),
    "stream.switch": (0, 10**9),
    "stream.videos": (1, 10**8),
}
_CHOICES = {
    "sampling": SAMPLING_STRATEGIES,
    "statistics": ("stored", "running"),
    "optimizer": ("adam", "sgd"),
    "trains": ("all", "norms"),
    "stream.order": ("shuffled", "class", "name"),
}


def make_adaptation_config(
    method: str = "vitta", settings: Mapping[str, Any] | None = None
) -> Config:
    """Returns the validated config of an adaptation method.

    Args:
        method: A key of `METHOD_OVERRIDES`, in any case.
        settings: Overrides by dotted key, as Python values or command-line strings.

    Raises:
        InputError: If the method, a key or a value is invalid.
    """
    method = method.strip().lower()
    check_choice("method", method, METHOD_OVERRIDES)
    config = Config()
    config.recipe = f"adapt:{method}"
    config.update(seed=0, batch_size=1, episodic=False, updates=1)
    config.update(views=2, sampling="even", crop=False, dropout=False)
    config.update(statistics="stored", gate=True, guard=True, match=True, memory=200)
    config.update(stages=2, alpha=0.1, zero_start=False, alignment=1.0, consistency=1.0)
    config.update(optimizer="adam", learning_rate=0.0, trains="all")
    config.update(dua_videos=38, supports=20)
    config.stream = {"severity": 5, "order": "shuffled", "switch": 0}
    config.stream.update(corruption="none", videos=placeholder(int))
    config.update(METHOD_OVERRIDES[method])
    config.lock()
    for key, value in (settings or {}).items():
        apply_override(config, key, format_config_value(value))
    check_adaptation_config(config)
    return config


def get_method_name(config: Config) -> str:
    """Returns the method's name, such as "vitta".

    Args:
        config: An adaptation config.
    """
    return config.recipe.partition(":")[2]


def get_view_count(config: Config) -> int:
    """Returns the number of extra views per video: 0 if the method adapts on the test clips.

    Args:
        config: An adaptation config.
    """
    uses_views = config.learning_rate or get_method_name(config) in _METHODS_WITH_VIEWS
    return config.views if uses_views else 0


def is_guarded(config: Config) -> bool:
    """Returns whether predictions are adapted only while a shift's videos span the source classes.

    Args:
        config: An adaptation config. The test needs moment matching and a shift's history, and
            `gate=False` requests that every prediction is adapted.
    """
    return bool(config.guard and config.gate and config.match and not config.episodic)


def check_adaptation_config(config: Config) -> None:
    """Raises InputError if a value is out of range or conflicts with another.

    Args:
        config: An adaptation config.
    """
    check_limits(config, _LIMITS)
    for key, choices in _CHOICES.items():
        check_choice(key.rpartition(".")[2], config[key], choices)
    for name in list_corruptions(config):
        check_choice("corruption", name, [*CORRUPTION_STRENGTHS, "none", "random", "all"])
    if config.updates > 1 and not config.episodic:
        raise InputError(
            f"{format_config_key('updates', config.updates)} requires "
            f"{format_config_key('episodic')}: online adaptation makes one update per batch."
        )
    if config.stream.switch and list_corruptions(config) == ["none"]:
        raise InputError(
            f"{format_config_key('stream.switch', flag='switch')} turns a corruption on and off. "
            f"Specify one with {format_parameter('corruption')}."
        )


def list_corruptions(config: Config) -> list[str]:
    """Returns the distinct corruptions to evaluate, one per stream, with "all" expanded.

    Args:
        config: An adaptation config.
    """
    corruptions: list[str] = []
    for name in map(str.strip, config.stream.corruption.lower().split(",")):
        corruptions.extend(CORRUPTION_STRENGTHS if name == "all" else [name])
    return list(dict.fromkeys(corruptions))
