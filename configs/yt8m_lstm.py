"""YouTube-8M: a two-layer LSTM over frame features.

    vidjax train --config yt8m_lstm                        a demo on generated features
    vidjax train --config yt8m_lstm:small --data shards/   a size that a CPU can train
    vidjax train --config yt8m_lstm --data yt8m/frame/     the full size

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
    config.model.update(backbone="lstm", width=1024, layers=2)
    starter(config)
    return vidjax.apply_variants(
        config, variants, small=small, starter=starter, paper=paper, segments=features.on_segments
    )


def starter(config: vidjax.Config) -> None:
    """Applies the default: a mixture of experts on the last output of up to 300 steps.

    Args:
        config: The config to modify in place.
    """
    features.starter_settings(config)
    config.optimizer.learning_rate = 1e-3
    config.model.every_step = False
    config.input.update(sampling="all", frames=300)
    config.classifier.update(experts=2, loss="logistic")


def paper(config: vidjax.Config) -> None:
    """Applies the paper's settings: a softmax at each of 60 steps, with later steps weighted more.

    The learning rate is that of the paper's DBoF.

    Args:
        config: The config to modify in place.
    """
    features.paper_settings(config)
    config.optimizer.learning_rate = 0.1
    config.model.every_step = True
    config.input.update(sampling="run", frames=60)
    config.classifier.update(experts=0, loss="softmax")


def small(config: vidjax.Config) -> None:
    """Scales the recipe down so that it trains on a CPU.

    Args:
        config: The config to modify in place.
    """
    features.small_settings(config)
    config.model.update(width=128, every_step=True)
    config.input.update(sampling="run", frames=20)
    config.classifier.experts = 0
