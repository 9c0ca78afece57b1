"""Deep Bag of Frames (Abu-El-Haija et al., 2016)."""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from vidjax.models.layers.norm import BatchMoments, BatchNorm, compute_batch_moments
from vidjax.models.youtube8m.aggregators import WeightedSteps, apply_dense, weighted_mean
from vidjax.runtime import backend

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "relu6": nn.relu6,
    "sigmoid": nn.sigmoid,
}
"""An activation must be non-negative and non-decreasing, to commute with masked max pooling."""
POOLING_MODES = ("max", "mean")

# Chunks of this many videos stay in the CPU cache.
_FORWARD_CHUNK_SIZE = 16
_BACKWARD_CHUNK_SIZE = 8

_MaxProjectionResiduals = tuple[Array, Array, Array]


class BagOfFrames(nn.Module):
    """Projects each frame to a higher dimension, pools over time, and applies a hidden layer.

    Attributes:
        width: The dimension of the projection.
        hidden_dim: The dimension of the hidden layer.
        activation: A key of `ACTIVATIONS`.
        pooling: One of `POOLING_MODES`.
        use_input_norm: Whether to apply batch normalization to the input.
    """

    width: int
    hidden_dim: int
    activation: str
    pooling: str
    use_input_norm: bool = True

    @nn.compact
    def __call__(self, x: Array, mask: Array, use_batch_stats: bool) -> WeightedSteps:
        """Returns one step, with features of shape [B, 1, hidden_dim].

        Args:
            x: Frame features of shape [B, T, D].
            mask: A boolean array of shape [B, T] that is False for padding.
            use_batch_stats: Whether batch normalization uses the statistics of this batch.
        """
        activation = ACTIVATIONS[self.activation]
        projection_norm = BatchNorm(name="projection_norm")
        kernel = _Kernel(name="projection")(x.shape[-1], self.width)
        shift = jnp.zeros(self.width)
        if self.use_input_norm:
            # Folding the normalization into the kernel avoids the gradient with respect to `x`,
            # which is a third of the FLOPs.
            moments = compute_batch_moments(x, mask) if use_batch_stats else None
            input_norm = BatchNorm(name="input_norm")
            mean, gain, bias = input_norm.compute_affine_terms(x.shape[-1], moments)
            x = (x - mean).astype(x.dtype)
            kernel, shift = gain[:, None] * kernel, bias @ kernel

        if self.pooling == "max" and use_batch_stats and _should_pool_first(x):
            moments = _compute_projected_moments(x, mask, kernel)
            mean, gain, bias = projection_norm.compute_affine_terms(
                self.width, moments._replace(mean=moments.mean + shift)
            )
            maxima = _max_projection(x, mask, (kernel * gain).astype(x.dtype))
            pooled = activation(maxima + (shift - mean) * gain + bias).astype(x.dtype)
        else:
            projected = x @ kernel.astype(x.dtype) + shift.astype(x.dtype)
            codes = activation(projection_norm(projected, use_batch_stats, mask)) * mask[..., None]
            pooled = codes.max(1) if self.pooling == "max" else weighted_mean(codes, mask)
        hidden = apply_dense(pooled.astype(x.dtype), self.hidden_dim, "hidden")
        hidden = activation(BatchNorm(name="hidden_norm")(hidden, use_batch_stats))
        return WeightedSteps.from_pooled(hidden)


class _Kernel(nn.Module):
    """Returns the kernel of a dense layer without applying it."""

    @nn.compact
    def __call__(self, *shape: int) -> Array:
        return self.param("kernel", nn.initializers.lecun_normal(), shape)


def _should_pool_first(x: Array) -> bool:
    """Returns whether to train without materializing the projected frames. The result is equal.

    This is faster on a single CPU device, if the batch has enough frames to amortize the cost of
    their covariance matrix.
    """
    is_single_cpu = backend.get_backend().is_cpu and jax.device_count() == 1
    return is_single_cpu and x.shape[0] * x.shape[1] > x.shape[2]


def _compute_projected_moments(x: Array, mask: Array, kernel: Array) -> BatchMoments:
    """Computes the moments of `x @ kernel` from the mean and the covariance of `x`."""
    mean, _, frame_count = compute_batch_moments(x, mask)
    centered = ((x - mean) * mask[..., None]).reshape(-1, len(mean))
    variance = _quadratic_forms(centered.T @ centered / jnp.maximum(frame_count, 1), kernel)
    return BatchMoments(mean @ kernel, jnp.maximum(variance, 0), frame_count)


@jax.custom_jvp
def _quadratic_forms(matrix: Array, vectors: Array) -> Array:
    """Computes `v.T @ matrix @ v` for each column of `vectors` [D, K]. `matrix` is symmetric."""
    return (vectors * (matrix @ vectors)).sum(0)


@_quadratic_forms.defjvp
def _quadratic_forms_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Reuses one matmul for the value and the gradient of `vectors`, by symmetry of `matrix`."""
    matrix, vectors = primals
    matrix_tangent, vectors_tangent = tangents
    product = jnp.matmul(matrix, vectors)
    tangent_terms = 2 * vectors_tangent * product + vectors * (matrix_tangent @ vectors)
    return (vectors * product).sum(0), tangent_terms.sum(0)


def _project_frames(x: Array, mask: Array, kernel: Array) -> Array:
    """Returns `x @ kernel` in float32, of shape [B, T, K], with -inf for padding."""
    return jnp.where(mask[..., None], jnp.matmul(x, kernel, preferred_element_type="f"), -jnp.inf)


@jax.custom_vjp
def _max_projection(x: Array, mask: Array, kernel: Array) -> Array:
    """Returns the maximum of `x @ kernel` over each video's unmasked frames, of shape [B, K]."""
    return _project_frames(x, mask, kernel).max(1)


def _max_projection_fwd(
    x: Array, mask: Array, kernel: Array
) -> tuple[Array, _MaxProjectionResiduals]:
    def reduce_chunk(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        projected = _project_frames(*chunk, kernel)
        maxima = projected.max(1)
        frame_indices = jnp.arange(x.shape[1], dtype=jnp.float32)[:, None]
        # Taking the maximum over the matching frame indices is faster than argmax.
        return maxima, jnp.where(projected == maxima[:, None], frame_indices, 0).max(1)

    chunk_results = lax.map(reduce_chunk, _split_into_chunks(_FORWARD_CHUNK_SIZE, x, mask))
    maxima, argmax_indices = (result.reshape(len(x), -1) for result in chunk_results)
    return maxima, (x, kernel, argmax_indices.astype(jnp.int32))


def _max_projection_bwd(
    residuals: _MaxProjectionResiduals, output_grad: Array
) -> tuple[Array, None, Array]:
    """Gathers the kernel's gradient without a matmul: each column has one frame per video."""
    x, kernel, argmax_indices = residuals

    def accumulate_chunk(total: Array, chunk: tuple[Array, ...]) -> tuple[Array, None]:
        chunk_features, chunk_indices, chunk_grad = chunk
        frames = chunk_features.reshape(-1, x.shape[-1])
        flat_indices = chunk_indices + x.shape[1] * jnp.arange(len(chunk_indices))[:, None]
        for indices, video_grad in zip(flat_indices, chunk_grad, strict=True):
            total += video_grad[:, None] * frames.at[indices].get(mode="promise_in_bounds")
        return total, None

    chunks = _split_into_chunks(_BACKWARD_CHUNK_SIZE, x, argmax_indices, output_grad)
    transposed_kernel_grad, _ = lax.scan(accumulate_chunk, jnp.zeros(kernel.shape[::-1]), chunks)
    projected_grad = jax.nn.one_hot(argmax_indices, x.shape[1], axis=1) * output_grad[:, None]
    x_grad = (projected_grad @ kernel.T).astype(x.dtype)
    return x_grad, None, transposed_kernel_grad.T.astype(kernel.dtype)


_max_projection.defvjp(_max_projection_fwd, _max_projection_bwd)


def _split_into_chunks(max_size: int, *arrays: Array) -> tuple[Array, ...]:
    """Reshapes each array from [B, ...] to [B / S, S, ...], where S = gcd(B, max_size)."""
    return tuple(x.reshape(-1, math.gcd(len(x), max_size), *x.shape[1:]) for x in arrays)
