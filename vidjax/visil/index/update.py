"""Synchronizes an index with its videos' files, and refits its whitening as it changes."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence

import msgspec
import numpy as np

from data_pipelines.common.types import ArrayMapping
from data_pipelines.datasets.inference_inputs import VideoInput
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.metadata import SkippedVideo
from data_pipelines.storage import filesystem
from data_pipelines.storage.paths import is_local
from vidjax.visil.index.ingestion import (
    encode_videos,
    is_source_missing,
    make_item,
    report_stored_damage,
)
from vidjax.visil.index.shortlist import compute_window_vectors
from vidjax.visil.index.store import FRAMES_PER_WINDOW, IndexItem, IndexStore
from vidjax.visil.model import SimilarityModel

_CONVERGED_FRAME_COUNT = 1 << 20
"""Above this frame count, the whitening is refitted only when the frame count doubles."""
_REFIT_GROWTH_RATIO = 1.05
_REFIT_LIVE_FRACTION = 0.95
_COMPACTION_LIVE_FRACTION = 0.75
_FRAMES_PER_CHUNK = 256 * FRAMES_PER_WINDOW


def update_index(
    model: SimilarityModel,
    store: IndexStore,
    videos: Sequence[VideoInput],
    *,
    skipped_videos: list[SkippedVideo],
    prune: bool,
) -> Counter[str]:
    """Adds new and changed videos, tracks moved files, and removes deleted ones.

    Every decision depends only on the files, so repeating an interrupted call gives the same index
    as an uninterrupted one.

    Args:
        model: The model that the index was created with.
        store: The index, whose write lock the caller holds.
        videos: The videos to add or check.
        skipped_videos: The list to append unreadable and repeatedly listed videos to.
        prune: Whether to also remove videos whose root directory is missing or empty.

    Returns:
        The numbers of videos that were "added", "changed", "moved", "removed" and "unchanged".
    """
    _refit_if_doubled(model, store)
    filesystem.prefetch_listings(os.path.dirname(item.path) for item in store.items if item.path)
    counts = Counter[str]()
    id_assigner = _IdAssigner(store)
    pending_videos = []
    for item, video in _deduplicate_by_key(videos, skipped_videos):
        index = store.live_indices.get(item.key)
        if (
            index is None
            or not item.path
            or store.items[index].stat_fingerprint != item.stat_fingerprint
        ):
            pending_videos.append(video)
            continue
        counts["unchanged"] += 1
        report_stored_damage(video, store.items[index])
        video_id = id_assigner.assign_id(item).id
        if video_id != store.items[index].id:
            store.update_item(index, msgspec.structs.replace(store.items[index], id=video_id))

    # `index_by_digest` includes removed videos, so that a restored file is not decoded again.
    index_by_digest = {item.digest: index for index, item in enumerate(store.items)}
    live_indices_by_digest: dict[str, list[int]] = defaultdict(list)
    for index in store.live_indices.values():
        live_indices_by_digest[store.items[index].digest].append(index)
    moved_items: dict[int, IndexItem] = {}
    for video, encoded in encode_videos(
        model, pending_videos, store, index_by_digest=index_by_digest
    ):
        index = store.live_indices.get(make_item(video).key)
        if isinstance(encoded, UnreadableVideoError):
            skipped_videos.append(SkippedVideo(video.id, str(encoded)))
            if index is not None:
                store.update_item(index, store.items[index], is_removed=True)
            continue
        identical_indices = live_indices_by_digest[encoded.item.digest]
        if index in identical_indices:
            counts["unchanged"] += 1
            store.update_item(index, id_assigner.assign_id(encoded.item))
        elif missing_indices := [
            other_index
            for other_index in identical_indices
            if other_index not in moved_items and is_source_missing(store.items[other_index])
        ]:
            counts["moved"] += 1
            moved_items[missing_indices[0]] = encoded.item
        else:
            counts["added" if index is None else "changed"] += 1
            arrays = {"codes": encoded.codes, "motion": encoded.motion}
            arrays |= compute_derived_arrays(model, encoded.codes, store.whitening)
            item = id_assigner.assign_id(encoded.item)
            index_by_digest[item.digest] = store.append(item, arrays)
            _refit_if_doubled(model, store)

    # A missing root may be on an unmounted drive, unless some of its files were found elsewhere.
    moved_roots = {store.items[index].root for index in moved_items}
    for index in [index for index in store.live_indices.values() if index not in moved_items]:
        item = store.items[index]
        if is_source_missing(item) and (
            prune or item.root in moved_roots or is_root_available(item)
        ):
            store.update_item(index, item, is_removed=True)
            counts["removed"] += 1
    # Moves are recorded last, since a repeated call needs them to detect `moved_roots`.
    for index, item in moved_items.items():
        store.update_item(index, id_assigner.assign_id(item))
    compact_or_refit(model, store)
    return counts


def _deduplicate_by_key(
    videos: Sequence[VideoInput], skipped_videos: list[SkippedVideo]
) -> list[tuple[IndexItem, VideoInput]]:
    videos_by_key: dict[tuple[str, str], tuple[IndexItem, VideoInput]] = {}
    for video in videos:
        item = make_item(video)
        first_item, _ = videos_by_key.setdefault(item.key, (item, video))
        if first_item.id != item.id and _has_custom_id(item):
            skipped_videos.append(
                SkippedVideo(item.id, f"its file is listed as {first_item.id} too")
            )
    return list(videos_by_key.values())


def _has_custom_id(item: IndexItem) -> bool:
    """Returns whether the id comes from a list file, and not from the path."""
    return bool(item.path) and os.path.basename(item.path or "") not in item.id


class _IdAssigner:
    """Keeps ids unique. If two directories each contain a.mp4, the later one uses its full path."""

    def __init__(self, store: IndexStore) -> None:
        self._store = store
        self._key_by_id = {store.items[index].id: key for key, index in store.live_indices.items()}

    def assign_id(self, item: IndexItem) -> IndexItem:
        """Returns `item` with a unique id. The id of a video with a missing file is reused."""
        store = self._store
        if item.key in store.live_indices and not _has_custom_id(item):
            item = msgspec.structs.replace(item, id=store.items[store.live_indices[item.key]].id)
        owner_key = self._key_by_id.get(item.id, item.key)
        if owner_key != item.key and owner_key in store.live_indices:
            owner_index = store.live_indices[owner_key]
            if is_source_missing(store.items[owner_index]):
                store.update_item(owner_index, _qualify_id(store.items[owner_index]))
            else:
                item = _qualify_id(item)
        self._key_by_id[item.id] = item.key
        return item


def _qualify_id(item: IndexItem) -> IndexItem:
    """Returns `item` with its full path and its time range as its id."""
    path = item.path or os.path.join(item.root or "arrays", item.id)
    suffix = f"@{item.time_range}" if item.time_range else ""
    return msgspec.structs.replace(item, id=path + suffix)


def is_root_available(item: IndexItem) -> bool:
    """Returns whether the directory in which a video was discovered is accessible.

    Args:
        item: An indexed video. If its root directory has no entries, it counts as unavailable,
            since it may be the mount point of an unmounted drive.
    """
    root = item.root or os.sep
    try:
        if not is_local(root):
            return filesystem.is_dir(root)
        with os.scandir(root) as children:
            return any(children)
    except OSError:
        return False


def compact_or_refit(model: SimilarityModel, store: IndexStore) -> None:
    """Compacts an index with many removed frames, or refits a whitening that is out of date.

    Args:
        model: The model that the index was created with.
        store: The index, whose write lock the caller holds.
    """
    manifest = store.manifest
    frame_count = store.frame_offsets[-1]
    live_frame_count = store.live_frame_count
    has_grown = frame_count > _REFIT_GROWTH_RATIO * manifest.frame_count_at_fit
    has_shrunk = (
        frame_count - live_frame_count > manifest.removed_frame_count_at_fit
        and live_frame_count < _REFIT_LIVE_FRACTION * frame_count
    )
    has_converged = manifest.frame_count_at_fit >= _CONVERGED_FRAME_COUNT
    if live_frame_count < _COMPACTION_LIVE_FRACTION * frame_count:
        _refit_whitening(model, store, compact=True)
    elif model.uses_library_whitening and (has_grown or has_shrunk) and not has_converged:
        _refit_whitening(model, store, compact=False)


def _refit_if_doubled(model: SimilarityModel, store: IndexStore) -> None:
    min_frame_count = max(2 * store.manifest.frame_count_at_fit, 1)
    if model.uses_library_whitening and store.frame_offsets[-1] >= min_frame_count:
        _refit_whitening(model, store, compact=False)


def _refit_whitening(model: SimilarityModel, store: IndexStore, compact: bool) -> None:
    index_by_digest = {store.items[index].digest: index for index in store.live_indices.values()}
    whitening = model.fit_library_whitening(
        [store.get_rows("codes", index_by_digest[digest]) for digest in sorted(index_by_digest)]
    )
    video_indices = sorted(store.live_indices.values()) if compact else range(len(store.items))
    derived_arrays = (
        compute_derived_arrays(model, store.get_rows("codes", index), whitening)
        for index in video_indices
    )
    store.replace_whitening(whitening, derived_arrays, compact)


def compute_derived_arrays(
    model: SimilarityModel, codes: np.ndarray, whitening: np.ndarray | None
) -> ArrayMapping:
    """Computes the arrays of a video that must be rebuilt whenever the whitening changes.

    Args:
        model: The model that computed the codes.
        codes: An int8 array of shape [T, R, D].
        whitening: The library whitening, of shape [D, D], or None.

    Returns:
        float16 "weights" of shape [T, R], and int8 "windows" of shape [windows, D].
    """
    weights = []
    windows = []
    for start in range(0, len(codes), _FRAMES_PER_CHUNK):
        regions = model.decode_regions(codes[start : start + _FRAMES_PER_CHUNK], whitening)
        weights.append(regions.weights)
        windows.append(compute_window_vectors(regions, FRAMES_PER_WINDOW))
    return {"weights": np.concatenate(weights).astype("<f2"), "windows": np.concatenate(windows)}
