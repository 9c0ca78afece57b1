"""Motion signatures: temporal differences of a video's lowest DCT coefficients, at 8 Hz.

Two recordings from one fixed camera have similar frames, but only a copy also has similar changes.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from data_pipelines.decoding.base import Frame, FrameReader, UnreadableVideoError
from data_pipelines.sampling.fixed_rate import count_samples_per_frame

SAMPLES_PER_SECOND = 8
DCT_SIZE = 5
"""The number of DCT coefficients per axis of a frame."""
THUMBNAIL_SIZE = 32
"""The side, in pixels, of the grayscale image that the DCT is applied to."""
PIXEL_CENTERS = (np.arange(THUMBNAIL_SIZE) + 0.5) / THUMBNAIL_SIZE

_MAX_BORDER_RANGE_GRAY_LEVELS = 12
_CODE_STEPS_PER_OCTAVE = 12.0
_CODE_SCALE_GRAY_LEVELS = 0.02


def make_dct_basis(coordinates: np.ndarray) -> np.ndarray:
    """Evaluates the DCT basis functions, which have a mean square of 1 on [0, 1].

    Args:
        coordinates: Positions along an axis, of shape [N]. The basis is zero outside [0, 1].

    Returns:
        A float32 array of shape [DCT_SIZE, N].
    """
    basis = np.cos(np.pi * np.arange(DCT_SIZE)[:, None] * coordinates) * np.sqrt(2)
    basis[0] = 1
    return (basis * ((coordinates >= 0) & (coordinates <= 1))).astype(np.float32)


_DCT_MATRIX = make_dct_basis(PIXEL_CENTERS) / THUMBNAIL_SIZE


class RecordedMetadata(NamedTuple):
    """The properties of a video that are known only after decoding it.

    Attributes:
        duration_seconds: The duration, including that of the last frame.
        size: The source's height and width in pixels.
        content_fractions: The fractions of the height and width inside symmetric, uniform borders.
        is_corrupt: Whether the decoder reported corrupt data.
    """

    duration_seconds: float
    size: tuple[int, int]
    content_fractions: tuple[float, float]
    is_corrupt: bool


class MotionRecorder:
    """Accumulates the motion signature of the frames that pass through `record_frames`."""

    def __init__(self) -> None:
        self._coefficients: list[np.ndarray] = []
        self._max_thumbnail = np.zeros((THUMBNAIL_SIZE, THUMBNAIL_SIZE), np.uint8)
        self._min_thumbnail = np.full((THUMBNAIL_SIZE, THUMBNAIL_SIZE), 255, np.uint8)
        self._duration_seconds = 0.0
        self._reader: FrameReader | None = None
        self._size = 0, 0

    def record_frames(self, frames: Iterable[Frame], max_seconds: float) -> Iterator[Frame]:
        """Yields `frames` unchanged, and records their motion.

        Args:
            frames: A video's frames, in display order.
            max_seconds: The longest duration to accept.

        Raises:
            UnreadableVideoError: If the video is longer than `max_seconds`.
        """
        counted_frames = count_samples_per_frame(frames, 1 / SAMPLES_PER_SECOND)
        for frame_index, (frame, sample_count) in enumerate(counted_frames):
            if frame_index == 0:
                start_seconds = frame.time
            if len(self._coefficients) + sample_count > max_seconds * SAMPLES_PER_SECOND:
                raise UnreadableVideoError(
                    f"duration exceeds the limit of {max_seconds / 3600:g} hours"
                )
            if sample_count:
                self._record_samples(frame, sample_count)
            self._duration_seconds = frame.time + frame.duration - start_seconds
            self._reader = frame.reader
            yield frame

    def encode_motion(self, second_count: int) -> np.ndarray:
        """Quantizes the differences between consecutive samples on a logarithmic scale.

        Args:
            second_count: The length T to truncate or zero-pad the signature to.

        Returns:
            An int8 array of shape [T, SAMPLES_PER_SECOND, DCT_SIZE**2].
        """
        changes = np.zeros((second_count * SAMPLES_PER_SECOND, DCT_SIZE * DCT_SIZE), np.float32)
        differences = np.diff(self._coefficients, axis=0)[: len(changes)]
        changes[: len(differences)] = differences
        magnitudes = np.log2(1 + np.abs(changes) / _CODE_SCALE_GRAY_LEVELS) * _CODE_STEPS_PER_OCTAVE
        codes = np.copysign(magnitudes.round().clip(0, 127), changes).astype("i1")
        return codes.reshape(second_count, SAMPLES_PER_SECOND, -1)

    def get_metadata(self) -> RecordedMetadata:
        """Returns the metadata of the frames recorded so far."""
        return RecordedMetadata(
            duration_seconds=round(float(self._duration_seconds), 3) or 1 / SAMPLES_PER_SECOND,
            size=self._reader.size if self._reader else self._size,
            content_fractions=(self._get_content_fraction(1), self._get_content_fraction(0)),
            is_corrupt=bool(self._reader and self._reader.corruption_reason),
        )

    def _record_samples(self, frame: Frame, sample_count: int) -> None:
        image = Image.fromarray(frame.render()).convert("L")
        thumbnail = np.asarray(image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BOX))
        self._size = image.height, image.width
        np.maximum(self._max_thumbnail, thumbnail, out=self._max_thumbnail)
        np.minimum(self._min_thumbnail, thumbnail, out=self._min_thumbnail)
        self._coefficients += [(_DCT_MATRIX @ thumbnail @ _DCT_MATRIX.T).ravel()] * sample_count

    def _get_content_fraction(self, reduced_axis: int) -> float:
        ranges = self._max_thumbnail.max(reduced_axis) - self._min_thumbnail.min(reduced_axis)
        is_content = ranges > _MAX_BORDER_RANGE_GRAY_LEVELS
        border_width = min(is_content.argmax(), is_content[::-1].argmax())
        return float(1 - 2 * border_width / THUMBNAIL_SIZE)


def decode_motion(codes: np.ndarray) -> np.ndarray:
    """Inverts `MotionRecorder.encode_motion`.

    Args:
        codes: An int8 array of shape [T, SAMPLES_PER_SECOND, DCT_SIZE**2].

    Returns:
        The changes in gray levels: float32 of shape [T * SAMPLES_PER_SECOND, DCT_SIZE**2].
    """
    values = codes.reshape(-1, DCT_SIZE * DCT_SIZE).astype(np.float32)
    magnitudes = (np.exp2(np.abs(values) / _CODE_STEPS_PER_OCTAVE) - 1) * _CODE_SCALE_GRAY_LEVELS
    return np.copysign(magnitudes, values)
