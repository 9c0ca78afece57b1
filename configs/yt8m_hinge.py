"""YouTube-8M: a linear classifier for each class with the hinge loss, on a video's mean feature.

    vidjax train --config yt8m_hinge                        a demo on generated features
    vidjax train --config yt8m_hinge:small --data shards/   a size that a CPU can train
    vidjax train --config yt8m_hinge --data yt8m/video/     the full size

docs/reference/config.md describes the config keys. docs/benchmarks/accuracy.md has the results.
"""

import vidjax
from vidjax.configuration import features
from vidjax.methods import youtube8m


def get_config(variants: str = "") -> vidjax.Config:
    """Returns the recipe's config.

    Args:
        variants: Comma-separated variants to apply in order: small, starter, paper,
            statistics, segments.
    """
    config = features.feature_config()
    config.method = youtube8m.make_method
    config.demo = small
    features.tuned_settings(config)
    config.classifier.loss = "hinge"
    config.optimizer.learning_rate = 0.1
    return vidjax.apply_variants(
        config,
        variants,
        small=small,
        starter=features.starter_settings,
        paper=features.paper_settings,
        statistics=features.on_statistics,
        segments=features.on_segments,
    )


def small(config: vidjax.Config) -> None:
    """Uses smaller batches, for a few hundred videos. The full model already suits a CPU.

    Args:
        config: The config to modify in place.
    """
    config.batch_size = 64
