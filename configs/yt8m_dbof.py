"""YouTube-8M: Deep Bag of Frames, which projects each frame, pools over time and classifies.

    vidjax train --config yt8m_dbof                        a demo on generated features
    vidjax train --config yt8m_dbof:small --data shards/   a size that a CPU can train
    vidjax train --config yt8m_dbof --data yt8m/frame/     the full size

docs/reference/config.md describes the config keys. docs/benchmarks/accuracy.md has the results.
"""

import vidjax
from vidjax.configuration import features
from vidjax.methods import youtube8m


def get_config(variants: str = "") -> vidjax.Config:
    """Returns the recipe's config.

    Args:
        variants: Comma-separated variants to apply in order: small, starter, paper, segments.
    """
    config = features.feature_config()
    config.method = youtube8m.make_method
    config.demo = small
    config.model.update(backbone="dbof", width=8192, hidden=1024)
    config.input.update(sampling="sample", frames=30)
    starter(config)
    return vidjax.apply_variants(
        config, variants, small=small, starter=starter, paper=paper, segments=features.on_segments
    )


def starter(config: vidjax.Config) -> None:
    """Applies the default: the starter code's settings, with its activation before 2019.

    Args:
        config: The config to modify in place.
    """
    features.starter_settings(config)
    config.model.activation = "relu6"
    config.classifier.experts = 2


def paper(config: vidjax.Config) -> None:
    """Applies the paper's settings: ReLU, AdaGrad and a linear head.

    Args:
        config: The config to modify in place.
    """
    features.paper_settings(config)
    config.model.activation = "relu"
    config.classifier.experts = 0
    config.optimizer.update(learning_rate=0.1, weight_decay=5e-4)


def small(config: vidjax.Config) -> None:
    """Scales the recipe down so that it trains on a CPU.

    Args:
        config: The config to modify in place.
    """
    features.small_settings(config)
    config.model.update(width=1024, hidden=256)
    config.input.frames = 8
    config.classifier.experts = 0
