"""Size presets of the video recipes, shared so that their runs can initialize one another."""

from vidjax.configuration.config import Config


def small_size(config: Config) -> None:
    """Reduces a video recipe's model, clips and batch size so that a CPU can train it.

    It also selects frame differences and AdamW, which learn in hundreds of steps where RGB and SGD
    need more. The recipes share this preset, so their `small` runs are comparable.

    Args:
        config: The config to update in place.
    """
    config.batch_size = 16
    config.checkpoint_every = 200
    config.pinned = tuple(key for key in config.pinned if key == "model.backbone")
    config.model.update(stem="pooled", width=16)
    config.input.update(frames=8, interval=0.12, size=48, short_side=56, modality="diff")
    config.augment.min_area = 0.5
    config.optimizer.update(name="adamw", learning_rate=2e-3, reference_batch=16, weight_decay=0.05)
    config.optimizer.update(schedule="cosine", warmup=0.05)
    config.eval.videos = 64


def demo_size(config: Config) -> None:
    """Reduces the clips and step count for the generated demo videos, which are small and easy.

    Args:
        config: The config to update in place, after `small_size` has been applied.
    """
    config.steps = 200
    config.input.update(interval=0.08, size=40, short_side=48)
    config.eval.clips = 4
