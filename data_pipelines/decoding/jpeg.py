"""Encodes images as JPEG, and decodes them at the smallest sufficient size."""

import contextlib
import functools
import io
import struct
from collections.abc import Iterator

import numpy as np
import simplejpeg
from PIL import Image

from data_pipelines.common.arithmetic import ceil_divide
from data_pipelines.decoding.base import Size, UnreadableVideoError
from data_pipelines.storage.limits import FRAME_LIMIT_MESSAGE, describe_size_violation

JPEG_QUALITY = 90
_JPEG_SIGNATURE = b"\xff\xd8"
_JPEG_DOWNSCALE_FACTORS = (2, 4, 8)
_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF")
_PILLOW_DECODE_ERRORS = (OSError, ValueError, SyntaxError, TypeError, EOFError, struct.error)


def compute_scaled_size(size: Size, short_side: int) -> Size:
    """Returns `size` scaled down, never up, with its aspect ratio preserved.

    Args:
        size: The original height and width.
        short_side: The maximum length of the shorter side, in pixels.
    """
    scale = min(short_side / min(size), 1.0)
    return round(size[0] * scale), round(size[1] * scale)


def encode_jpeg(rgb: np.ndarray) -> bytes:
    """Encodes an image as JPEG with 4:2:0 chroma subsampling.

    Args:
        rgb: A uint8 image of shape [H, W, 3].
    """
    return simplejpeg.encode_jpeg(np.ascontiguousarray(rgb), JPEG_QUALITY, colorsubsampling="420")


def encode_scaled_jpeg(rgb: np.ndarray, short_side: int) -> bytes:
    """Scales and encodes an in-memory frame as dataset preparation would store it.

    Args:
        rgb: A uint8 image of shape [H, W, 3].
        short_side: The maximum length of the shorter side, in pixels.
    """
    size = compute_scaled_size(rgb.shape[:2], short_side)
    return encode_jpeg(resize_to_rgb(Image.fromarray(rgb), size))


def estimate_jpeg_bytes(pixel_count: int) -> float:
    """Estimates an encoded frame's size, from a fit to natural video of 32 to 240 px.

    The fit is sublinear because smaller frames have more detail per pixel.

    Args:
        pixel_count: The frame's height times its width.
    """
    return 640 + 1.9 * pixel_count**0.8


@contextlib.contextmanager
def open_image(encoded: bytes) -> Iterator[Image.Image]:
    """Opens an image lazily.

    Args:
        encoded: The contents of an image file.

    Raises:
        UnreadableVideoError: If the image is too large, or if decoding fails here or in the block.
    """
    try:
        image = Image.open(io.BytesIO(encoded), formats=_IMAGE_FORMATS)
        if reason := describe_size_violation(image.height, image.width):
            raise UnreadableVideoError(reason)
        yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UnreadableVideoError(f"an image is {FRAME_LIMIT_MESSAGE}") from None
    except _PILLOW_DECODE_ERRORS:
        raise UnreadableVideoError("an image does not decode") from None


def read_image_size(encoded: bytes) -> Size:
    """Returns an image's height and width, from its header.

    Args:
        encoded: The contents of an image file.
    """
    with open_image(encoded) as image:
        return image.height, image.width


@functools.cache
def compute_decoded_size(size: Size, short_side: int) -> Size:
    """Returns the size at which a stored frame is decoded.

    A JPEG decoder can halve the size up to three times at no cost. The device does the remaining
    resizing.

    Args:
        size: The stored height and width.
        short_side: The size is halved only while its shorter side stays at least this long.
    """
    valid_factors = (
        factor for factor in _JPEG_DOWNSCALE_FACTORS if ceil_divide(min(size), factor) >= short_side
    )
    factor = max(valid_factors, default=1)
    return ceil_divide(size[0], factor), ceil_divide(size[1], factor)


def decode_into(encoded: bytes, output: np.ndarray) -> None:
    """Decodes an image into an existing array, resizing it if the sizes differ.

    Args:
        encoded: The contents of an image file.
        output: A contiguous uint8 array of shape [H, W, 3].
    """
    height, width, _ = output.shape
    if encoded.startswith(_JPEG_SIGNATURE):
        try:
            rgb = simplejpeg.decode_jpeg(
                encoded, min_height=height, min_width=width, buffer=output, fastupsample=True
            )
            if rgb.shape == output.shape:
                return
        except ValueError:
            # The buffer is too small or the JPEG is unsupported. Pillow decodes it or raises.
            pass
    with open_image(encoded) as image:
        output[...] = resize_to_rgb(image, (height, width))


def resize_to_rgb(image: Image.Image, size: Size) -> np.ndarray:
    """Returns a bilinearly resized uint8 RGB array of shape [H, W, 3].

    Args:
        image: An image in any Pillow mode.
        size: The output's height and width.
    """
    if image.mode.startswith("I;16"):  # Pillow would clip 16-bit grayscale instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(image.convert("RGB").resize(size[::-1], Image.Resampling.BILINEAR))
