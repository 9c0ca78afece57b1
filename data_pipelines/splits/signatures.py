"""Scene signatures: short summaries of a video's layout and colors."""

import base64
import contextlib
import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image

from data_pipelines.storage import cache

LAYOUT_SIZE = (12, 16)
HISTOGRAM_SHAPE = (6, 9, 9)
"""The number of bins of luma, of blue chroma and of red chroma."""

SIGNATURE_VERSION = 1
"""Part of every cache key of signatures. Increment it when their computation changes."""
_INITIAL_FRAME_STRIDE = 4
_MAX_SAMPLED_FRAME_COUNT = 8
_MAX_BLACK_LEVEL = 24
_MIN_LIT_FRACTION = 0.2
"""A row or column with fewer pixels above `_MAX_BLACK_LEVEL` can belong to a black bar."""
_MIN_CONTENT_PIXELS = 9
_CHROMA_RANGE = 100
_LAYOUT_BYTES = 3 * LAYOUT_SIZE[0] * LAYOUT_SIZE[1]
_SIGNATURE_BYTES = _LAYOUT_BYTES + int(np.prod(HISTOGRAM_SHAPE))


class Signatures(NamedTuple):
    """The decoded scene signatures of N videos. A video without one has zeros.

    Attributes:
        layouts: The uint8 luma of the median, first and last frame, of shape [N, 3, H, W].
        histograms: The uint8 square root of each color's frequency, of shape [N, B].
    """

    layouts: np.ndarray
    histograms: np.ndarray


class FrameSampler[Item]:
    """Samples evenly spaced frames, and the last one, from a video of unknown length."""

    def __init__(self) -> None:
        """Creates a sampler that has seen no frame."""
        self._samples: list[Item] = []
        self._stride = _INITIAL_FRAME_STRIDE
        self._frame_count = 0
        self._render_last_frame: Callable[[], Item] | None = None

    def add_frame(self, render: Callable[[], Item]) -> None:
        """Offers the next frame.

        Args:
            render: Returns the frame. It is called only if the frame is sampled.
        """
        if self._frame_count % self._stride == 0:
            self._samples.append(render())
            if len(self._samples) > _MAX_SAMPLED_FRAME_COUNT:
                self._samples = self._samples[::2]
                self._stride *= 2
        self._frame_count += 1
        self._render_last_frame = render

    def get_samples(self) -> list[Item]:
        """Returns the sampled frames in order. At least one frame must have been added."""
        assert self._render_last_frame
        return [*self._samples, self._render_last_frame()]


def select_signature_frames(frame_count: int) -> np.ndarray:
    """Returns the indices, of shape [T], of the frames that `FrameSampler` samples.

    Args:
        frame_count: The video's length.
    """
    stride = _INITIAL_FRAME_STRIDE
    while frame_count > stride * _MAX_SAMPLED_FRAME_COUNT:
        stride *= 2
    return np.r_[0:frame_count:stride, frame_count - 1]


def compute_signature(thumbnails: np.ndarray) -> str:
    """Returns a video's scene signature as text. Black bars do not affect it.

    Args:
        thumbnails: The sampled uint8 RGB frames, of shape [T, H, W, 3].
    """
    red, green, blue = np.moveaxis(_crop_black_bars(thumbnails).astype(np.int32), -1, 0)
    luma = (77 * red + 150 * green + 29 * blue) >> 8
    layouts = [
        Image.fromarray(frame.astype(np.uint8)).resize(LAYOUT_SIZE[::-1], Image.Resampling.BOX)
        for frame in (np.median(luma, axis=0), luma[0], luma[-1])
    ]
    # Most colors are near gray, so the chroma bins are narrowest there.
    chromas = np.stack([blue - luma, red - luma]) / _CHROMA_RANGE
    coordinates = luma / 256, *(0.5 + 0.5 * np.sign(chromas) * np.sqrt(np.abs(chromas)))
    bins = [
        (values * bin_count).astype(int).ravel()
        for values, bin_count in zip(coordinates, HISTOGRAM_SHAPE, strict=True)
    ]
    counts = np.bincount(
        np.ravel_multi_index(bins, HISTOGRAM_SHAPE, mode="clip"),
        minlength=_SIGNATURE_BYTES - _LAYOUT_BYTES,
    )
    histogram = np.rint(255 * np.sqrt(counts / luma.size)).astype(np.uint8)
    content = b"".join(layout.tobytes() for layout in layouts) + histogram.tobytes()
    return base64.b64encode(zlib.compress(content)).decode()


def decode_signatures(signatures: Iterable[str]) -> Signatures:
    """Decodes results of `compute_signature`.

    Args:
        signatures: Each video's signature. An empty or corrupt one decodes as zeros.
    """
    content = b"".join(map(_decode_signature, signatures))
    rows = np.frombuffer(content, np.uint8).reshape(-1, _SIGNATURE_BYTES)
    return Signatures(rows[:, :_LAYOUT_BYTES].reshape(-1, 3, *LAYOUT_SIZE), rows[:, _LAYOUT_BYTES:])


def load_cached_scene_data(key: str, compute: Callable[[], bytes]) -> bytes:
    """Returns a cache entry that derives from signatures, computing it on first use.

    Args:
        key: A fingerprint of the inputs of `compute`.
        compute: Returns the entry's content.
    """
    path = cache.get_cache_directory() / "scenes" / f"{SIGNATURE_VERSION}-{key[:2]}" / key
    if (content := cache.read_entry(path)) is None:
        content = compute()
        with contextlib.suppress(OSError):  # Prepared data must open with a read-only cache too.
            cache.write_entry(path, content)
    return content


def _decode_signature(signature: str) -> bytes:
    try:
        content = zlib.decompressobj().decompress(base64.b64decode(signature), _SIGNATURE_BYTES)
    except (TypeError, ValueError, zlib.error):
        content = b""
    return content.ljust(_SIGNATURE_BYTES, b"\0")


def _crop_black_bars(frames: np.ndarray) -> np.ndarray:
    is_lit = frames.max(axis=(0, 3)) > _MAX_BLACK_LEVEL
    rows, columns = (np.flatnonzero(is_lit.mean(axis) > _MIN_LIT_FRACTION) for axis in (1, 0))
    if min(len(rows), len(columns)) < _MIN_CONTENT_PIXELS:
        return frames
    return frames[:, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
