"""Run configs: defaults, recipes and their variants, command-line overrides, and sweep files."""

from vidjax.configuration.config import Config
from vidjax.configuration.defaults import base_config, check_config, check_limits, has_clip_input
from vidjax.configuration.overrides import apply_override, format_config_value
from vidjax.configuration.recipes import apply_variants, load_config, make_demo_config
from vidjax.configuration.size_presets import demo_size, small_size

__all__ = [
    "Config",
    "apply_override",
    "apply_variants",
    "base_config",
    "check_config",
    "check_limits",
    "demo_size",
    "format_config_value",
    "has_clip_input",
    "load_config",
    "make_demo_config",
    "small_size",
]
