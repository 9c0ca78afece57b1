"""The training defaults for a pre-trained transformer, which a ResNet's rates would erase."""

from typing import Any

from vidjax.configuration.config import Config

_FINE_TUNING_DEFAULTS = {
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 1e-4,
    "optimizer.reference_batch": 32,
    "optimizer.weight_decay": 0.05,
    "optimizer.schedule": "cosine",
    "optimizer.warmup": 0.1,
    "optimizer.clip_norm": 1.0,
    "optimizer.layer_decay": 0.75,
    "optimizer.average_decay": 0.999,
    "model.dropout_rate": 0.0,
}
_CLASSIFIER_LENGTH_DEFAULTS = {"epochs": 15.0, "fewest_steps": 200}
_LENGTH_KEYS = frozenset(("steps", "epochs", "fewest_steps"))


def apply_transformer_defaults(config: Config, depth: int, explicit_keys: set[str]) -> None:
    """Replaces a recipe's optimizer, and a classifier's length, except in a linear probe.

    Args:
        config: The config to update in place.
        depth: The backbone's number of blocks, half of which are frozen.
        explicit_keys: The dotted keys that the user has set, which keep their values.
    """
    is_classifier = "classifier" in config
    if is_classifier and config.classifier.get("frozen"):
        return
    defaults: dict[str, Any] = {
        **_FINE_TUNING_DEFAULTS,
        "optimizer.frozen_blocks": depth // 2,
    }
    if is_classifier and _LENGTH_KEYS.isdisjoint(explicit_keys):
        defaults |= _CLASSIFIER_LENGTH_DEFAULTS
    for key, value in defaults.items():
        if key not in explicit_keys:
            config[key] = value
