"""BatchNorm, a residual sum and ReLU as one function, with few passes over the activation.

Automatic differentiation stores the pre-activation and makes a pass for each statistic's gradient.
Here the backward pass is one reduction and one elementwise kernel. Both recompute the ReLU mask.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


class _SavedValues(NamedTuple):
    """The values that the forward pass saves for the backward pass."""

    x: Array
    output: Array | None
    """Saved only after a residual sum, where `x` does not determine the ReLU mask."""
    mean: Array
    inverse_variance: Array
    gain: Array
    bias: Array


@jax.custom_vjp
def fused_batch_norm_relu(
    x: Array, residual: Array | None, mean: Array, inverse_variance: Array, gain: Array, bias: Array
) -> Array:
    """Computes `relu((x - mean) * gain + bias + residual)` in float32.

    Args:
        x: Shape [..., C].
        residual: An array with the shape and dtype of `x`, or None.
        mean: Shape [C], the batch mean of `x`. It is treated as a constant, because the gradient
            of `x` includes the terms of both statistics.
        inverse_variance: Shape [C], `1 / (variance + epsilon)`. Also treated as a constant.
        gain: Shape [C], the scale parameter times the square root of `inverse_variance`.
        bias: Shape [C].

    Returns:
        An array with the shape and dtype of `x`.
    """
    y = _normalize(x, mean, gain, bias)
    output = jnp.maximum(y if residual is None else y + residual, 0).astype(x.dtype)
    return lax.optimization_barrier(output)  # Otherwise XLA recomputes it in each consumer.


def _normalize(x: Array, mean: Array, gain: Array, bias: Array) -> Array:
    return x * gain + (bias - mean * gain)


def _run_forward(
    x: Array, residual: Array | None, mean: Array, inverse_variance: Array, gain: Array, bias: Array
) -> tuple[Array, _SavedValues]:
    output = fused_batch_norm_relu(x, residual, mean, inverse_variance, gain, bias)
    return output, _SavedValues(
        x=x,
        output=None if residual is None else output,
        mean=mean,
        inverse_variance=inverse_variance,
        gain=gain,
        bias=bias,
    )


def _run_backward(saved: _SavedValues, output_gradient: Array) -> tuple[Array | None, ...]:
    # The barriers keep XLA from storing intermediate values to share between the passes.
    x = lax.optimization_barrier(saved.x)
    gradient = _mask_gradient(saved, x, output_gradient, jnp.float32)
    axes = tuple(range(x.ndim - 1))
    sums = gradient.sum(axes), (gradient * (x - saved.mean)).sum(axes)
    if saved.output is None:
        x, output_gradient, sums = lax.optimization_barrier((x, output_gradient, sums))
        gradient = _mask_gradient(saved, x, output_gradient, jnp.float32)
    else:
        # `gradient` is also the residual's gradient. Masking it separately from the operand of
        # `sums` lets XLA fuse it with their reduction.
        gradient = _mask_gradient(saved, x, output_gradient, x.dtype)
        x, gradient, sums = lax.optimization_barrier((x, gradient, sums))
    bias_gradient, gain_gradient = sums
    row_count = math.prod(x.shape[:-1])
    slope = gain_gradient * saved.inverse_variance / row_count
    x_gradient = saved.gain * (gradient - bias_gradient / row_count - (x - saved.mean) * slope)
    residual_gradient = None if saved.output is None else gradient
    return x_gradient.astype(x.dtype), residual_gradient, None, None, gain_gradient, bias_gradient


def _mask_gradient(
    saved: _SavedValues, x: Array, output_gradient: Array, dtype: DTypeLike
) -> Array:
    """Backpropagates through the ReLU."""
    y = _normalize(x, saved.mean, saved.gain, saved.bias) if saved.output is None else saved.output
    return jnp.where(y.astype(dtype) > 0, output_gradient.astype(dtype), 0)


fused_batch_norm_relu.defvjp(_run_forward, _run_backward)
