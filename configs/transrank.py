"""TransRank: self-supervised pre-training of a 3D ResNet by ranking clip transformations.

    vidjax train --config transrank                       a demo on generated videos
    vidjax train --config transrank:small --data clips/   a size that a CPU can train
    vidjax train --config transrank --data ucf101/        the paper's size, for accelerators

docs/reference/config.md describes the config keys. docs/benchmarks/accuracy.md has the results.
"""

import vidjax
from vidjax.methods import transrank


def get_config(variants: str = "") -> vidjax.Config:
    """Returns the recipe's config.

    Args:
        variants: Comma-separated variants to apply in order: small, transcls.
    """
    config = vidjax.base_config()
    config.method = transrank.make_method
    config.demo = demo
    config.epochs = 200
    config.transrank = {
        "transforms": ("1x", "2x", "rev"),
        "jitter": 0.2,
        "temporal": "rank",
        "rotation": "direct",
        "aspect": "off",
        "spatial_weight": 0.5,
        "margin": 0.5,
        "head": "mlp",
        "hidden": 512,
    }
    return vidjax.apply_variants(config, variants, small=small, transcls=transcls)


def small(config: vidjax.Config) -> None:
    """Scales the recipe down so that it trains on a CPU.

    Args:
        config: The config to modify in place.
    """
    vidjax.small_size(config)
    config.steps = 800
    config.transrank.hidden = 256


def demo(config: vidjax.Config) -> None:
    """Scales the recipe down for the demo, and disables the rotation task.

    The generated videos have no upright orientation, except for the direction of gravity.

    Args:
        config: The config to modify in place.
    """
    small(config)
    vidjax.demo_size(config)
    config.transrank.rotation = "off"


def transcls(config: vidjax.Config) -> None:
    """Selects the paper's baseline, which classifies each clip's transformation independently.

    Args:
        config: The config to modify in place.
    """
    config.transrank.temporal = "direct"
