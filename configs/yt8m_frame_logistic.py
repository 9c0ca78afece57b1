"""YouTube-8M: a logistic classifier on single frames, whose probabilities are averaged.

    vidjax train --config yt8m_frame_logistic                        a demo on generated features
    vidjax train --config yt8m_frame_logistic:small --data shards/   a size that a CPU can train
    vidjax train --config yt8m_frame_logistic --data yt8m/frame/     the full size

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
    paper(config)
    return vidjax.apply_variants(
        config, variants, small=small, starter=starter, paper=paper, segments=features.on_segments
    )


def paper(config: vidjax.Config) -> None:
    """Applies the default: trains on 20 random frames per video, and evaluates on all frames.

    Args:
        config: The config to modify in place.
    """
    features.paper_settings(config)
    config.model.backbone = "frames"
    config.input.update(sampling="random", frames=20)


def starter(config: vidjax.Config) -> None:
    """Applies the starter code's settings, which average features instead of probabilities.

    Args:
        config: The config to modify in place.
    """
    features.starter_settings(config)
    config.model.backbone = "mean"
    config.input.update(sampling="all", frames=300)


def small(config: vidjax.Config) -> None:
    """Scales the recipe down so that it trains on a CPU.

    Args:
        config: The config to modify in place.
    """
    features.small_settings(config)
    config.input.update(sampling="random", frames=8)
