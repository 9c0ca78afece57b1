"""DSM: self-supervised pre-training with scene-warped positives and motion-altered negatives.

    vidjax train --config dsm                       a demo on generated videos
    vidjax train --config dsm:small --data clips/   a size that a CPU can train
    vidjax train --config dsm --data ucf101/        the full size

docs/reference/config.md describes the config keys. docs/benchmarks/accuracy.md has the results.
"""

import vidjax
from vidjax.methods import dsm


def get_config(variants: str = "") -> vidjax.Config:
    """Returns the recipe's config.

    Args:
        variants: Comma-separated variants to apply in order: small, triplet, i3d.
    """
    config = vidjax.base_config()
    config.method = dsm.make_method
    config.demo = demo
    config.epochs = 200
    config.batch_size = 128
    config.input.interval = 0.16
    config.augment.update(min_area=0.5, flip=0.0, colour=1.0, grey=0.0)
    config.augment.update(brightness=0.5, contrast=0.5, saturation=0.25, hue=0.5)
    config.optimizer.update(learning_rate=0.003, reference_batch=128, weight_decay=5e-4)
    config.optimizer.update(schedule="steps", milestones=(0.5, 2 / 3, 5 / 6), warmup=0.0)
    config.contrast = {
        "temperature": 0.07,
        "momentum": 0.999,
        "queue": 16384,
        "dimensions": 128,
        "hidden": 0,
    }
    config.dsm = {
        "loss": "contrastive",
        "margin": 0.5,
        "warp": True,
        "warp_strength": 0.05,
        "shift": True,
        "min_shift": 0.08,
        "max_shift": 0.8,
        "flow": True,
        "max_flow_factor": 5.0,
    }
    return vidjax.apply_variants(config, variants, small=small, triplet=triplet, i3d=i3d)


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


def triplet(config: vidjax.Config) -> None:
    """Selects the paper's "DSM (Triplet)", which has one encoder and no queue.

    Args:
        config: The config to modify in place.
    """
    config.dsm.loss = "triplet"


def i3d(config: vidjax.Config) -> None:
    """Selects the backbone and input size of the paper's main table.

    Args:
        config: The config to modify in place.
    """
    config.model.backbone = "i3d"
    config.input.update(size=224, short_side=256)
    config.pinned = ("model.backbone", "input.size", "input.short_side")
