"""TANet: a classifier initialized from ImageNet weights, and the backbone of the ViTTA paper.

    vidjax train --config tanet                       a demo on generated videos
    vidjax train --config tanet:small --data clips/   a size that a CPU can train
    vidjax train --config tanet --data ucf101/        the paper's size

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
    config.epochs = 50
    config.batch_size = 32
    config.model.update(backbone="tanet_50", dropout_rate=0.8)
    # At this interval, an evaluation clip spans the entire video.
    config.input.update(frames=16, interval=60.0, size=224, short_side=256)
    config.augment.update(min_area=0.4, colour=0.0, grey=0.0)
    config.augment.flip = placeholder(float)  # If unset, it is inferred from the class names.
    config.optimizer.update(learning_rate=0.001, reference_batch=32, weight_decay=5e-4)
    config.optimizer.update(schedule="steps", milestones=(0.6, 0.8), warmup=0.02, clip_norm=20)
    config.eval.clips = 1
    config.classifier = {
        "image_weights": "timm/resnet50.tv_in1k",
        "frozen": False,
        "balance": False,
        "smoothing": 0.0,
        "jitter": 0.1,
        "mixup": 0.0,
    }
    return vidjax.apply_variants(config, variants, small=small)


def small(config: vidjax.Config) -> None:
    """Scales the recipe down for a CPU, and uses frame differences as input.

    On RGB, a network memorizes a few hundred videos by their scenes. Differences keep only motion.

    Args:
        config: The config to modify in place.
    """
    config.steps = 600
    config.batch_size = 12
    config.checkpoint_every = 200
    config.model.update(backbone="tanet_18", dropout_rate=0.3)
    config.input.update(frames=8, interval=0.24, size=64, short_side=72, modality="diff")
    config.augment.update(min_area=0.4, colour=0.8, invert=0.5)
    config.optimizer.update(name="adamw", learning_rate=1e-3, reference_batch=12, weight_decay=0.05)
    config.optimizer.update(schedule="cosine", warmup=0.05)
    config.eval.update(clips=2, every=0)
    config.classifier.update(image_weights="timm/resnet18.a1_in1k", smoothing=0.1, jitter=0.3)


def demo(config: vidjax.Config) -> None:
    """Selects a narrow network without pre-trained weights, so that the demo downloads nothing.

    Args:
        config: The config to modify in place.
    """
    small(config)
    vidjax.demo_size(config)
    config.model.width = 16
    config.classifier.image_weights = ""
