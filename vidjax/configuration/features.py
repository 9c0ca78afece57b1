"""The base config and presets of the YouTube-8M recipes. See docs/reference/config.md."""

from ml_collections.config_dict import placeholder

from vidjax.configuration.config import Config
from vidjax.configuration.defaults import base_config


def feature_config() -> Config:
    """Returns the base config of feature recipes: a logistic model with `starter_settings`."""
    config = base_config()
    del config.augment, config.input, config.model
    del config.eval.clips, config.eval.views, config.eval.crops, config.eval.paper_crops
    del config.eval.squeeze
    config.checkpoint_every = 2000
    config.eval.videos = 2048
    config.shards = {name: placeholder(str) for name in ("train", "eval", "vocabulary", "pca")}
    config.input = {"sampling": "mean", "frames": 300, "audio": True}
    config.model = {
        "backbone": "mean",
        "normalise": "l2",
        "width": 1024,
        "hidden": 1024,
        "layers": 2,
        "groups": 8,
        "activation": "relu",
        "pooling": "max",
        "every_step": False,
        "dropout_rate": 0.0,
        "noise": 0.0,
    }
    config.classifier = {
        "loss": "logistic",
        "experts": 0,
        "learn_absent_gate": False,
        "l2": 0.0,
        "priors": False,
        "segments": False,
    }
    starter_settings(config)
    return config


def starter_settings(config: Config) -> None:
    """Applies the hyperparameters that the official starter code uses for all its models.

    Args:
        config: The config to modify in place.
    """
    _reset_hyperparameters(config, epochs=5, batch_size=1024)
    config.classifier.update(l2=1e-8, learn_absent_gate=True)
    config.optimizer.update(name="adamw", learning_rate=0.01, clip_norm=1.0, clip_each=True)
    config.optimizer.update(schedule="exponential", decay=0.95, decay_examples=4_000_000)


def paper_settings(config: Config) -> None:
    """Applies AdaGrad with the learning rate and batch size of the paper's mixture of experts.

    Args:
        config: The config to modify in place.
    """
    _reset_hyperparameters(config, epochs=5, batch_size=32)
    config.optimizer.update(name="adagrad", learning_rate=1.0, schedule="constant")


def tuned_settings(config: Config) -> None:
    """Applies vidjax's video-level settings: class priors, standardized inputs and input noise.

    Adam's step size is the same for a class with two videos as for one with thousands, which harms
    the calibration that GAP rewards. AdaGrad's step size shrinks as a class's gradients accumulate,
    so it also decays without a schedule on a large dataset.

    Args:
        config: The config to modify in place.
    """
    _reset_hyperparameters(config, epochs=10, batch_size=256)
    config.fewest_steps = 100
    config.model.update(normalise="standard", noise=1.0)
    config.classifier.priors = True
    config.optimizer.update(name="adagrad", learning_rate=0.25, schedule="cosine", warmup=0.05)


def small_settings(config: Config) -> None:
    """Applies frame-level settings for a CPU, and for thousands of videos rather than millions.

    Args:
        config: The config to modify in place.
    """
    _reset_hyperparameters(config, epochs=10, batch_size=64)
    config.fewest_steps = 300
    config.model.update(normalise="unwhiten", dropout_rate=0.5)
    config.classifier.priors = True
    config.optimizer.update(name="adamw", learning_rate=2e-3, weight_decay=0.05)
    config.optimizer.update(schedule="cosine", warmup=0.05)


def on_statistics(config: Config) -> None:
    """Selects the paper's whitened per-video statistics: mean, standard deviation and top 5 values.

    The statistics are computed from frame-level records.

    Args:
        config: The config to modify in place.
    """
    config.model.backbone = "statistics"
    config.input.sampling = "all"


def on_segments(config: Config) -> None:
    """Selects fine-tuning on rated five-second segments, intended to start from an `init` run.

    Args:
        config: The config to modify in place.
    """
    config.classifier.segments = True
    config.update(epochs=2, batch_size=128)
    config.optimizer.update(name="adamw", learning_rate=2e-4, reference_batch=128)
    config.optimizer.update(schedule="cosine", warmup=0.05)
    if config.classifier.loss == "softmax":
        config.classifier.loss = "logistic"


def _reset_hyperparameters(config: Config, epochs: float, batch_size: int) -> None:
    """Resets the keys that the `*_settings` functions change, so that the last one applied wins."""
    config.update(epochs=epochs, batch_size=batch_size, fewest_steps=1)
    config.model.update(normalise="l2", dropout_rate=0.0, noise=0.0)
    config.classifier.update(l2=0.0, learn_absent_gate=False, priors=False)
    config.optimizer.update(reference_batch=batch_size, weight_decay=0.0, warmup=0.0)
    config.optimizer.update(clip_norm=0.0, clip_each=False)
