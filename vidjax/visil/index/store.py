"""The files of an index. Arrays are append-only, and a catalog record then commits each video.

docs/reference/stored-formats.md describes the format.
"""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from etils import epath

from data_pipelines.common.arithmetic import ceil_divide
from data_pipelines.common.errors import InputError
from data_pipelines.common.types import ArrayMapping
from data_pipelines.storage import atomic, outputs, serialization
from data_pipelines.storage.serialization import decode_record, encode_record
from vidjax.models.visil import Regions
from vidjax.visil.deduplication.motion_signature import DCT_SIZE, SAMPLES_PER_SECOND

FORMAT_VERSION = 2
FRAMES_PER_WINDOW = 4
"""The number of frames that each vector of the shortlist stage summarizes."""
MANIFEST_FILE_NAME = "index.json"
MODEL_FILE_NAME = "model.npz"

_MARKER_FILE_NAME = ".vidjax-index"
_GENERATION_FILE_PATTERN = re.compile(
    r"(videos|codes|motion|weights|windows|whitening)-\d+\.(jsonl|bin)"
)


class IndexItem(msgspec.Struct, frozen=True):
    """The metadata of an indexed video.

    Attributes:
        id: The video's name in results.
        path: The file or frame directory. None for an array or a video in records.
        root: The directory in which the video was discovered. None for an array.
        time_range: "START-END" in seconds, or empty if the entire file is indexed.
        stat_fingerprint: A fingerprint of the source files' `FileVersion`s. For a source without
            timestamps, the fingerprint ends in "@FPS".
        digest: A digest of the content.
        frame_count: The number of indexed frames, at one per second.
        duration_seconds: The video's duration.
        size: The source's height and width in pixels.
        content_fractions: The fractions of the height and the width inside the borders.
        byte_count: The size of the source.
        is_corrupt: Whether the decoder reported corrupt data.
    """

    id: str = msgspec.field(name="id")
    path: str | None = msgspec.field(name="path")
    root: str | None = msgspec.field(name="root")
    time_range: str = msgspec.field(name="stretch", default="")
    stat_fingerprint: str = msgspec.field(name="stamp", default="")
    digest: str = msgspec.field(name="digest", default="")
    frame_count: int = msgspec.field(name="frames", default=0)
    duration_seconds: float = msgspec.field(name="seconds", default=0.0)
    size: tuple[int, int] = msgspec.field(name="size", default=(0, 0))
    content_fractions: tuple[float, float] = msgspec.field(name="shown", default=(1.0, 1.0))
    byte_count: int = msgspec.field(name="bytes", default=0)
    is_corrupt: bool = msgspec.field(name="damaged", default=False)

    @property
    def start_seconds(self) -> float:
        """The start of the video within its file."""
        return float(self.time_range.partition("-")[0] or 0)

    @property
    def key(self) -> tuple[str, str]:
        """The identity of the source. A new video replaces one with the same key."""
        return (self.path, self.time_range) if self.path else (self.id, f"in {self.root}")


class Manifest(msgspec.Struct, frozen=True):
    """The contents of index.json.

    Attributes:
        model_identity: The `SimilarityModel.identity` of the model that encoded the videos.
        generation: The suffix of the catalog, codes and motion files. Compaction increments it.
        whitening_generation: The suffix of the whitening, and of the derived weights and windows.
        frame_count_at_fit: The number of frames in the files when the whitening was fitted.
        removed_frame_count_at_fit: How many of those frames belonged to removed videos.
        code_shape: The shape [R, D] of a frame's codes. Empty until a video is added.
        format_version: The version that the index was created with, which updates preserve.
    """

    model_identity: str = msgspec.field(name="model")
    generation: int = msgspec.field(name="generation", default=0)
    whitening_generation: int = msgspec.field(name="fit", default=0)
    frame_count_at_fit: int = msgspec.field(name="fitted_frames", default=0)
    removed_frame_count_at_fit: int = msgspec.field(name="fitted_removed", default=0)
    code_shape: tuple[int, ...] = msgspec.field(name="shape", default=())
    format_version: int = msgspec.field(name="version", default=FORMAT_VERSION)


class _CatalogRecordHeader(msgspec.Struct, frozen=True):
    """The fields that precede the `IndexItem` fields in each catalog record."""

    video_index: int = msgspec.field(name="place")
    is_removed: bool = msgspec.field(name="removed")


class IndexStore:
    """A snapshot of an index at the time of opening, plus this object's own changes.

    A "video index" is a position in `items`. Methods that write require `acquire_write_lock`.

    Attributes:
        directory: The index directory.
        manifest: The current manifest.
        items: Every video that has rows in the arrays, including removed ones.
        live_indices: The video index of each video that is not removed, by `IndexItem.key`.
        frame_offsets: Each video's first row in the per-frame arrays, followed by the row count.
        window_offsets: Each video's first row in the "windows" array, followed by the row count.
        whitening: The library whitening, of shape [D, D], or None.
    """

    def __init__(self, directory: Path) -> None:
        """Opens an existing index.

        Args:
            directory: The index directory.

        Raises:
            InputError: If the index is corrupt.
        """
        self.directory = directory
        while True:
            self.manifest = self._read_manifest()
            try:
                self._read_catalog()
                self._map_arrays()
                return
            except (OSError, ValueError, KeyError, TypeError, IndexError) as error:
                # A changed manifest means that a writer replaced the files, so the read is retried.
                if self._read_manifest() == self.manifest:
                    raise InputError(
                        f"The index {directory} is corrupt ({error}). Index its videos again, into "
                        "a new directory."
                    ) from None

    @classmethod
    def create(
        cls, directory: Path, model_identity: str, model_arrays: ArrayMapping
    ) -> "IndexStore":
        """Creates an empty index.

        Args:
            directory: An existing directory.
            model_identity: The model's `identity`.
            model_arrays: The result of the model's `to_arrays`.

        Raises:
            InputError: If `directory` contains the catalog of an incomplete index.
        """
        if any(directory.glob("videos-*.jsonl")):
            raise InputError(
                f"The index {directory} is missing {MANIFEST_FILE_NAME} or {MODEL_FILE_NAME}. "
                "Restore the file, or index its videos again, into a new directory."
            )
        serialization.write_arrays(epath.Path(directory, MODEL_FILE_NAME), model_arrays)
        _write_manifest(directory, Manifest(model_identity))
        return cls(directory)

    def is_current(self) -> bool:
        """Returns False if another writer has changed the index since this snapshot."""
        catalog_path = self._get_path("videos")
        byte_count = catalog_path.stat().st_size if catalog_path.exists() else 0
        return self._read_manifest() == self.manifest and byte_count == self._catalog_byte_count

    @property
    def live_frame_count(self) -> int:
        """The number of frames of the videos that are not removed."""
        return sum(self.items[index].frame_count for index in self.live_indices.values())

    def get_rows(self, name: str, video_index: int) -> np.ndarray:
        """Returns one video's rows of an array.

        Args:
            name: An array name that `get_array` accepts.
            video_index: The video's position in `items`.
        """
        offsets = self._get_offsets(name)
        return self.get_array(name)[offsets[video_index] : offsets[video_index + 1]]

    def get_regions(self, video_index: int) -> Regions:
        """Returns a video as a target for `SimilarityModel.compute_scores`.

        Args:
            video_index: The video's position in `items`.
        """
        return Regions(self.get_rows("codes", video_index), self.get_rows("weights", video_index))

    def get_array(self, name: str) -> np.ndarray:
        """Returns a memory-mapped array of all videos' rows, including those of removed videos.

        Args:
            name: "codes" of shape [frames, R, D], "weights" of shape [frames, R], "motion" of shape
                [frames, SAMPLES_PER_SECOND, DCT_SIZE**2], or "windows" of shape [windows, D].
        """
        if len(self._arrays["codes"]) < self.frame_offsets[-1]:
            self._map_arrays()
        return self._arrays[name]

    def append(self, item: IndexItem, arrays: ArrayMapping) -> int:
        """Adds a video, replacing any with the same key, and returns its video index.

        Args:
            item: The video's metadata.
            arrays: The video's rows of each array of `get_array`.
        """
        if not self.manifest.code_shape:
            code_shape = arrays["codes"].shape[1:]
            self._commit_manifest(msgspec.structs.replace(self.manifest, code_shape=code_shape))
        for name, rows in arrays.items():
            byte_offset = self._get_offsets(name)[-1] * rows[0].nbytes
            _write_chunks(self._get_path(name), byte_offset, [rows.tobytes()])
        video_index = len(self.items)
        self.update_item(video_index, item)
        return video_index

    def update_item(self, video_index: int, item: IndexItem, is_removed: bool = False) -> None:
        """Appends a catalog record that sets a video's metadata.

        Args:
            video_index: The video's position in `items`.
            item: The new metadata.
            is_removed: Whether to mark the video as removed. Its rows remain until compaction.
        """
        line = _encode_catalog_line(video_index, item, is_removed)
        _write_chunks(self._get_path("videos"), self._catalog_byte_count, [line])
        self._catalog_byte_count += len(line)
        self._apply_record(video_index, item, is_removed)

    def replace_whitening(
        self, whitening: np.ndarray | None, derived_arrays: Iterable[ArrayMapping], compact: bool
    ) -> None:
        """Atomically replaces the whitening and the arrays that are derived from it.

        Args:
            whitening: The new library whitening, of shape [D, D], or None.
            derived_arrays: The "weights" and "windows" of each video that is kept, in order.
            compact: Whether to delete the rows of removed videos, and renumber the other videos.
        """
        video_indices = sorted(self.live_indices.values()) if compact else range(len(self.items))
        frame_count = sum(self.items[index].frame_count for index in video_indices)
        manifest = msgspec.structs.replace(
            self.manifest,
            generation=self.manifest.generation + 1 if compact else self.manifest.generation,
            whitening_generation=self.manifest.whitening_generation + 1,
            frame_count_at_fit=frame_count,
            removed_frame_count_at_fit=frame_count - self.live_frame_count,
        )
        if compact:
            lines = (
                _encode_catalog_line(new_index, self.items[old_index], is_removed=False)
                for new_index, old_index in enumerate(video_indices)
            )
            _write_chunks(self._get_path("videos", manifest), 0, lines)
            for name in "codes", "motion":
                chunks = (self.get_rows(name, index).data for index in video_indices)
                _write_chunks(self._get_path(name, manifest), 0, chunks)
        whitening_chunks = [] if whitening is None else [whitening.astype("<f2").tobytes()]
        _write_chunks(self._get_path("whitening", manifest), 0, whitening_chunks)
        with (
            _open_synced(self._get_path("weights", manifest), 0) as weights_file,
            _open_synced(self._get_path("windows", manifest), 0) as windows_file,
        ):
            for arrays in derived_arrays:
                weights_file.write(arrays["weights"].tobytes())
                windows_file.write(arrays["windows"].tobytes())
        self._commit_manifest(manifest)
        self._read_catalog()
        self._map_arrays()
        self.delete_stale_files()

    def delete_stale_files(self) -> None:
        """Deletes the files of other generations, left by any earlier `replace_whitening` call."""
        for path in self.directory.iterdir():
            match = _GENERATION_FILE_PATTERN.fullmatch(path.name)
            if match and path != self._get_path(match[1]):
                path.unlink()

    def _get_offsets(self, name: str) -> list[int]:
        return self.window_offsets if name == "windows" else self.frame_offsets

    def _get_path(self, name: str, manifest: Manifest | None = None) -> Path:
        manifest = manifest or self.manifest
        is_derived = name not in ("videos", "codes", "motion")
        generation = manifest.whitening_generation if is_derived else manifest.generation
        extension = "jsonl" if name == "videos" else "bin"
        return self.directory / f"{name}-{generation}.{extension}"

    def _commit_manifest(self, manifest: Manifest) -> None:
        _write_manifest(self.directory, manifest)
        self.manifest = manifest

    def _read_manifest(self) -> Manifest:
        return serialization.read_record(
            self.directory / MANIFEST_FILE_NAME,
            Manifest,
            version=FORMAT_VERSION,
            remedy="If this directory is a vidjax index, index its videos again into a new one.",
        )

    def _read_catalog(self) -> None:
        self.items: list[IndexItem] = []
        self.live_indices: dict[tuple[str, str], int] = {}
        self.frame_offsets = [0]
        self.window_offsets = [0]
        path = self._get_path("videos")
        content = path.read_bytes() if path.exists() or self.manifest.whitening_generation else b""
        # A killed writer may have left an incomplete last line.
        self._catalog_byte_count = content.rfind(b"\n") + 1
        for line in content[: self._catalog_byte_count].splitlines():
            fields = json.loads(line)
            header = decode_record(fields, _CatalogRecordHeader)
            item = decode_record(fields, IndexItem)
            self._apply_record(header.video_index, item, header.is_removed)

    def _apply_record(self, video_index: int, item: IndexItem, is_removed: bool) -> None:
        if video_index == len(self.items):
            window_count = ceil_divide(item.frame_count, FRAMES_PER_WINDOW)
            self.items.append(item)
            self.frame_offsets.append(self.frame_offsets[-1] + item.frame_count)
            self.window_offsets.append(self.window_offsets[-1] + window_count)
        elif self.live_indices.get(self.items[video_index].key) == video_index:
            del self.live_indices[self.items[video_index].key]
        self.items[video_index] = item
        if not is_removed:
            self.live_indices[item.key] = video_index

    def _map_arrays(self) -> None:
        frame_count = self.frame_offsets[-1]
        region_count, feature_dim = self.manifest.code_shape or (0, 0)
        layouts = {
            "codes": ("i1", (frame_count, region_count, feature_dim)),
            "motion": ("i1", (frame_count, SAMPLES_PER_SECOND, DCT_SIZE * DCT_SIZE)),
            "weights": ("<f2", (frame_count, region_count)),
            "windows": ("i1", (self.window_offsets[-1], feature_dim)),
        }
        self._arrays = {
            name: np.asarray(np.memmap(self._get_path(name), dtype, "r", shape=shape))
            if math.prod(shape)
            else np.empty(shape, dtype)
            for name, (dtype, shape) in layouts.items()
        }
        self.whitening = self._read_whitening(feature_dim)

    def _read_whitening(self, feature_dim: int) -> np.ndarray | None:
        if not self.manifest.whitening_generation:
            return None
        values = np.fromfile(self._get_path("whitening"), "<f2")
        return values.reshape(feature_dim, feature_dim).astype(np.float32) if values.size else None


def is_index_directory(directory: Path) -> bool:
    """Returns whether a directory contains an index's manifest and model.

    Args:
        directory: The directory to check, which need not exist.
    """
    return (directory / MANIFEST_FILE_NAME).is_file() and (directory / MODEL_FILE_NAME).is_file()


def acquire_write_lock(directory: Path) -> contextlib.AbstractContextManager[object]:
    """Returns a context that creates the directory, and locks it once other writers have finished.

    Args:
        directory: An index, or the location of a new one.

    Raises:
        InputError: If `directory` contains files that do not belong to an index.
    """
    path = epath.Path(directory)
    outputs.check_output_directory(
        path,
        description="an index",
        is_replaceable=lambda _: is_index_directory(directory),
        marker_name=_MARKER_FILE_NAME,
    )
    return outputs.lock_output_directory(path, _MARKER_FILE_NAME, wait=True)


def _encode_catalog_line(video_index: int, item: IndexItem, is_removed: bool) -> bytes:
    fields = encode_record(_CatalogRecordHeader(video_index, is_removed)) | encode_record(item)
    return f"{json.dumps(fields, separators=(',', ':'))}\n".encode()


def _write_manifest(directory: Path, manifest: Manifest) -> None:
    path = epath.Path(directory, MANIFEST_FILE_NAME)
    serialization.write_record(path, manifest, version=manifest.format_version)


@contextlib.contextmanager
def _open_synced(path: Path, byte_offset: int) -> Iterator[BinaryIO]:
    """Truncates what a killed writer left after `byte_offset`, appends, and syncs on exit."""
    with atomic.attach_filename_to_errors(path), path.open("ab") as file:
        file.truncate(byte_offset)
        yield file
        file.flush()
        os.fsync(file.fileno())


def _write_chunks(path: Path, byte_offset: int, chunks: Iterable[bytes | memoryview]) -> None:
    with _open_synced(path, byte_offset) as file:
        file.writelines(chunks)
