"""X-CLIP's text encoder, a causal transformer."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vidjax.models.layers.norm import LayerNorm
from vidjax.models.layers.transformer import WEIGHT_INIT, BlockSpec, TransformerBlock, apply_dense


class TextEncoder(nn.Module):
    """Maps token ids to embeddings in the space of the video embeddings.

    Attributes:
        width: The dimension of a token.
        depth: The number of blocks.
        block: The blocks' hyperparameters.
        vocabulary_size: The number of token ids.
        max_token_count: The number of position embeddings.
        embedding_dim: The dimension of the output.
    """

    width: int
    depth: int
    block: BlockSpec
    vocabulary_size: int
    max_token_count: int
    embedding_dim: int

    @nn.compact
    def __call__(self, token_ids: Array, lengths: Array) -> Array:
        """Encodes each text as the output at its last token.

        Args:
            token_ids: Integers of shape [B, L]. The values past a text's length have no effect.
            lengths: The number of tokens per text, of shape [B].

        Returns:
            Float32 embeddings of shape [B, embedding_dim].
        """
        batch_size, token_count = token_ids.shape
        positions = self.param("positions", WEIGHT_INIT, (self.max_token_count, self.width))
        x = nn.Embed(self.vocabulary_size, self.width, name="tokens")(token_ids)
        x += positions[:token_count]
        causal_bias = jnp.triu(jnp.full((1, token_count, token_count), -jnp.inf), 1)
        for index in range(self.depth):
            x = TransformerBlock(self.block, name=f"block{index + 1}")(x, causal_bias)
        last_tokens = LayerNorm(self.block.epsilon, name="norm")(
            x[jnp.arange(batch_size), lengths - 1]
        )
        return apply_dense(last_tokens, self.embedding_dim, "projection", use_bias=False)
