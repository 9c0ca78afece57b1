"""A table of the records of many shards, which reads payloads and verifies their checksums."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import google_crc32c
import numpy as np

from data_pipelines.common.open_files import OpenFiles
from data_pipelines.common.read_gate import ReadGate
from data_pipelines.records import tfrecord
from data_pipelines.storage import filesystem
from data_pipelines.storage.mirror import Mirror
from data_pipelines.youtube8m.ragged import RaggedArray
from data_pipelines.youtube8m.schema import FLOAT32_BYTES, Schema
from data_pipelines.youtube8m.shard_index import ShardIndex

_RECORDS_PER_CHUNK = 64
"""This many video-level records stay in the CPU cache between the read and the copy."""
_read_gate = ReadGate()


@dataclass(frozen=True, eq=False)
class RecordTable:
    """The N records of several shards, in file order.

    Attributes:
        schema: The schema that all records share.
        paths: The paths of the shards.
        mirror: Resolves `paths` to local copies, where shards are mirrored.
        shard_indices: Each record's index into `paths`, of shape [N].
        rows: Each record's `ROW_DTYPE` entry, of shape [N].
        ids: The video ids as byte strings, of shape [N].
        labels: Each record's class indices.
        ratings: Each record's segment ratings, as (start, class index, is positive).
    """

    schema: Schema
    paths: Sequence[str]
    mirror: Mirror
    shard_indices: np.ndarray
    rows: np.ndarray
    ids: np.ndarray
    labels: RaggedArray
    ratings: RaggedArray

    @classmethod
    def from_indexes(
        cls,
        schema: Schema,
        paths: Sequence[str],
        indexes: Sequence[ShardIndex],
        mirrored_paths: Collection[str] = (),
    ) -> "RecordTable":
        """Concatenates the indexes of several shards.

        Args:
            schema: The schema that all records share.
            paths: The paths of the shards.
            indexes: The index of each shard in `paths`.
            mirrored_paths: The remote shards to read from a local copy.
        """
        rows = np.concatenate([index.rows for index in indexes])
        labels = np.concatenate([index.labels for index in indexes])
        ratings = np.concatenate([index.ratings for index in indexes])
        record_counts = [len(index.rows) for index in indexes]
        return cls(
            schema=schema,
            paths=paths,
            mirror=Mirror(paths, mirrored_paths),
            shard_indices=np.repeat(np.arange(len(paths), dtype=np.int32), record_counts),
            rows=rows,
            ids=np.concatenate([index.ids for index in indexes]),
            labels=RaggedArray.from_counts(labels, rows["labels"]),
            ratings=RaggedArray.from_counts(ratings, rows["ratings"]),
        )

    def format_location(self, record_index: int) -> str:
        """Returns a record's shard path and byte offset, for error messages.

        Args:
            record_index: The index of the record.
        """
        path = self.paths[self.shard_indices[record_index]]
        return f"{path}, byte {self.rows['position'][record_index]}"

    def iter_payloads(
        self, record_indices: np.ndarray
    ) -> Iterator[tuple[int, bytes, int, int, int]]:
        """Reads and verifies records, in file order.

        Args:
            record_indices: The records to read, of shape [B].

        Returns:
            An iterator of (index into `record_indices`, payload, frame count, RGB offset, audio
            offset).
        """
        order = np.argsort(record_indices, kind="stable")
        rows = self.rows.take(record_indices[order])
        chunks = self._read_chunks(record_indices[order], rows, chunk_size=1)
        columns = (rows[name].tolist() for name in ("frames", "rgb_at", "audio_at"))
        return zip(order.tolist(), itertools.chain.from_iterable(chunks), *columns, strict=True)

    def read_means(self, record_indices: np.ndarray, audio: bool) -> np.ndarray:
        """Reads and verifies video-level records, as float32 features of shape [B, D].

        Args:
            record_indices: The records to read, of shape [B].
            audio: Whether to append the audio features. Missing audio is filled with zeros.
        """
        with _read_gate.enter() as report_progress:
            return self._gather_means(record_indices, audio, report_progress)

    def _gather_means(
        self, record_indices: np.ndarray, audio: bool, report_progress: Callable[[], object]
    ) -> np.ndarray:
        """Copies features per chunk: Python code per record would cost more than the read."""
        order = np.argsort(record_indices, kind="stable")
        rows = self.rows.take(record_indices[order])
        rgb_bytes = FLOAT32_BYTES * self.schema.rgb
        audio_bytes = FLOAT32_BYTES * self.schema.audio if audio else 0
        means = np.empty((len(record_indices), rgb_bytes + audio_bytes), np.uint8)

        # A chunk's buffer starts with the zeros for missing audio, followed by its payloads.
        zeros = bytes(audio_bytes)
        lengths = rows["length"].astype(np.int64)
        starts = lengths.cumsum() - lengths
        chunk_starts = starts[::_RECORDS_PER_CHUNK].repeat(_RECORDS_PER_CHUNK)[: len(starts)]
        starts += len(zeros) - chunk_starts
        audio_starts = np.where(rows["audio_at"], starts + rows["audio_at"], 0)
        destinations = [
            (means[:, :rgb_bytes], starts + rows["rgb_at"]),
            (means[:, rgb_bytes:], audio_starts * audio),
        ]
        chunks = self._read_chunks(record_indices[order], rows, _RECORDS_PER_CHUNK)
        for chunk_index, chunk in enumerate(chunks):
            buffer = b"".join([zeros, *chunk])
            span = slice(chunk_index * _RECORDS_PER_CHUNK, (chunk_index + 1) * _RECORDS_PER_CHUNK)
            for columns, offsets in destinations:
                shape = len(buffer) - columns.shape[1] + 1, columns.shape[1]
                sliding_windows = np.ndarray(shape, np.uint8, buffer, strides=(1, 1))
                columns[order[span]] = sliding_windows[offsets[span]]
            report_progress()
        return means.view("<f4")

    def _read_chunks(
        self, record_indices: np.ndarray, rows: np.ndarray, chunk_size: int
    ) -> Iterator[list[bytes]]:
        """Yields the verified payloads of `record_indices`, whose index entries are `rows`."""
        paths, is_local = self.mirror.resolve_paths()
        fetch_ranges = functools.partial(_fetch_ranges, paths)
        read_ranges = self._local_files.read_ranges if is_local else fetch_ranges
        starts = rows["position"] + tfrecord.HEADER_BYTES
        payloads = read_ranges(self.shard_indices[record_indices], starts, rows["length"])
        checksums = rows["checksum"].tolist()
        for chunk_start in range(0, len(record_indices), chunk_size):
            chunk = list(itertools.islice(payloads, chunk_size))
            actual = list(map(google_crc32c.value, chunk))
            expected = checksums[chunk_start : chunk_start + chunk_size]
            if actual != expected:
                index = int(np.not_equal(actual, expected).argmax())
                row = rows[chunk_start + index]
                path = paths[self.shard_indices[record_indices[chunk_start + index]]]
                cause = "truncated" if len(chunk[index]) < row["length"] else "corrupt"
                raise tfrecord.make_corruption_error(path, cause, row["position"])
            yield chunk

    @functools.cached_property
    def _local_files(self) -> OpenFiles:
        return OpenFiles(self.mirror.resolve_paths()[0])


def _fetch_ranges(
    paths: Sequence[str], shard_indices: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> Iterator[bytes]:
    """Reads byte ranges of remote shards with concurrent requests."""
    range_paths = (paths[index] for index in shard_indices)
    ranges = list(zip(range_paths, starts.tolist(), lengths.tolist(), strict=True))
    unique_ranges = list(dict.fromkeys(ranges))  # The segments of a video share its record.
    payloads = filesystem.map_requests(
        lambda byte_range: filesystem.read_range(*byte_range), unique_ranges, is_remote=True
    )
    return map(dict(zip(unique_ranges, payloads, strict=True)).__getitem__, ranges)
