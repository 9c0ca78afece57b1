"""Encodes arrays as small images, in data URIs that a page can embed."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from data_pipelines.common.arithmetic import ceil_divide

THUMBNAIL_SIDE = 112
PALETTE = "#2f7ed8 #f28e2b #3aa655 #e15759 #9c6ade #17b3c1 #e377c2 #b5a800 #a0694b #1fd19b".split()
"""Colors that are visible on both light and dark backgrounds."""
GRAY = "#848b94"
_WEBP_QUALITY = 75
_ANIMATION_DURATION_MS = 1600
_MIN_FRAME_DURATION_MS = 100
_MAX_FRAME_DURATION_MS = 250
_LAST_FRAME_DURATION_MS = 500
_HEATMAP_GAMMA = 0.6


def get_color(index: int | None) -> str:
    """Returns a color of `PALETTE`.

    Args:
        index: The color's index. None or an index past the end returns `GRAY`.
    """
    return PALETTE[index] if index is not None and index < len(PALETTE) else GRAY


def make_data_uri(image_type: str, content: bytes) -> str:
    """Returns an image as a base64 data URI.

    Args:
        image_type: The MIME subtype, such as "webp".
        content: The encoded image.
    """
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"


def encode_frame(frame: np.ndarray, max_side: int = 160) -> str:
    """Returns a frame as a WebP data URI.

    Args:
        frame: A uint8 array of shape [H, W, 3].
        max_side: The limit on the image's longer side, in pixels.
    """
    return _encode_webp([_make_thumbnail(frame, max_side)])


def encode_animation(clip: Sequence[np.ndarray], max_frame_count: int = 16) -> str:
    """Returns a clip as a looping WebP data URI. A pause at the end shows the playback direction.

    Args:
        clip: uint8 frames of shape [T, H, W, 3].
        max_frame_count: Longer clips are subsampled to at most this many frames.
    """
    stride = ceil_divide(len(clip), max_frame_count)
    images = [_make_thumbnail(frame, THUMBNAIL_SIDE) for frame in clip[::stride]]
    frame_ms = max(_ANIMATION_DURATION_MS // len(images), _MIN_FRAME_DURATION_MS)
    frame_ms = min(frame_ms, _MAX_FRAME_DURATION_MS)
    durations_ms = [frame_ms] * (len(images) - 1) + [_LAST_FRAME_DURATION_MS]
    return _encode_webp(images, duration=durations_ms, loop=0)


def encode_heatmap(matrix: np.ndarray) -> str:
    """Returns a matrix as a WebP data URI, with one pixel per cell.

    Args:
        matrix: Values of shape [H, W], clipped to [0, 1]. Gamma correction brightens low values.
    """
    image = Image.fromarray(_apply_colormap(matrix.clip(0, 1) ** _HEATMAP_GAMMA, "viridis"))
    return _encode_webp([image], lossless=True)


def overlay_heatmap(clip: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """Blends a heatmap over a grayscale copy of a clip. Returns uint8 of shape [T, H, W, 3].

    Args:
        clip: A uint8 array of shape [T, H, W, 3].
        heatmap: Values in [0, 1] of shape [t, h, w], which are upsampled to the clip's shape.
    """
    frame_count, height, width, _ = clip.shape
    resized = [
        Image.fromarray(plane).resize((width, height), Image.Resampling.BICUBIC)
        for plane in heatmap.astype(np.float32)
    ]
    intensity = np.array(resized)[np.arange(frame_count) * len(heatmap) // frame_count].clip(0, 1)
    opacity = 0.3 + 0.35 * intensity[..., None]
    grayscale = clip.mean(-1, keepdims=True)
    blended = (1 - opacity) * grayscale + opacity * _apply_colormap(intensity, "inferno")
    return blended.astype(np.uint8)


def convert_to_uint8(pixels: Any) -> Any:
    """Scales pixel values from [0, 1] to uint8.

    Args:
        pixels: A NumPy or JAX array of any shape. The result has the same shape and library.
    """
    return (pixels.clip(0, 1) * 255).round().astype("uint8")


def _apply_colormap(values: np.ndarray, colormap_name: str) -> np.ndarray:
    from matplotlib import colormaps  # Slow to import, and most searches write no report.

    return colormaps[colormap_name](values.astype(float), bytes=True)[..., :3]


def _make_thumbnail(frame: np.ndarray, max_side: int) -> Image.Image:
    image = Image.fromarray(frame)
    image.thumbnail((max_side, max_side))
    return image


def _encode_webp(images: Sequence[Image.Image], **options: Any) -> str:
    if len(images) > 1:
        options |= {"save_all": True, "append_images": images[1:]}
    buffer = io.BytesIO()
    images[0].save(buffer, "webp", quality=_WEBP_QUALITY, method=2, **options)
    return make_data_uri("webp", buffer.getvalue())
