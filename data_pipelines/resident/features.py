"""A source of YouTube-8M records whose features and labels are references to tables."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from data_pipelines.resident.references import RowReference, Table

if TYPE_CHECKING:
    from data_pipelines.youtube8m.source import FeatureSource


class ResidentFeatureSource:
    """A proxy with the members of `FeatureSource` that `load_feature_batch` uses."""

    def __init__(self, source: FeatureSource) -> None:
        """Initializes the proxy.

        Args:
            source: The source that the tables are read from.
        """
        self.lengths = source.lengths
        self.max_length = source.max_length
        self._source = source
        self._targets = source.get_targets(np.arange(1))
        self._has_audio = False

    def __len__(self) -> int:
        return len(self._source)

    def read_means(self, indices: np.ndarray, audio: bool) -> RowReference:
        """Returns a reference to the mean features, of shape [B, D].

        Args:
            indices: Example indices of shape [B].
            audio: Whether the features include audio.
        """
        self._has_audio = audio
        return RowReference("means", indices.astype(np.int32))

    def read_frames(
        self, indices: np.ndarray, frame_indices: np.ndarray, audio: bool
    ) -> RowReference:
        """Returns a reference to the quantized frame features, of shape [B, T, D].

        Args:
            indices: Example indices of shape [B].
            frame_indices: Indices of shape [B, T], from each example's start. Indices past the
                end of a video refer to its last frame.
            audio: Whether the features include audio.
        """
        self._has_audio = audio
        _, video_indices, row_offsets = self._video_layout
        first_rows = row_offsets[video_indices[indices, None]]
        stop_rows = row_offsets[video_indices[indices, None] + 1]
        rows = np.minimum(
            first_rows + self._source.starts[indices, None] + frame_indices, stop_rows - 1
        )
        return RowReference("frames", rows.astype(np.int32))

    def get_targets(self, indices: np.ndarray) -> dict[str, RowReference]:
        """Returns references to the target arrays, each of shape [B, K], by name.

        Args:
            indices: Example indices of shape [B].
        """
        return {name: RowReference(name, indices.astype(np.int32)) for name in self._targets}

    def get_table(self, name: str) -> Table:
        """Returns a table that a batch references.

        Args:
            name: "frames", "means", or the name of a target array.
        """
        source = self._source
        audio = self._has_audio
        feature_dim = source.records.schema.rgb + (source.records.schema.audio if audio else 0)
        if name == "frames":
            row_count = int(self._video_layout[2][-1])
            return Table(row_count, feature_dim, np.dtype(np.uint8), self._read_frames)

        def read_rows(start: int, stop: int) -> np.ndarray:
            indices = np.arange(start, stop)
            if name == "means":
                return source.read_means(indices, audio)
            return source.get_targets(indices)[name]

        if name == "means":
            return Table(len(source), feature_dim, np.dtype(np.float32), read_rows)
        return Table(len(source), self._targets[name].shape[1], np.dtype(np.int32), read_rows)

    @functools.cached_property
    def _video_layout(self) -> tuple[FeatureSource, np.ndarray, np.ndarray]:
        """The distinct records, each example's record index, and the records' row offsets."""
        record_indices, video_indices = np.unique(self._source.record_indices, return_inverse=True)
        videos = self._source.from_records(self._source.records).take(record_indices)
        row_counts = videos.lengths.clip(min=1)  # A record without frames reads as a zero frame.
        return videos, video_indices, np.append(0, row_counts.cumsum(dtype=np.int64))

    def _read_frames(self, start: int, stop: int) -> np.ndarray:
        videos, _, row_offsets = self._video_layout
        first_index, last_index = row_offsets.searchsorted([start, stop - 1], "right") - 1
        rows = [
            videos.read_frames(np.array([index]), np.arange(row_count)[None], self._has_audio)[0]
            for index, row_count in enumerate(
                np.diff(row_offsets[first_index : last_index + 2]), first_index
            )
        ]
        return np.concatenate(rows)[start - row_offsets[first_index] :][: stop - start]
