"""MoCo: self-supervised pre-training that contrasts clips of one video with those of others.

    vidjax train --config moco                       a demo on generated videos
    vidjax train --config moco:small --data clips/   a size that a CPU can train
    vidjax train --config moco --data ucf101/        the full size

docs/reference/config.md describes the config keys. docs/benchmarks/accuracy.md has the results.
"""

import vidjax
from vidjax.methods import moco


def get_config(variants: str = "") -> vidjax.Config:
    """Returns the recipe's config.

    Args:
        variants: Comma-separated variants to apply in order: small.
    """
    config = vidjax.base_config()
    config.method = moco.make_method
    config.demo = demo
    config.epochs = 300
    config.augment.min_area = 0.2
    config.optimizer.update(name="adamw", learning_rate=1e-3, weight_decay=0.01)
    config.contrast = {
        "temperature": 0.07,
        "momentum": 0.999,
        "queue": 16384,
        "dimensions": 128,
        "hidden": 512,
    }
    return vidjax.apply_variants(config, variants, small=small)


def small(config: vidjax.Config) -> None:
    """Scales the recipe down so that it trains on a CPU.

    Args:
        config: The config to modify in place.
    """
    vidjax.small_size(config)
    config.steps = 800
    config.contrast.update(momentum=0.99, temperature=0.2)


def demo(config: vidjax.Config) -> None:
    """Scales the recipe down for the demo on generated videos.

    Args:
        config: The config to modify in place.
    """
    small(config)
    vidjax.demo_size(config)
