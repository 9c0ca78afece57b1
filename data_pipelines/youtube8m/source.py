"""Batched random access to feature records, by byte offset and without protobuf parsing."""

import dataclasses
import functools
import hashlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from data_pipelines.common.arithmetic import ceil_divide
from data_pipelines.common.errors import format_truncated_list
from data_pipelines.common.logging import log
from data_pipelines.resident.features import ResidentFeatureSource
from data_pipelines.youtube8m.quantization import ZERO_CODE, dequantize
from data_pipelines.youtube8m.ragged import RaggedArray, concatenate_ranges
from data_pipelines.youtube8m.record_table import RecordTable
from data_pipelines.youtube8m.schema import FRAMES_PER_SEGMENT, compute_frame_stride

_FINGERPRINT_LENGTH = 16


@dataclass(frozen=True, eq=False)
class FeatureSource:
    """N examples, each of which is a video or a segment of a video.

    Attributes:
        records: The records that contain the examples.
        record_indices: Each example's index into `records`, of shape [N].
        starts: Each example's first frame in its record, of shape [N].
        lengths: Each example's frame count, of shape [N].
        labels: Each example's positive class indices.
        rejected: For rated segments, each example's negative class indices. Classes in neither
            `labels` nor `rejected` are unrated.
    """

    records: RecordTable
    record_indices: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    labels: RaggedArray
    rejected: RaggedArray | None = None

    @classmethod
    def from_records(cls, records: RecordTable) -> "FeatureSource":
        """Creates a source with one example per record.

        Args:
            records: The records of the videos.
        """
        lengths = records.rows["frames"].astype(np.int32)
        return cls(
            records=records,
            record_indices=np.arange(len(lengths), dtype=np.int32),
            starts=np.zeros_like(lengths),
            lengths=lengths,
            labels=records.labels,
        )

    def __len__(self) -> int:
        return len(self.record_indices)

    def take(self, indices: np.ndarray) -> "FeatureSource":
        """Returns a source of the selected examples.

        Args:
            indices: Example indices of shape [K].
        """
        return FeatureSource(
            records=self.records,
            record_indices=self.record_indices[indices],
            starts=self.starts[indices],
            lengths=self.lengths[indices],
            labels=self.labels.take(indices),
            rejected=self.rejected and self.rejected.take(indices),
        )

    def deduplicate(self) -> "FeatureSource":
        """Drops examples with a repeated id, start and digest, as from two copies of a shard.

        Identical video files with different ids are kept.
        """
        keys = (self.records.ids[self.record_indices], self.starts, self.digests)
        order = np.lexsort(keys)
        equals_previous = np.all([key[order][1:] == key[order][:-1] for key in keys], axis=0)
        duplicate_indices = order[1:][equals_previous]
        if not len(duplicate_indices):
            return self
        duplicate_ids = format_truncated_list(self.get_ids(duplicate_indices))
        log.warning("Ignoring %d duplicate records: %s.", len(duplicate_indices), duplicate_ids)
        return self.take(np.setdiff1d(order, duplicate_indices))

    def merge(self, other: "FeatureSource") -> "FeatureSource":
        """Returns the examples of both sources, sorted by record and start.

        Args:
            other: Another subset of the source from which this one was taken.
        """
        rejected = None
        if self.rejected and other.rejected:
            rejected = _concatenate_rows(self.rejected, other.rejected)
        merged = FeatureSource(
            records=self.records,
            record_indices=np.append(self.record_indices, other.record_indices),
            starts=np.append(self.starts, other.starts),
            lengths=np.append(self.lengths, other.lengths),
            labels=_concatenate_rows(self.labels, other.labels),
            rejected=rejected,
        )
        return merged.take(np.lexsort((merged.starts, merged.record_indices)))

    def to_rated_segments(self) -> "FeatureSource":
        """Returns a source with one example per segment that has ratings."""
        ratings = self.records.ratings.take(self.record_indices)
        rating_starts, classes, is_positive = ratings.flatten().T
        # A key packs the record index and the start frame into 32 bits each.
        keys = np.repeat(self.record_indices, ratings.counts).astype(np.int64) << 32 | rating_starts
        order = np.argsort(keys, kind="stable")
        segment_keys, segment_indices = np.unique(keys[order], return_inverse=True)

        def group_classes(mask: np.ndarray) -> RaggedArray:
            counts = np.bincount(segment_indices[mask], minlength=len(segment_keys))
            return RaggedArray.from_counts(classes[order][mask], counts)

        record_indices = segment_keys >> 32
        frame_counts = self.records.rows["frames"][record_indices].astype(np.int64)
        starts = np.minimum(segment_keys & 0xFFFFFFFF, frame_counts)
        return FeatureSource(
            records=self.records,
            record_indices=record_indices,
            starts=starts,
            lengths=np.minimum(frame_counts - starts, FRAMES_PER_SEGMENT),
            labels=group_classes(is_positive[order] == 1),
            rejected=group_classes(is_positive[order] == 0),
        )

    def to_windows(self, window_size: int, stride: int) -> "FeatureSource":
        """Splits each video into sliding windows, up to the first that reaches its end.

        Args:
            window_size: The number of frames per window. A video's last window may be shorter.
            stride: The number of frames between the starts of consecutive windows.
        """
        counts_to_end = ceil_divide(np.maximum(self.lengths - window_size, 0), stride) + 1
        window_counts = np.minimum(counts_to_end, np.maximum(ceil_divide(self.lengths, stride), 1))
        repeated = self.take(np.repeat(np.arange(len(self)), window_counts))
        starts = concatenate_ranges(window_counts) * stride
        lengths = np.minimum(repeated.lengths - starts, window_size)
        return dataclasses.replace(repeated, starts=starts, lengths=lengths)

    def get_ids(self, indices: np.ndarray | slice = slice(None)) -> list[str]:
        """Returns the video id of each selected example.

        Args:
            indices: Example indices of shape [B], or a slice. Defaults to all examples.
        """
        ids = self.records.ids[self.record_indices[indices]]
        return [video_id.decode(errors="replace") for video_id in ids]

    def get_label_sets(self) -> list[tuple[int, ...]]:
        """Returns the positive class indices of each example."""
        labels = iter(self.labels.flatten().tolist())
        return [tuple(itertools.islice(labels, count)) for count in self.labels.counts.tolist()]

    def make_resident_source(self) -> ResidentFeatureSource:
        """Returns a view whose batches refer to tables in device memory."""
        return ResidentFeatureSource(self)

    def compute_fingerprints(self) -> dict[str, str]:
        """Maps each shard's relative path to a hash of the checksums of its examples."""
        paths = self.records.paths
        shard_indices = self.records.shard_indices[self.record_indices]
        checksums = self.records.rows["checksum"][self.record_indices]
        checksums_by_shard = np.split(checksums, np.flatnonzero(np.diff(shard_indices)) + 1)
        root = os.path.commonpath([os.path.dirname(path) for path in paths])
        relative_paths = (os.path.relpath(paths[index], root) for index in np.unique(shard_indices))
        fingerprints = (
            hashlib.sha256(shard_checksums.data).hexdigest()[:_FINGERPRINT_LENGTH]
            for shard_checksums in checksums_by_shard
        )
        return dict(zip(relative_paths, fingerprints, strict=False))

    @property
    def digests(self) -> np.ndarray:
        """The uint64 digest of each example's video, of shape [N]."""
        return self.records.rows["digest"][self.record_indices]

    @property
    def has_labels(self) -> np.ndarray:
        """Whether each example has a positive or negative class, of shape [N]."""
        return self.labels.counts + (self.rejected.counts if self.rejected else 0) > 0

    @functools.cached_property
    def max_length(self) -> int:
        """The frame count of the longest example, at least 1."""
        return int(self.lengths.max(initial=1))

    @functools.cached_property
    def _max_label_count(self) -> int:
        return max(
            int(labels.counts.max(initial=1)) for labels in (self.labels, self.rejected) if labels
        )

    def get_targets(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Returns "labels", and "rejected" for rated segments, as padded indices of shape [B, L].

        Args:
            indices: Example indices of shape [B].
        """
        targets = {"labels": self.labels, "rejected": self.rejected}
        return {
            name: labels.take(indices).to_padded(self._max_label_count)
            for name, labels in targets.items()
            if labels
        }

    def read_means(self, indices: np.ndarray, audio: bool) -> np.ndarray:
        """Returns float32 mean features of shape [B, D], from records of either level.

        Args:
            indices: Example indices of shape [B].
            audio: Whether to append the audio features to the RGB features.
        """
        if not self.records.schema.has_frames:
            return self.records.read_means(self.record_indices[indices], audio)
        mean_codes = np.full((len(indices), self._get_feature_dim(audio)), ZERO_CODE, np.float32)
        spans = np.column_stack([self.starts[indices], self.lengths[indices]]).tolist()
        for row, columns, frames in self._iter_frame_views(indices, audio):
            start, length = spans[row]
            if length:
                mean_codes[row, columns] = frames[start : start + length].sum(0, np.uint32) / length
        return dequantize(mean_codes)

    def read_frames(
        self, indices: np.ndarray, frame_indices: np.ndarray, audio: bool
    ) -> np.ndarray:
        """Returns the uint8 codes of the selected frames, of shape [B, T, D].

        Args:
            indices: Example indices of shape [B].
            frame_indices: Frame indices of shape [B, T], relative to each example's start. They
                are clipped to the record's last frame.
            audio: Whether to append the audio features to the RGB features.
        """
        codes = np.full((*frame_indices.shape, self._get_feature_dim(audio)), ZERO_CODE, np.uint8)
        frame_indices = frame_indices + self.starts[indices, None]
        for row, columns, frames in self._iter_frame_views(indices, audio):
            codes[row, :, columns] = frames[np.minimum(frame_indices[row], len(frames) - 1)]
        return codes

    def _get_feature_dim(self, audio: bool) -> int:
        return self.records.schema.rgb + (self.records.schema.audio if audio else 0)

    def _iter_frame_views(
        self, indices: np.ndarray, audio: bool
    ) -> Iterator[tuple[int, slice, np.ndarray]]:
        """Yields (batch row, feature columns, [T, D] view of the payload) for each modality."""
        rgb_dim = self.records.schema.rgb
        audio_dim = self.records.schema.audio if audio else 0
        payloads = self.records.iter_payloads(self.record_indices[indices])
        for row, payload, frame_count, rgb_offset, audio_offset in payloads:
            modalities = (0, rgb_dim, rgb_offset), (rgb_dim, audio_dim, audio_offset)
            for first_column, feature_dim, offset in modalities:
                if feature_dim and offset and frame_count:
                    strides = compute_frame_stride(feature_dim), 1
                    view = np.ndarray(
                        (frame_count, feature_dim), np.uint8, payload, offset, strides
                    )
                    yield row, slice(first_column, first_column + feature_dim), view


def _concatenate_rows(first: RaggedArray, second: RaggedArray) -> RaggedArray:
    """Concatenates two ragged arrays that share their `values`."""
    return RaggedArray(
        first.values, np.append(first.starts, second.starts), np.append(first.counts, second.counts)
    )
