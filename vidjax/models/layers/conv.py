"""3D convolution, dispatched to the fastest equivalent implementation for the backend."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from vidjax.models.layers import cpu_conv, gpu_conv
from vidjax.models.layers.sliding_window import Padding, Triple
from vidjax.runtime import backend

_KERNEL_INIT = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
use_portable_convolutions = jax.make_user_context(False)
"""`with use_portable_convolutions(True)` emits only 2D convolutions, which converters require."""


class Conv3D(nn.Module):
    """A 3D convolution without bias, padded by half the kernel size as in PyTorch.

    The kernel has shape [t, h, w, I, O] on every backend.

    Attributes:
        features: The number of output channels.
        kernel_size: The kernel's extent in time, height and width.
        strides: The strides in time, height and width.
    """

    features: int
    kernel_size: Triple
    strides: Triple = (1, 1, 1)

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Convolves clips, in their dtype.

        Args:
            x: Shape [B, T, H, W, C].

        Returns:
            An array of shape [B, T', H', W', features].
        """
        kernel = self.param("kernel", _KERNEL_INIT, (*self.kernel_size, x.shape[-1], self.features))
        return conv3d(x, kernel.astype(x.dtype), self.strides)


class FrameConv(nn.Module):
    """A 2D convolution of each frame, without bias. The kernel has shape [h, w, I, O].

    Attributes:
        features: The number of output channels.
        kernel_size: The kernel's height and width.
        stride: The stride in height and width.
        use_padding: Whether to pad by half the kernel size.
    """

    features: int
    kernel_size: tuple[int, int]
    stride: int = 1
    use_padding: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Convolves each frame, in its dtype.

        Args:
            x: Shape [B, T, H, W, C].

        Returns:
            An array of shape [B, T, H', W', features].
        """
        kernel = self.param("kernel", _KERNEL_INIT, (*self.kernel_size, x.shape[-1], self.features))
        strides = (1, self.stride, self.stride)
        return conv3d(x, kernel[None].astype(x.dtype), strides, use_padding=self.use_padding)


@functools.partial(jax.jit, static_argnames=("strides", "use_padding"), inline=True)
def conv3d(x: Array, kernel: Array, strides: Triple, use_padding: bool = True) -> Array:
    """Computes a 3D convolution.

    Args:
        x: Shape [B, T, H, W, I].
        kernel: Shape [t, h, w, I, O], with the dtype of `x`.
        strides: The strides in time, height and width.
        use_padding: Whether to pad by half the kernel size.

    Returns:
        An array of shape [B, T', H', W', O].
    """
    pad_widths = [size // 2 if use_padding else 0 for size in kernel.shape[:3]]
    padding: Padding = tuple((width, width) for width in pad_widths)
    if x.shape[1] == 1:  # All temporal taps but the center one would read only padding.
        center_tap = kernel.shape[0] // 2
        kernel = kernel[center_tap : center_tap + 1]
        padding = ((0, 0), *padding[1:])
    is_stem = kernel.shape[1:3] == (7, 7) and strides[1:] == (2, 2)
    if is_stem and x.shape[2] % 2 == 0 and x.shape[3] % 2 == 0:
        # A 7x7 convolution with stride 2 equals a 4x4 one over 2x2 blocks, which vectorizes better.
        x = _space_to_depth(x, axis=2)
        kernel = _space_to_depth(jnp.pad(kernel, ((0, 0), (1, 0), (1, 0), (0, 0), (0, 0))), axis=1)
        strides = (strides[0], 1, 1)
        padding = (padding[0], (2, 1), (2, 1))
    if use_portable_convolutions.value:
        return cpu_conv.convolve_per_frame(x, kernel, strides, padding)
    if backend.get_backend().platform == "gpu":
        return gpu_conv.convolve(x, kernel, strides, padding)
    if not backend.get_backend().is_cpu:
        return gpu_conv.convolve_natively(x, kernel, strides, padding)
    return lax.platform_dependent(  # An export is traced once for all platforms.
        x,
        kernel,
        cpu=functools.partial(cpu_conv.convolve, strides=strides, padding=padding),
        default=functools.partial(gpu_conv.convolve_natively, strides=strides, padding=padding),
    )


def _space_to_depth(x: Array, axis: int) -> Array:
    """Moves 2x2 blocks of the axes `axis` and `axis + 1` into the channel axis `axis + 2`."""
    leading_shape = x.shape[:axis]
    height, width = x.shape[axis : axis + 2]
    trailing_shape = x.shape[axis + 3 :]
    x = x.reshape(*leading_shape, height // 2, 2, width // 2, 2, -1, *trailing_shape)
    x = x.swapaxes(axis + 1, axis + 2)
    return x.reshape(*leading_shape, height // 2, width // 2, -1, *trailing_shape)
