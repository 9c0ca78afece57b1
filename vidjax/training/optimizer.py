"""Builds the optimizer, and a learning rate schedule scaled to the run length and batch size."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from data_pipelines.common.errors import InputError, check_choice
from data_pipelines.common.parameter_names import format_config_key
from vidjax.configuration import Config
from vidjax.numerics.types import Params, PyTree
from vidjax.training.fine_tuning import finish_at_weight_average, scale_by_layer


def check_optimizer(config: Config) -> None:
    """Raises InputError if the optimizer's name, schedule or milestones are invalid.

    Args:
        config: The run's config.
    """
    check_choice("optimizer", config.optimizer.name, ("sgd", "adamw", "adagrad"))
    check_choice(
        "schedule", config.optimizer.schedule, ("cosine", "constant", "steps", "exponential")
    )
    if not all(0 <= fraction <= 1 for fraction in config.optimizer.milestones):
        raise InputError(
            f"{format_config_key('optimizer.milestones')} must be fractions of the run between 0 "
            f"and 1, such as 0.6,0.8. Got {','.join(map(str, config.optimizer.milestones))}."
        )


def make_schedule(config: Config, step_count: int) -> optax.Schedule:
    """Returns the learning rate schedule: a linear warmup, then the configured decay.

    The peak rate scales with the batch size for SGD, and with its square root otherwise.

    Args:
        config: Provides `optimizer` and `batch_size`.
        step_count: The total number of training steps.
    """
    optimizer_config = config.optimizer
    batch_ratio = config.batch_size / optimizer_config.reference_batch
    peak_rate = optimizer_config.learning_rate * (
        batch_ratio if optimizer_config.name == "sgd" else math.sqrt(batch_ratio)
    )
    warmup_steps = min(int(optimizer_config.warmup * step_count), step_count - 1)
    if optimizer_config.schedule == "cosine":
        decay_schedule = optax.cosine_decay_schedule(peak_rate, step_count - warmup_steps)
    elif optimizer_config.schedule == "exponential":
        period_steps = max(round(optimizer_config.decay_examples / config.batch_size), 1)
        decay_schedule = optax.exponential_decay(
            peak_rate, period_steps, optimizer_config.decay, staircase=True
        )
    else:
        milestones = optimizer_config.milestones if optimizer_config.schedule == "steps" else ()
        drop_steps = np.round(np.multiply(milestones, step_count)) - warmup_steps

        def decay_schedule(step: Any) -> Any:
            drop_count = (jnp.asarray(step)[..., None] >= drop_steps).sum(-1)
            return peak_rate * optimizer_config.decay**drop_count

    def warmup_schedule(step: Any) -> Any:
        return peak_rate * (step + 1) / (warmup_steps + 1)

    return optax.join_schedules([warmup_schedule, decay_schedule], [warmup_steps])


def make_optimizer(
    config: Config, schedule: optax.Schedule, step_count: int | None = None
) -> optax.GradientTransformation:
    """Returns the configured optimizer, with gradient clipping and weight decay.

    Args:
        config: Provides `optimizer`.
        schedule: The learning rate by step.
        step_count: The number of steps after which the weights become their average, with
            `optimizer.average_decay`. If None, they are not averaged.
    """
    optimizer_config = config.optimizer
    weight_decay = optax.add_decayed_weights(optimizer_config.weight_decay, mask=_make_decay_mask)
    make_clip = _clip_by_array_norm if optimizer_config.clip_each else optax.clip_by_global_norm
    clip = make_clip(optimizer_config.clip_norm) if optimizer_config.clip_norm else optax.identity()
    transforms = {
        "sgd": [weight_decay, optax.trace(optimizer_config.momentum)],
        "adagrad": [weight_decay, optax.scale_by_rss()],
        "adamw": [optax.scale_by_adam(b1=optimizer_config.momentum), weight_decay],
    }[optimizer_config.name]
    transforms.append(optax.scale_by_learning_rate(schedule))
    # A checkpoint stores the chain's structure, so the optional transforms come last.
    if optimizer_config.layer_decay != 1:
        transforms.append(scale_by_layer(optimizer_config.layer_decay))
    if optimizer_config.average_decay and step_count:
        transforms.append(finish_at_weight_average(optimizer_config.average_decay, step_count))
    return optax.chain(clip, *transforms)


def _clip_by_array_norm(max_norm: float) -> optax.GradientTransformation:
    """Clips each gradient array's norm separately, as the YouTube-8M starter code does."""
    return optax.stateless_with_tree_map(
        lambda gradient, _: gradient * max_norm / jnp.maximum(optax.tree.norm(gradient), max_norm)
    )


def _make_decay_mask(params: Params) -> PyTree:
    """Selects the kernels. Biases and normalization scales have no weight decay."""
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)
