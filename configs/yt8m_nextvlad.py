"""YouTube-8M: NeXtVLAD with context gating, with the hyperparameters of its paper.

    vidjax train --config yt8m_nextvlad                        a demo on generated features
    vidjax train --config yt8m_nextvlad:small --data shards/   a size that a CPU can train
    vidjax train --config yt8m_nextvlad --data yt8m/frame/     the full size

docs/reference/config.md describes the config keys. docs/benchmarks/accuracy.md has the results.
"""

import vidjax
from vidjax.configuration import features
from vidjax.methods import youtube8m


def get_config(variants: str = "") -> vidjax.Config:
    """Returns the recipe's config.

    Args:
        variants: Comma-separated variants to apply in order: small, segments.
    """
    config = features.feature_config()
    config.method = youtube8m.make_method
    config.demo = small
    config.batch_size = 160
    config.model.update(backbone="nextvlad", width=128, groups=8, hidden=2048)
    config.model.update(normalise="unwhiten", dropout_rate=0.5)
    config.input.update(sampling="all", frames=300)
    config.classifier.l2 = 1e-5
    config.optimizer.update(learning_rate=2e-4, reference_batch=160)
    config.optimizer.update(decay=0.8, decay_examples=2_000_000)
    return vidjax.apply_variants(config, variants, small=small, segments=features.on_segments)


def small(config: vidjax.Config) -> None:
    """Scales the recipe down so that it trains on a CPU.

    Args:
        config: The config to modify in place.
    """
    features.small_settings(config)
    config.model.update(width=16, groups=4, hidden=256)
    config.input.update(sampling="sample", frames=8)
