"""The public `Index`: a searchable video library on disk."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from data_pipelines.common.errors import InputError, format_truncated_list, make_not_found_error
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.common.types import PathLike
from data_pipelines.datasets.inference_inputs import (
    VideoInput,
    Videos,
    find_inputs,
    report_skipped_videos,
    skip_unreadable_video,
)
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.metadata import SkippedVideo
from data_pipelines.storage import filesystem, serialization
from data_pipelines.storage.paths import is_local, to_absolute_path
from vidjax.inference import load
from vidjax.runtime import backend
from vidjax.visil import batched_similarity
from vidjax.visil.deduplication.grouping import find_duplicates
from vidjax.visil.index import update
from vidjax.visil.index.ingestion import EncodedVideo, encode_videos, is_outdated
from vidjax.visil.index.localization import convert_frames_to_seconds, find_matching_frames
from vidjax.visil.index.shortlist import compute_coarse_scores
from vidjax.visil.index.store import (
    MODEL_FILE_NAME,
    IndexStore,
    acquire_write_lock,
    is_index_directory,
)
from vidjax.visil.model import SimilarityModel, to_similarity_model

MIN_SHORTLIST_SIZE = 100
Match = dict[str, Any]
"""An item of the result of `Index.search`."""

_SHORTLIST_SIZE_PER_MATCH = 4
_CHANGE_TYPES = "added", "changed", "moved", "removed", "unchanged"


class Index:
    """A searchable video library in a local directory.

    Attributes:
        path: The absolute path of the directory.
    """

    def __init__(
        self,
        path: PathLike,
        run: PathLike | SimilarityModel | None = None,
        weights: PathLike | None = None,
    ) -> None:
        """Opens an index. If it does not exist, the first call of `add` creates it.

        Args:
            path: The index directory.
            run: A ViSiL run, the run of a video network, or a `SimilarityModel`. The default is the
                model stored in the index, or ViSiL_f on ResNet-50 for a new index. An existing
                index keeps its own view protocol.
            weights: A local file of ResNet-50 weights, to use instead of downloading them.

        Raises:
            InputError: If `path` is remote, or the index was created with a different model.
        """
        if not is_local(path):
            raise InputError(f"An index is memory-mapped, so {path} must be a local directory.")
        self.path = Path(to_absolute_path(path))
        self._weights = weights
        model = load(run, weights) if isinstance(run, str | os.PathLike) else run
        self._explicit_model = None if model is None else to_similarity_model(model)
        self._store: IndexStore | None = None
        backend.enable_compilation_cache()
        if is_index_directory(self.path):
            self._open_store()

    def __len__(self) -> int:
        return len(self.videos)

    @property
    def videos(self) -> list[str]:
        """The ids of the indexed videos."""
        if not is_index_directory(self.path):
            return []
        store = self._open_store()
        return [store.items[index].id for index in sorted(store.live_indices.values())]

    @functools.cached_property
    def model(self) -> SimilarityModel:
        """The model that encodes and scores videos."""
        if self._explicit_model:
            return self._explicit_model
        if not is_index_directory(self.path):
            return SimilarityModel.create_untrained(weights=self._weights)
        return self._read_stored_model()

    def add(
        self,
        videos: Videos | Mapping[str, np.ndarray],
        fps: float | None = None,
        prune: bool = False,
    ) -> dict[str, int]:
        """Indexes new and changed videos, and removes those whose files were deleted.

        Args:
            videos: Paths, uint8 arrays of shape [T, H, W, 3], or a mapping from ids to such arrays.
                Arrays without ids are numbered consecutively across calls.
            fps: The frame rate of arrays and frame directories.
            prune: Whether to also remove videos whose entire directory is missing or empty.

        Returns:
            The index's "videos" and "frames" counts, and the numbers of videos "added",
            "changed", "moved", "removed", "unchanged", "skipped" and "damaged". A damaged video is
            truncated or corrupt, and its frames that decode are indexed.
        """
        inputs, skipped_videos = self._find_inputs(videos, fps)
        if not is_index_directory(self.path):
            # Unreadable inputs and missing weights must raise before the directory is created.
            report_skipped_videos(skipped_videos if not inputs else [], len(inputs))
            model_arrays = self.model.to_arrays()
        with acquire_write_lock(self.path):
            if not is_index_directory(self.path):
                IndexStore.create(self.path, self.model.identity, model_arrays)
            store = self._open_store()
            self._store = None  # An interruption can leave `store` out of sync with its files.
            store.delete_stale_files()
            if not isinstance(videos, Mapping):
                inputs = _renumber_arrays(inputs, store)
            counts = update.update_index(
                self.model, store, inputs, skipped_videos=skipped_videos, prune=prune
            )
            self._store = store
        # Pruning succeeds even without a readable video.
        report_skipped_videos(skipped_videos, counts.total() + (1 if prune else 0))
        return {
            "videos": len(store.live_indices),
            "frames": store.live_frame_count,
            **{change_type: counts[change_type] for change_type in _CHANGE_TYPES},
            "skipped": len(skipped_videos),
            "damaged": sum(video.damage.reason is not None for video in inputs),
        }

    def search(
        self, video: Videos, top: int = 10, exact: bool = False, fps: float | None = None
    ) -> list[Match]:
        """Finds the indexed videos that best match one query.

        Args:
            video: A path, or a uint8 array of shape [T, H, W, 3].
            top: The maximum number of matches.
            exact: If True, scores every indexed video instead of a shortlist.
            fps: The frame rate of an array or a frame directory.

        Returns:
            The matches, best first, each with "video", "path", "score", "query_span" and
            "video_span". Spans are in seconds.
        """
        inputs, skipped_videos = self._find_inputs(video, fps)
        if len(inputs) > 1:
            raise InputError(f"`search` expects one query, got {len(inputs)}. Use `search_each`.")
        results = self._search_inputs(
            inputs, skipped_videos, top=top, exact=exact, skip_explicit=False
        )
        return results[0]["matches"]

    def search_each(
        self, queries: Videos, top: int = 10, exact: bool = False, fps: float | None = None
    ) -> list[dict[str, Any]]:
        """Searches for several queries, and skips the unreadable ones.

        Args:
            queries: Paths, or uint8 arrays of shape [T, H, W, 3].
            top: The maximum number of matches per query.
            exact: If True, scores every indexed video instead of a shortlist.
            fps: The frame rate of arrays and frame directories.

        Returns:
            For each readable query, its id as "query" and the result of `search` as "matches".
            A truncated or corrupt query also has the reason as "damaged".
        """
        inputs, skipped_videos = self._find_inputs(queries, fps)
        return self._search_inputs(inputs, skipped_videos, top=top, exact=exact, skip_explicit=True)

    def compute_scores(
        self, queries: Videos, fps: float | None = None
    ) -> dict[str, dict[str, float]]:
        """Scores every query against every indexed video.

        Args:
            queries: Paths, or uint8 arrays of shape [T, H, W, 3]. Unreadable ones are skipped.
            fps: The frame rate of arrays and frame directories.

        Returns:
            `{query id: {video id: score}}`.
        """
        store = self._open_store()
        video_indices = sorted(store.live_indices.values())
        ids = [store.items[index].id for index in video_indices]
        inputs, skipped_videos = self._find_inputs(queries, fps)
        results = {}
        for _, query in self._encode_queries(store, inputs, skipped_videos, skip_explicit=True):
            scores = self._score_videos(store, query, video_indices)
            results[query.item.id] = dict(zip(ids, scores.tolist(), strict=True))
        return results

    def duplicates(self) -> list[dict[str, Any]]:
        """Finds the groups of full duplicates.

        Returns:
            A record for each group. The parallel lists "videos", "paths", "scores" and "facts"
            start with the best file, and every other one is verified to be safe to delete.
            "uncertain" has those of the "videos" that may be as good as the first. "review" has the
            duplicates that are not safe to delete, each with its "reason". "excerpts" has the
            videos that the first contains, each with its "span".
        """
        return find_duplicates(self.model, self._open_store())

    def _open_store(self) -> IndexStore:
        """Returns the cached store, or reopens it if another writer has changed the files."""
        if self._store is None or not self._store.is_current():
            if not self.path.exists():
                raise make_not_found_error("index", self.path)
            if not is_index_directory(self.path):
                raise InputError(f"{self.path} is not an index. Create one with `vidjax index`.")
            store = IndexStore(self.path)
            stored_identity = store.manifest.model_identity
            if self._explicit_model and self._explicit_model.identity != stored_identity:
                stored_view = self._read_stored_model().extractor.view
                self._explicit_model = self._explicit_model.with_view(stored_view)
            if self._explicit_model and self._explicit_model.identity != stored_identity:
                raise InputError(
                    f"{self.path} was created with a different model, whose vectors are not "
                    f"comparable. Omit {format_parameter('run')} to use the stored model, or index "
                    "into a new directory."
                )
            if "model" in vars(self) and self.model.identity != stored_identity:
                del self.model  # Another writer created the index after `model` was cached.
            self._store = store
        return self._store

    def _read_stored_model(self) -> SimilarityModel:
        arrays = serialization.read_arrays(epath.Path(self.path, MODEL_FILE_NAME))
        return SimilarityModel.from_arrays(arrays, self._weights)

    def _find_inputs(
        self, videos: Videos | Mapping[str, np.ndarray], fps: float | None
    ) -> tuple[list[VideoInput], list[SkippedVideo]]:
        short_side = self.model.extractor.input.short_side
        if not isinstance(videos, Mapping):
            return find_inputs(videos, short_side, fps)
        inputs = [
            video._replace(id=str(video_id))
            for video_id, frames in videos.items()
            for video in find_inputs([np.asarray(frames)], short_side, fps)[0]
        ]
        return inputs, []

    def _encode_queries(
        self,
        store: IndexStore,
        queries: Sequence[VideoInput],
        skipped_videos: list[SkippedVideo],
        *,
        skip_explicit: bool,
    ) -> Iterator[tuple[VideoInput, EncodedVideo]]:
        """Yields each readable query with its encoding, and adds the others to `skipped_videos`."""
        index_by_digest = {item.digest: index for index, item in enumerate(store.items)}
        readable_count = 0
        for video, encoded in encode_videos(
            self.model, queries, store, index_by_digest=index_by_digest, as_queries=True
        ):
            if isinstance(encoded, UnreadableVideoError):
                skipped_videos.append(skip_unreadable_video(video, encoded, skip_explicit))
            else:
                readable_count += 1
                yield video, encoded
        report_skipped_videos(skipped_videos, readable_count)

    def _search_inputs(
        self,
        queries: list[VideoInput],
        skipped_videos: list[SkippedVideo],
        *,
        top: int,
        exact: bool,
        skip_explicit: bool,
    ) -> list[dict[str, Any]]:
        if top < 1:
            raise InputError(f"{format_parameter('top')} must be at least 1, got {top}.")
        store = self._open_store()
        outdated_ids: set[str] = set()
        results: list[dict[str, Any]] = []
        for video, query in self._encode_queries(
            store, queries, skipped_videos, skip_explicit=skip_explicit
        ):
            matches = self._find_matches(
                store, query, top=top, exact=exact, outdated_ids=outdated_ids
            )
            results.append(
                {"query": query.item.id, "matches": matches, **video.damage.to_result_fields()}
            )
        if outdated_ids:
            log.warning(
                "Skipping %s: deleted or changed since indexing. Run `vidjax index` again.",
                format_truncated_list(sorted(outdated_ids)),
            )
        missing_ids = {
            match["video"]
            for result in results
            for match in result["matches"]
            if match["path"] is not None and not filesystem.exists(match["path"])
        }
        if missing_ids:
            log.warning(
                "The directory of %s is missing or empty. To remove them, update the index %s with "
                "%s.",
                format_truncated_list(sorted(missing_ids)),
                self.path,
                format_parameter("prune", True),
            )
        return results

    def _find_matches(
        self,
        store: IndexStore,
        query: EncodedVideo,
        *,
        top: int,
        exact: bool,
        outdated_ids: set[str],
    ) -> list[Match]:
        """Returns a query's best matches. Skips outdated videos and adds them to `outdated_ids`."""
        if not query.codes.any():
            log.warning("The query %s is blank, so it has no matches.", query.item.id)
            return []
        video_indices = np.sort(np.fromiter(store.live_indices.values(), int))
        shortlist_size = max(MIN_SHORTLIST_SIZE, _SHORTLIST_SIZE_PER_MATCH * top)
        if not exact and len(video_indices) > shortlist_size:
            regions = self.model.decode_regions(query.codes, store.whitening)
            coarse_scores = compute_coarse_scores(store, regions)[video_indices]
            shortlist = np.argsort(-coarse_scores, kind="stable")[:shortlist_size]
            video_indices = np.sort(video_indices[shortlist])

        scores = self._score_videos(store, query, video_indices.tolist())
        top_scores = {}
        for position in np.argsort(-scores, kind="stable"):
            video_index = int(video_indices[position])
            item = store.items[video_index]
            if is_outdated(item) and update.is_root_available(item):
                outdated_ids.add(item.id)
            elif store.get_rows("weights", video_index).any():
                top_scores[video_index] = round(float(scores[position]), 6)
            if len(top_scores) == top:
                break

        matrices = batched_similarity.iter_frame_similarities(
            self.model.prepare_query(query.codes, store.whitening),
            map(store.get_regions, top_scores),
            self.model.symmetric,
        )
        matches = []
        for (video_index, score), matrix in zip(top_scores.items(), matrices, strict=True):
            item = store.items[video_index]
            query_frames, video_frames = find_matching_frames(matrix)
            matches.append(
                {
                    "video": item.id,
                    "path": item.path,
                    "score": score,
                    "query_span": convert_frames_to_seconds(query_frames, query.item),
                    "video_span": convert_frames_to_seconds(video_frames, item),
                }
            )
        return matches

    def _score_videos(
        self, store: IndexStore, query: EncodedVideo, video_indices: Sequence[int]
    ) -> np.ndarray:
        regions = self.model.prepare_query(query.codes, store.whitening)
        return self.model.compute_scores(regions, map(store.get_regions, video_indices))


def _renumber_arrays(videos: list[VideoInput], store: IndexStore) -> list[VideoInput]:
    """Offsets the arrays' numeric ids, so that they do not replace those of an earlier call."""
    used_ids = (int(item.id) for item in store.items if not item.path and item.id.isdecimal())
    offset = max(used_ids, default=-1) + 1
    return [
        video._replace(id=str(offset + int(video.id))) if isinstance(video.source, tuple) else video
        for video in videos
    ]
