"""Fine-tuning: trains a classifier on labeled videos, from a pre-trained run or from scratch.

    vidjax train --config finetune   a demo on generated videos
    vidjax train --config finetune:small --data clips/ --init runs/transrank-small
    vidjax train --config finetune --data ucf101/ --init runs/transrank

docs/reference/config.md describes the config keys. docs/benchmarks/accuracy.md has the results.
"""

from ml_collections.config_dict import placeholder

import vidjax
from vidjax.methods import classifier


def get_config(variants: str = "") -> vidjax.Config:
    """Returns the recipe's config.

    Args:
        variants: Comma-separated variants to apply in order: small, transrank, dsm.
    """
    config = vidjax.base_config()
    config.method = classifier.make_method
    config.demo = demo
    config.epochs = 150
    config.batch_size = 32
    config.model.dropout_rate = 0.5
    config.augment.update(min_area=0.3, grey=0.0)
    config.augment.flip = placeholder(float)  # If unset, it is inferred from the class names.
    config.optimizer.update(learning_rate=0.01, reference_batch=32, weight_decay=5e-4, clip_norm=40)
    config.optimizer.update(schedule="steps", milestones=(0.4, 0.8), warmup=0.0)
    config.classifier = {
        "frozen": False,
        "balance": False,
        "smoothing": 0.0,
        "jitter": 0.0,
        "mixup": 0.0,
    }
    return vidjax.apply_variants(config, variants, small=small, transrank=transrank, dsm=dsm)


def small(config: vidjax.Config) -> None:
    """Scales the recipe down so that it trains on a CPU.

    Args:
        config: The config to modify in place.
    """
    vidjax.small_size(config)
    config.steps = 2400
    config.augment.update(min_area=0.25, max_aspect=1.5, invert=0.5)
    config.optimizer.update(learning_rate=3e-3, weight_decay=0.1)
    config.model.dropout_rate = 0.2
    config.classifier.update(smoothing=0.1, jitter=0.3, mixup=0.4)


def demo(config: vidjax.Config) -> None:
    """Scales the recipe down for the demo on generated videos.

    Args:
        config: The config to modify in place.
    """
    small(config)
    vidjax.demo_size(config)


def transrank(config: vidjax.Config) -> None:
    """Applies TransRank's protocol, as far as it is known: a high learning rate for 100 epochs.

    Args:
        config: The config to modify in place.
    """
    config.epochs = 100
    config.batch_size = 64
    config.optimizer.update(name="sgd", learning_rate=0.16, reference_batch=64, weight_decay=1e-4)
    config.optimizer.update(schedule="cosine", warmup=0.05)


def dsm(config: vidjax.Config) -> None:
    """Applies the protocol of DSM's released code: 64-frame clips at 224 pixels.

    The clip size overrides that of the pre-trained run.

    Args:
        config: The config to modify in place.
    """
    config.epochs = 45
    config.batch_size = 4
    config.input.update(frames=64, interval=0.04, size=224, short_side=256)
    config.pinned = ("input.frames", "input.interval", "input.size", "input.short_side")
    config.optimizer.update(learning_rate=0.001, reference_batch=4, weight_decay=1e-8, clip_norm=0)
    config.optimizer.update(name="sgd", schedule="steps", warmup=0.0)
    config.optimizer.update(
        decay=0.3, milestones=tuple(epoch / 45 for epoch in (10, 20, 25, 30, 35, 40))
    )
    config.eval.paper_crops = 3
