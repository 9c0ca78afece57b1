"""SpeedNet: self-supervised pre-training that classifies clips as normal or sped up.

    vidjax train --config speednet                       a demo on generated videos
    vidjax train --config speednet:small --data clips/   a size that a CPU can train
    vidjax train --config speednet --data ucf101/        the full size

docs/reference/config.md describes the config keys. docs/benchmarks/accuracy.md has the results.
"""

import vidjax
from vidjax.methods import speednet


def get_config(variants: str = "") -> vidjax.Config:
    """Returns the recipe's config.

    Args:
        variants: Comma-separated variants to apply in order: small.
    """
    config = vidjax.base_config()
    config.method = speednet.make_method
    config.demo = demo
    config.epochs = 200
    config.speednet = {"jitter": 0.2}
    return vidjax.apply_variants(config, variants, small=small)


def small(config: vidjax.Config) -> None:
    """Scales the recipe down so that it trains on a CPU.

    Args:
        config: The config to modify in place.
    """
    vidjax.small_size(config)
    config.steps = 800


def demo(config: vidjax.Config) -> None:
    """Scales the recipe down for the demo on generated videos.

    Args:
        config: The config to modify in place.
    """
    small(config)
    vidjax.demo_size(config)
