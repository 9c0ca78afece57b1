"""A video source whose clips are references to a table of decoded frames."""

from typing import Any, NoReturn

import jax
import numpy as np

from data_pipelines.common.arithmetic import ceil_divide
from data_pipelines.datasets.video_source import VideoSource, choose_crops
from data_pipelines.decoding.jpeg import compute_decoded_size
from data_pipelines.loader import Sampler
from data_pipelines.resident.references import FrameReference, Table

_TABLE_NAME = "frames"
# NumPy transposes 3-byte elements several times faster than an array with a channel axis.
_PIXEL_DTYPE = np.dtype("V3")


class _DeferredFrames:
    """Hides a reference from the sampler, so that any use of the pixels raises an error."""

    def __init__(self, reference: FrameReference) -> None:
        self.reference = reference

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("These frames are in device memory.")


class ResidentVideoSource(VideoSource):
    """A proxy whose `clips` makes the same random draws as a `VideoSource`, but decodes nothing.

    Attributes:
        frame_count: The total number of frames in all videos.
    """

    def __init__(self, source: VideoSource) -> None:
        """Initializes the proxy.

        Args:
            source: The source that the table is read from.
        """
        vars(self).update(vars(source), is_remote=False)
        self._frame_sizes = [
            compute_decoded_size(video.stored_size, self.short_side) for video in self.videos
        ]
        frame_counts = np.array([video.frame_count for video in self.videos], np.int64)
        self.frame_count = int(frame_counts.sum())
        self._row_offsets = np.append(0, (frame_counts * np.max(self._frame_sizes, 1)).cumsum())
        self._pixels_per_row = max(map(min, self._frame_sizes))

    def get_table(self, name: str) -> Table:
        """Returns the table of all decoded frames.

        Args:
            name: Ignored, since there is only one table.
        """
        row_count = int(self._row_offsets[-1])
        return Table(row_count, 3 * self._pixels_per_row, np.dtype(np.uint8), self._read_rows)

    def clips(
        self,
        index: int,
        frame_indices: np.ndarray,
        rng: np.random.Generator | None = None,
        crop_count: int = 1,
        squeeze: bool = False,
    ) -> Any:
        """Returns the result of `VideoSource.clips`, with a reference in place of the frames.

        Args:
            index: The video's index.
            frame_indices: The frames of each clip, of shape [clips, T].
            rng: If set, the crops are random.
            crop_count: The number of crops per clip.
            squeeze: Must be False, since the table stores each frame at one size.
        """
        if squeeze:
            raise ValueError("squeeze=True requires loader.cache=off.")
        # A list is faster than NumPy's reductions at this size.
        flat_indices = frame_indices.ravel().tolist()
        if min(flat_indices) < 0 or max(flat_indices) >= self.videos[index].frame_count:
            raise IndexError("A frame index is out of range.")
        height, width = size = self._frame_sizes[index]
        crop_size, corners = choose_crops(size, len(frame_indices), rng, crop_count)
        # Only the long side is cropped, so one coordinate of each corner is zero.
        offsets = corners[..., :1] + corners[..., 1:] + self._row_offsets[index]
        starts = (frame_indices[:, None] * max(size) + offsets).astype(np.int32)
        reference = FrameReference(
            table=_TABLE_NAME,
            padded_size=self.get_padded_size(is_random=rng is not None),
            starts=starts.reshape(-1, frame_indices.shape[1]),
            crop_layout=np.array([*crop_size, width > height], np.int32),
        )
        return {"frames": _DeferredFrames(reference), "size": np.array(crop_size, np.int32)}

    def _read_rows(self, start: int, stop: int) -> np.ndarray:
        rows = np.zeros((stop - start, self._pixels_per_row, 3), np.uint8)
        first_index, last_index = self._row_offsets.searchsorted([start, stop - 1], "right") - 1
        for index in range(first_index, last_index + 1):
            height, width = size = self._frame_sizes[index]
            video_start, video_stop = self._row_offsets[index : index + 2] - start
            frame_indices = np.arange(
                max(-video_start, 0) // max(size),
                ceil_divide(min(video_stop, len(rows)) - video_start, max(size)),
            )
            for frame_index, frame in self.iter_frames(index, frame_indices):
                pixel_rows = frame.view(_PIXEL_DTYPE)[..., 0]
                pixel_rows = pixel_rows.T if width > height else pixel_rows
                offset = video_start + frame_index * max(size)
                target = rows[max(offset, 0) : offset + len(pixel_rows), : min(size)]
                target.view(_PIXEL_DTYPE)[..., 0] = pixel_rows[max(-offset, 0) :][: len(target)]
        return rows.reshape(len(rows), -1)


def sample_references(
    sample: Sampler, source: ResidentVideoSource, index: int, rng: np.random.Generator
) -> Any:
    """Returns `sample`'s example, with a `FrameReference` for each array of frames.

    Args:
        sample: A method's sampler.
        source: The proxy to pass to `sample`.
        index: The video's index.
        rng: The random generator to pass to `sample`.
    """

    def unwrap_reference(leaf: Any) -> Any:
        return leaf.reference if isinstance(leaf, _DeferredFrames) else leaf

    return jax.tree.map(unwrap_reference, sample(source, index, rng))
