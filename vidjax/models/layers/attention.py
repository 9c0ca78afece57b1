"""Window attention, with a fused kernel where the backend provides one."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from vidjax.runtime import backend

_MAX_FUSED_HEAD_SIZE = 128
_MASKED_LOGIT = -1e4
"""A logit whose exponential is zero in float32, and which is finite in float16 and bfloat16."""


def attend_in_windows(
    queries: Array, keys: Array, values: Array, bias: Array | None = None, mask: Array | None = None
) -> Array:
    """Computes scaled dot-product attention among the L tokens of each of W windows.

    Args:
        queries: Shape [B, W, L, heads, D].
        keys: Shape [B, W, L, heads, D].
        values: Shape [B, W, L, heads, D].
        bias: Shape [heads, L, L] or [1, L, L], added to the logits of every window.
        mask: Shape [W, L, L], True where a query may attend to a key. Requires `bias` of shape
            [heads, L, L].

    Returns:
        An array of shape [B, W, L, heads, D].
    """
    token_count, _, head_size = queries.shape[2:]
    is_fusable = (  # cuDNN's requirements for training.
        queries.dtype.itemsize == 2
        and head_size % 8 == 0
        and head_size <= _MAX_FUSED_HEAD_SIZE
        and (bias is None or token_count % 2 == 0)
    )
    if is_fusable and backend.get_backend().fused_attention:
        return _attend_fused(queries, keys, values, bias=bias, mask=mask)
    logits = jnp.einsum("...ihd,...jhd->...hij", queries, keys, preferred_element_type="float32")
    logits *= head_size**-0.5
    if bias is not None:
        logits += bias
    if mask is not None:
        logits = jnp.where(mask[:, None], logits, -jnp.inf)
    return jnp.einsum("...hij,...jhd->...ihd", nn.softmax(logits).astype(values.dtype), values)


def _attend_fused(
    queries: Array, keys: Array, values: Array, bias: Array | None, mask: Array | None
) -> Array:
    """Runs the fused kernel. It shares one bias over the batch, so masked windows become heads."""
    batch_size, window_count, token_count, head_count, head_size = queries.shape
    if mask is None:
        inputs = [x.reshape(-1, *x.shape[2:]) for x in (queries, keys, values)]
    else:
        shape = batch_size, token_count, window_count * head_count, head_size
        inputs = [x.swapaxes(1, 2).reshape(shape) for x in (queries, keys, values)]
        assert bias is not None
        bias = jnp.where(mask[:, None], bias, _MASKED_LOGIT)
    if bias is not None:
        bias = bias.reshape(1, -1, token_count, token_count).astype(queries.dtype)
    output = jax.nn.dot_product_attention(
        inputs[0],
        inputs[1],
        inputs[2],
        bias=bias,
        implementation=backend.get_backend().fused_attention,
    )
    if mask is None:
        return output.reshape(queries.shape)
    return output.reshape(queries.swapaxes(1, 2).shape).swapaxes(1, 2)
