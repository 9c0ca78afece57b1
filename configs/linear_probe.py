"""Linear probe: trains a classifier on a frozen backbone, pre-trained or randomly initialized.

    vidjax train --config linear_probe   a demo on generated videos
    vidjax train --config linear_probe:small --data clips/ --init runs/transrank-small
    vidjax train --config linear_probe --data ucf101/ --init runs/transrank

docs/reference/config.md describes the config keys. docs/benchmarks/accuracy.md has the results.
"""

from ml_collections.config_dict import placeholder

import vidjax
from vidjax.methods import classifier


def get_config(variants: str = "") -> vidjax.Config:
    """Returns the recipe's config.

    Args:
        variants: Comma-separated variants to apply in order: small.
    """
    config = vidjax.base_config()
    config.method = classifier.make_method
    config.demo = demo
    config.epochs = 100
    config.augment.update(min_area=0.3, grey=0.0)
    config.augment.flip = placeholder(float)  # If unset, it is inferred from the class names.
    config.optimizer.update(learning_rate=0.1, weight_decay=1e-3)
    config.optimizer.update(schedule="steps", milestones=(0.6, 0.8), warmup=0.0)
    config.classifier = {
        "frozen": True,
        "balance": False,
        "smoothing": 0.0,
        "jitter": 0.0,
        "mixup": 0.0,
    }
    return vidjax.apply_variants(config, variants, small=small)


def small(config: vidjax.Config) -> None:
    """Scales the recipe down so that it trains on a CPU.

    Args:
        config: The config to modify in place.
    """
    vidjax.small_size(config)
    config.steps = 600
    config.optimizer.learning_rate = 1e-2


def demo(config: vidjax.Config) -> None:
    """Scales the recipe down for the demo on generated videos.

    Args:
        config: The config to modify in place.
    """
    small(config)
    vidjax.demo_size(config)
