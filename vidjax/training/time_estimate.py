"""Estimates the duration of a training run on a CPU, before its first step."""

import timeit

import jax
import jax.numpy as jnp

from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_config_key
from vidjax.models.layers.conv import conv3d
from vidjax.runtime import backend

_LONG_RUN_SECONDS = 30 * 60
_SLOW_STEP_SECONDS = 2
_SMALL_STEP_FLOPS = 1e11
_SMALL_RUN_FLOPS = 1e13
_FALLBACK_CONVOLUTION_FLOPS = 1e11
"""The benchmark's assumed FLOP count if XLA has no cost analysis."""


def log_time_estimate(
    recipe: str, step_count: int, *, step_flops: float, evaluation_flops: float
) -> None:
    """Logs the estimated duration unless the run is short, with advice if it is slow.

    Args:
        recipe: The recipe's name and variants, such as "transrank:small".
        step_count: The number of remaining steps.
        step_flops: The FLOP count of one training step.
        evaluation_flops: The FLOP count of all remaining evaluations.
    """
    total_flops = step_count * step_flops + evaluation_flops
    if step_flops < _SMALL_STEP_FLOPS and total_flops < _SMALL_RUN_FLOPS:
        return
    flops_per_second = _measure_flops_per_second()
    step_seconds = step_flops / flops_per_second
    evaluation_seconds = evaluation_flops / flops_per_second
    training_seconds = step_count * step_seconds
    total_seconds = training_seconds + evaluation_seconds
    message = (
        f"On this CPU the run would take roughly {format_duration(total_seconds)}: "
        f"{step_count:,} steps of {step_seconds:.1f} s, and "
        f"{format_duration(evaluation_seconds)} of evaluation."
    )
    if evaluation_seconds > max(training_seconds, _LONG_RUN_SECONDS):
        message += f" {format_config_key('eval.final', False)} skips the evaluation."
    recipe_name, _, variants = recipe.partition(":")
    is_slow = total_seconds > _LONG_RUN_SECONDS or step_seconds > _SLOW_STEP_SECONDS
    if is_slow and "small" not in variants.split(","):
        log.warning("%s For a size that a CPU can train, use %s:small.", message, recipe_name)
    else:
        log.info(message)


def format_duration(seconds: float) -> str:
    """Formats a duration in the largest unit that it spans at least twice, such as "3 hours".

    Args:
        seconds: The duration.
    """
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} s"


def _measure_flops_per_second() -> float:
    """Times the gradients of a typical 3D convolution, and divides XLA's FLOP count by the time."""
    x = jnp.ones((2, 8, 56, 56, 64))
    kernel = jnp.ones((3, 3, 3, 64, 64))
    compute_gradients = jax.grad(
        lambda x, kernel: jnp.square(conv3d(x, kernel, (1, 1, 1))).sum(), (0, 1)
    )
    lowered = backend.jit(compute_gradients).lower(x, kernel)
    compiled = lowered.compile()
    seconds = min(
        timeit.repeat(lambda: jax.block_until_ready(compiled(x, kernel)), repeat=2, number=1)
    )
    return (lowered.cost_analysis() or {}).get("flops", _FALLBACK_CONVOLUTION_FLOPS) / seconds
