"""Inception-v3 (Szegedy et al., 2016) up to its pooled feature, with PyTorch's layer names."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vidjax.models.layers.conv import FrameConv
from vidjax.models.layers.norm import BatchNorm
from vidjax.models.layers.sliding_window import extract_taps

INCEPTION_INPUT_SIZE = 299
_NORM_EPSILON = 1e-3


class _ConvNormRelu(nn.Module):
    features: int
    kernel_size: tuple[int, int] = (1, 1)
    stride: int = 1
    use_padding: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = FrameConv(
            self.features,
            self.kernel_size,
            stride=self.stride,
            use_padding=self.use_padding,
            name="conv",
        )(x)
        return nn.relu(BatchNorm(epsilon=_NORM_EPSILON, name="bn")(x, use_batch_stats=False))


_DownsamplingConv = functools.partial(
    _ConvNormRelu, kernel_size=(3, 3), stride=2, use_padding=False
)


class _PoolingBranch(nn.Module):
    """3x3 average pooling and a 1x1 convolution.

    The two operations commute. The convolution runs first, so that fewer channels are pooled.
    """

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = FrameConv(self.features, (1, 1), name="conv")(x).astype(jnp.float32)
        for axis in 2, 3:
            taps = extract_taps(y, axis, size=3, stride=1, padding=(1, 1))
            y = functools.reduce(jnp.add, taps) / 3
        y = BatchNorm(epsilon=_NORM_EPSILON, name="bn")(y, use_batch_stats=False)
        return nn.relu(y).astype(x.dtype)


def _apply_branch(x: Array, name: str, *layers: tuple[int, tuple[int, int]]) -> Array:
    """Applies one `_ConvNormRelu` for each (features, kernel_size) of `layers`, in sequence."""
    for index, (features, kernel_size) in enumerate(layers, start=1):
        x = _ConvNormRelu(features, kernel_size, name=f"{name}_{index}")(x)
    return x


def _max_pool(x: Array) -> Array:
    for axis in 2, 3:
        x = functools.reduce(jnp.maximum, extract_taps(x, axis, size=3, stride=2, padding=(0, 0)))
    return x


class _Mixed5(nn.Module):
    pool_features: int

    @nn.compact
    def __call__(self, x: Array) -> list[Array]:
        return [
            _ConvNormRelu(64, name="branch1x1")(x),
            _apply_branch(x, "branch5x5", (48, (1, 1)), (64, (5, 5))),
            _apply_branch(x, "branch3x3dbl", (64, (1, 1)), (96, (3, 3)), (96, (3, 3))),
            _PoolingBranch(self.pool_features, name="branch_pool")(x),
        ]


class _Mixed6a(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> list[Array]:
        double_branch = _apply_branch(x, "branch3x3dbl", (64, (1, 1)), (96, (3, 3)))
        return [
            _DownsamplingConv(384, name="branch3x3")(x),
            _DownsamplingConv(96, name="branch3x3dbl_3")(double_branch),
            _max_pool(x),
        ]


class _Mixed6(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: Array) -> list[Array]:
        width = self.width
        hidden_layers = [(width, kernel_size) for kernel_size in ((1, 1), (7, 1), (1, 7), (7, 1))]
        return [
            _ConvNormRelu(192, name="branch1x1")(x),
            _apply_branch(x, "branch7x7", (width, (1, 1)), (width, (1, 7)), (192, (7, 1))),
            _apply_branch(x, "branch7x7dbl", *hidden_layers, (192, (1, 7))),
            _PoolingBranch(192, name="branch_pool")(x),
        ]


class _Mixed7a(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> list[Array]:
        branch_7x7 = _apply_branch(x, "branch7x7x3", (192, (1, 1)), (192, (1, 7)), (192, (7, 1)))
        branch_3x3 = _ConvNormRelu(192, name="branch3x3_1")(x)
        return [
            _DownsamplingConv(320, name="branch3x3_2")(branch_3x3),
            _DownsamplingConv(192, name="branch7x7x3_4")(branch_7x7),
            _max_pool(x),
        ]


class _Mixed7(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> list[Array]:
        single_branch = _ConvNormRelu(384, name="branch3x3_1")(x)
        double_branch = _apply_branch(x, "branch3x3dbl", (448, (1, 1)), (384, (3, 3)))
        return [
            _ConvNormRelu(320, name="branch1x1")(x),
            _ConvNormRelu(384, (1, 3), name="branch3x3_2a")(single_branch),
            _ConvNormRelu(384, (3, 1), name="branch3x3_2b")(single_branch),
            _ConvNormRelu(384, (1, 3), name="branch3x3dbl_3a")(double_branch),
            _ConvNormRelu(384, (3, 1), name="branch3x3dbl_3b")(double_branch),
            _PoolingBranch(192, name="branch_pool")(x),
        ]


class InceptionV3(nn.Module):
    """The Inception-v3 feature extractor, for inference only."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Extracts the pooled feature of each image.

        Args:
            x: RGB values in [-1, 1], of shape [B, 299, 299, 3].

        Returns:
            A float32 array of shape [B, 2048].
        """
        x = _DownsamplingConv(32, name="Conv2d_1a_3x3")(x[:, None])
        x = _ConvNormRelu(32, (3, 3), use_padding=False, name="Conv2d_2a_3x3")(x)
        x = _max_pool(_ConvNormRelu(64, (3, 3), name="Conv2d_2b_3x3")(x))
        x = _ConvNormRelu(80, name="Conv2d_3b_1x1")(x)
        x = _max_pool(_ConvNormRelu(192, (3, 3), use_padding=False, name="Conv2d_4a_3x3")(x))
        blocks = [
            _Mixed5(pool_features=32, name="Mixed_5b"),
            _Mixed5(pool_features=64, name="Mixed_5c"),
            _Mixed5(pool_features=64, name="Mixed_5d"),
            _Mixed6a(name="Mixed_6a"),
            _Mixed6(width=128, name="Mixed_6b"),
            _Mixed6(width=160, name="Mixed_6c"),
            _Mixed6(width=160, name="Mixed_6d"),
            _Mixed6(width=192, name="Mixed_6e"),
            _Mixed7a(name="Mixed_7a"),
            _Mixed7(name="Mixed_7b"),
            _Mixed7(name="Mixed_7c"),
        ]
        for block in blocks:
            x = jnp.concatenate(block(x), axis=-1)
        return x.mean((1, 2, 3), jnp.float32)
