"""SimSiam: self-supervised pre-training that predicts one clip's projection from another's.

    vidjax train --config simsiam                       a demo on generated videos
    vidjax train --config simsiam:small --data clips/   a size that a CPU can train
    vidjax train --config simsiam --data ucf101/        the full size

docs/reference/config.md describes the config keys. docs/benchmarks/accuracy.md has the results.
"""

import vidjax
from vidjax.methods import simsiam


def get_config(variants: str = "") -> vidjax.Config:
    """Returns the recipe's config.

    Args:
        variants: Comma-separated variants to apply in order: small.
    """
    config = vidjax.base_config()
    config.method = simsiam.make_method
    config.demo = demo
    config.epochs = 200
    config.augment.min_area = 0.2
    config.optimizer.update(learning_rate=0.05, reference_batch=256)
    config.simsiam = {"dimensions": 2048, "hidden": 512}
    return vidjax.apply_variants(config, variants, small=small)


def small(config: vidjax.Config) -> None:
    """Scales the recipe down so that it trains on a CPU.

    Args:
        config: The config to modify in place.
    """
    vidjax.small_size(config)
    config.steps = 800
    config.simsiam.update(dimensions=256, hidden=64)


def demo(config: vidjax.Config) -> None:
    """Scales the recipe down for the demo on generated videos.

    Args:
        config: The config to modify in place.
    """
    small(config)
    vidjax.demo_size(config)
