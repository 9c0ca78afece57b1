"""Random access to stored videos, decoding only the requested frames."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict

import numpy as np

from data_pipelines.common.errors import InputError
from data_pipelines.decoding.base import Size, UnreadableVideoError
from data_pipelines.decoding.jpeg import compute_decoded_size, decode_into
from data_pipelines.metadata import Video, VideoCollection
from data_pipelines.records.stored_frames import read_stored_frames
from data_pipelines.storage.paths import is_local

MAX_CROP_ASPECT_RATIO = 4 / 3
"""Frames are cropped to this ratio on the host, since augmentation rarely samples wider crops."""


class Clips(TypedDict):
    """Clips of one video, padded to a height and width that are the same for every video.

    Attributes:
        frames: uint8 frames of shape [clips, T, H, W, 3], with the content at the top left.
        size: The height and width of the content, of shape [2].
    """

    frames: np.ndarray
    size: np.ndarray


class VideoSource:
    """An indexable subset of a collection's videos, whose frames are decoded on demand.

    Attributes:
        videos: The metadata of each video.
        classes: The collection's class names.
        directory: The directory that the videos' record files are relative to.
        short_side: The minimum shorter side of decoded frames, unless they are stored smaller.
        is_remote: Whether `directory` is in an object store.
    """

    def __init__(
        self, collection: VideoCollection, videos: Sequence[Video], short_side: int
    ) -> None:
        """Initializes the source without reading any frames.

        Args:
            collection: The collection that stores the videos.
            videos: The videos to expose, in index order.
            short_side: The minimum shorter side of decoded frames, in pixels.
        """
        self.videos = tuple(videos)
        self.classes = collection.classes
        self.directory = collection.directory
        self.short_side = short_side
        self.is_remote = not is_local(collection.directory)
        self._class_indices = {name: index for index, name in enumerate(collection.classes)}
        self._frames_key = collection.frames_key

    def __len__(self) -> int:
        return len(self.videos)

    def __getitem__(self, index: int) -> Video:
        return self.videos[index]

    def replace_videos(self, videos: Sequence[Video]) -> "VideoSource":
        """Returns a source with the same settings and different videos.

        Args:
            videos: Videos of the same collection.
        """
        return VideoSource(self.to_collection(), videos, self.short_side)

    def to_collection(self) -> VideoCollection:
        """Returns a collection of only this source's videos."""
        return VideoCollection(
            self.directory, self.videos, self.classes, frames_key=self._frames_key
        )

    def take(self, indices: np.ndarray) -> "VideoSource":
        """Returns a source of the selected videos.

        Args:
            indices: Video indices of shape [K].
        """
        return self.replace_videos([self.videos[index] for index in indices])

    def merge(self, other: "VideoSource") -> "VideoSource":
        """Returns a source of the videos of both sources, sorted by id.

        Args:
            other: A source of the same collection.
        """
        return self.replace_videos(sorted(self.videos + other.videos, key=lambda video: video.id))

    def get_ids(self, indices: np.ndarray) -> list[str]:
        """Returns the ids of the selected videos.

        Args:
            indices: Video indices of shape [K].
        """
        return [self.videos[index].id for index in indices]

    @property
    def digests(self) -> np.ndarray:
        """Each video's uint64 content digest, of shape [N]."""
        return np.array([int(video.digest, 16) for video in self.videos], np.uint64)

    @property
    def has_labels(self) -> np.ndarray:
        """Whether each video has a label, of shape [N]."""
        return np.array([bool(video.labels) for video in self.videos], bool)

    def get_label_sets(self) -> list[tuple[str, ...]]:
        """Returns the class names of each video."""
        return [video.labels for video in self.videos]

    def get_multi_hot_labels(self, index: int) -> np.ndarray:
        """Returns a boolean array of shape [len(classes)], all False for an unlabeled video.

        Args:
            index: The video's index.
        """
        multi_hot = np.zeros(len(self.classes), bool)
        multi_hot[[self._class_indices[label] for label in self.videos[index].labels]] = True
        return multi_hot

    def clips(
        self,
        index: int,
        frame_indices: np.ndarray,
        rng: np.random.Generator | None = None,
        crop_count: int = 1,
        squeeze: bool = False,
    ) -> Clips:
        """Decodes and crops clips of one video.

        Args:
            index: The video's index.
            frame_indices: The frames of each clip, of shape [clips, T].
            rng: If set, each clip is a random crop that augmentation crops further. If None, the
                crops are deterministic squares.
            crop_count: The number of crops per clip. Without `rng`, a single crop is centered, and
                several are evenly spaced along the frame's longer side.
            squeeze: Whether to resize the frames with `compute_squeezed_size` before cropping.

        Returns:
            Clips whose frames have shape [clips * crop_count, T, H, W, 3].

        Raises:
            InputError: If a stored frame is corrupt.
        """
        video = self.videos[index]
        size = compute_decoded_size(video.stored_size, self.short_side)
        padded_size = self.get_padded_size(is_random=rng is not None)
        with self._translate_decode_errors(index):
            encoded_frames = self.read_encoded_frames(index, frame_indices)
            return decode_clips(
                encoded_frames,
                frame_indices,
                compute_squeezed_size(size) if squeeze else size,
                padded_size=padded_size,
                rng=rng,
                crop_count=crop_count,
            )

    def iter_frames(
        self, index: int, frame_indices: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each distinct frame index with its uncropped frame, in a reused [H, W, 3] buffer.

        Args:
            index: The video's index.
            frame_indices: The frames to decode, of any shape.
        """
        size = compute_decoded_size(self.videos[index].stored_size, self.short_side)
        frame = np.empty((*size, 3), np.uint8)
        with self._translate_decode_errors(index):
            for frame_index, encoded in self.read_encoded_frames(index, frame_indices).items():
                decode_into(encoded, frame)
                yield frame_index, frame

    def get_padded_size(self, is_random: bool) -> Size:
        """Returns the padded height and width of the frames that `clips` returns.

        Args:
            is_random: Whether `clips` is called with an `rng`.
        """
        return self._random_crop_padded_size if is_random else self._square_padded_size

    @contextlib.contextmanager
    def _translate_decode_errors(self, index: int) -> Iterator[None]:
        try:
            yield
        except UnreadableVideoError as error:
            raise InputError(
                f"{self.videos[index].id} in {self.directory} has a corrupt frame: {error}. "
                "Rebuild its records."
            ) from None

    def read_encoded_frames(self, index: int, frame_indices: np.ndarray) -> dict[int, bytes]:
        """Returns encoded frames by frame index.

        Args:
            index: The video's index.
            frame_indices: The frames to read, of any shape.
        """
        return read_stored_frames(
            self.directory, self._frames_key, self.videos[index], frame_indices
        )

    @functools.cached_property
    def _decoded_sizes(self) -> set[Size]:
        return {compute_decoded_size(video.stored_size, self.short_side) for video in self.videos}

    @functools.cached_property
    def _random_crop_padded_size(self) -> Size:
        sizes = (_compute_crop_size(size, MAX_CROP_ASPECT_RATIO) for size in self._decoded_sizes)
        heights, widths = zip(*sizes, strict=True)
        return max(heights), max(widths)

    @functools.cached_property
    def _square_padded_size(self) -> Size:
        side = max(map(min, self._decoded_sizes))
        return side, side


def decode_clips(
    encoded_frames: Mapping[int, bytes],
    frame_indices: np.ndarray,
    size: Size,
    padded_size: Size,
    rng: np.random.Generator | None = None,
    crop_count: int = 1,
) -> Clips:
    """Decodes and crops clips of one video, and pads them with zeros.

    Args:
        encoded_frames: Encoded images by frame index.
        frame_indices: The frames of each clip, of shape [clips, T].
        size: The height and width at which frames are decoded.
        padded_size: The padded height and width.
        rng: If set, the crops are random. See `VideoSource.clips`.
        crop_count: The number of crops per clip.

    Returns:
        Clips whose frames have shape [clips * crop_count, T, *padded_size, 3].
    """
    crop_size, all_corners = choose_crops(size, len(frame_indices), rng, crop_count)
    height, width = crop_size
    allocate = np.empty if crop_size == padded_size else np.zeros
    clip_count, frame_count = frame_indices.shape
    frames = allocate((clip_count, crop_count, frame_count, *padded_size, 3), np.uint8)
    # Clips of one video share frames, so each frame is decoded once and copied to its targets.
    targets_by_frame = defaultdict(list)
    for crops, clip_frame_indices, corners in zip(
        frames, frame_indices.tolist(), all_corners.tolist(), strict=True
    ):
        for crop, corner in zip(crops[..., :height, :width, :], corners, strict=True):
            for target, frame_index in zip(crop, clip_frame_indices, strict=True):
                targets_by_frame[frame_index].append((target, *corner))
    can_decode_in_place = size == crop_size and width == padded_size[1]
    buffer = np.empty((*size, 3), np.uint8)
    for frame_index, targets in targets_by_frame.items():
        full_frame = targets.pop()[0] if can_decode_in_place else buffer
        decode_into(encoded_frames[frame_index], full_frame)
        for target, top, left in targets:
            target[...] = full_frame[top : top + height, left : left + width]
    return {"frames": frames.reshape(-1, *frames.shape[2:]), "size": np.array(crop_size, np.int32)}


def compute_squeezed_size(size: Size) -> Size:
    """Shortens a frame's longer side by a factor of up to 13/7, which makes 16:9 square.

    Args:
        size: The frame's height and width.
    """
    height, width = (max(squeeze_length(length), min(size)) for length in size)
    return height, width


def squeeze_length(length: int) -> int:
    """Returns the shortest length that `compute_squeezed_size` resizes a side to.

    Args:
        length: The side in pixels. It may be a symbolic dimension.
    """
    return length * 7 // 13


def choose_crops(
    size: Size, clip_count: int, rng: np.random.Generator | None, crop_count: int
) -> tuple[Size, np.ndarray]:
    """Chooses crops along a frame's longer side.

    Args:
        size: The frame's height and width.
        clip_count: The number of clips.
        rng: If set, the crops are random. If None, they are evenly spaced squares.
        crop_count: The number of crops per clip.

    Returns:
        The crop size, and the top-left corners of shape [clip_count, crop_count, 2].
    """
    crop_size = _compute_crop_size(size, MAX_CROP_ASPECT_RATIO if rng else 1.0)
    shape = clip_count, crop_count, 2
    if size == crop_size:
        return crop_size, np.zeros(shape, int)
    max_corner = np.subtract(size, crop_size)
    if rng:
        return crop_size, rng.integers(max_corner + 1, size=shape)
    if crop_count == 1:
        return crop_size, np.broadcast_to(max_corner // 2, shape)
    corners = max_corner * np.arange(crop_count)[:, None] // (crop_count - 1)
    return crop_size, np.broadcast_to(corners, shape)


def _compute_crop_size(size: Size, max_aspect_ratio: float) -> Size:
    max_side = math.ceil(min(size) * max_aspect_ratio)
    if max_aspect_ratio > 1:
        max_side += 1  # Allows for rounding in the frame's size.
    return min(size[0], max_side), min(size[1], max_side)
