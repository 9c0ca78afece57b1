"""Collects the frames and similarity matrices that reports show for an index's first results."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from data_pipelines.common.errors import InputError
from data_pipelines.common.types import PathLike
from data_pipelines.datasets.inference_inputs import VideoInput, find_inputs, make_entry_input
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.metadata import Entry, SkippedVideo
from vidjax.visil.index.index import Index, Match
from vidjax.visil.index.ingestion import EncodedVideo, is_outdated, make_entry
from vidjax.visil.index.localization import get_boundary_frame_times
from vidjax.visil.index.store import IndexItem, IndexStore
from vidjax.visil.match_details import (
    PREVIEW_FRAME_COUNT,
    MatchDetails,
    Span,
    VideoPreview,
    compute_normalized_similarity,
)
from vidjax.visil.model import SimilarityModel

_MAX_QUERY_COUNT = 12
_MAX_PAIR_COUNT = 30
_MAX_PAIRS_PER_GROUP = 3
_MAX_PAIRS_OF_SINGLE_GROUP = 10
_MAX_MATRIX_SIDE = 128
_MIN_CONTEXT_SECONDS = 30
_SPAN_SAMPLE_COUNT = 16
_PREVIEW_SHORT_SIDE_PIXELS = 128
_MAX_SEQUENTIAL_DECODE_SECONDS = 20
_SEEK_MARGIN_SECONDS = 0.5
_REVERSAL_WEIGHT = 0.85  # In a nearly static scene, both directions fit about equally.


class _MatchedVideo(NamedTuple):
    """One video of a match.

    Attributes:
        item: The video's metadata.
        codes: An int8 array of shape [T, R, D].
        span: The matching time range, in seconds of the video's file.
        query_input: The source of a query's frames. None for an indexed video.
    """

    item: IndexItem
    codes: np.ndarray
    span: Span
    query_input: VideoInput | None = None


class VisualizingIndex(Index):
    """An `Index` that retains its first queries, so that it can visualize their matches."""

    def __init__(
        self,
        path: PathLike,
        run: PathLike | SimilarityModel | None = None,
        weights: PathLike | None = None,
    ) -> None:
        """Opens an index.

        Args:
            path: The index directory.
            run: The model, as for `Index`.
            weights: A local file of ResNet-50 weights.
        """
        super().__init__(path, run, weights)
        self._queries: dict[str, tuple[EncodedVideo, VideoInput]] = {}
        self._inputs_by_root: dict[str, dict[str, VideoInput]] = {}

    def visualize_matches(self, results: Sequence[Mapping[str, Any]]) -> list[list[MatchDetails]]:
        """Returns the details of the best matches of each of the first queries.

        Args:
            results: The return value of this object's `search_each`.
        """
        video_indices = self._get_video_indices()
        results = results[:_MAX_QUERY_COUNT]
        pair_count = _get_pairs_per_group(len(results))

        def visualize_match(query_id: str, match: Match) -> MatchDetails:
            encoded, query_input = self._queries[query_id]
            query_span = get_boundary_frame_times(match["query_span"], encoded.item)
            query = _MatchedVideo(encoded.item, encoded.codes, query_span, query_input=query_input)
            video = self._load_video(video_indices[match["video"], match["path"]])
            video = video._replace(span=get_boundary_frame_times(match["video_span"], video.item))
            return self._visualize_pair(query, video, match["score"])

        return [
            [visualize_match(result["query"], match) for match in result["matches"][:pair_count]]
            for result in results
        ]

    def visualize_duplicates(self, groups: Sequence[Mapping[str, Any]]) -> list[list[MatchDetails]]:
        """Returns the details of a few copies, files to review and excerpts of the first groups.

        Args:
            groups: The return value of this object's `duplicates`.
        """
        video_indices = self._get_video_indices()
        groups = groups[: _MAX_PAIR_COUNT // 2]
        details = []
        for group in groups:
            original_index, *copy_indices = (
                video_indices[key] for key in zip(group["videos"], group["paths"], strict=True)
            )
            members = [
                (index, score, None)
                for index, score in zip(copy_indices, group["scores"][1:], strict=True)
            ]
            members += [
                (video_indices[entry["video"], entry["path"]], entry["score"], entry.get("span"))
                for entry in group["review"] + group["excerpts"]
            ]
            pairs = [
                self._visualize_pair(
                    self._load_video(index), self._load_video(original_index, span), score
                )
                for index, score, span in members[: _get_pairs_per_group(len(groups))]
            ]
            details.append(pairs)
        return details

    def _encode_queries(
        self,
        store: IndexStore,
        queries: Sequence[VideoInput],
        skipped_videos: list[SkippedVideo],
        *,
        skip_explicit: bool,
    ) -> Iterator[tuple[VideoInput, EncodedVideo]]:
        for video, query in super()._encode_queries(
            store, queries, skipped_videos, skip_explicit=skip_explicit
        ):
            if len(self._queries) < _MAX_QUERY_COUNT:
                self._queries[query.item.id] = query, video
            yield video, query

    @property
    def _snapshot(self) -> IndexStore:
        """The store that produced the results. Reopening it could reveal a writer's changes."""
        assert self._store
        return self._store

    def _get_video_indices(self) -> dict[tuple[str, str | None], int]:
        """Returns the video indices by (id, path)."""
        items = self._snapshot.items
        live_indices = self._snapshot.live_indices.values()
        return {(items[index].id, items[index].path): index for index in live_indices}

    def _load_video(self, video_index: int, span: Span | None = None) -> _MatchedVideo:
        item = self._snapshot.items[video_index]
        full_span = item.start_seconds, item.start_seconds + item.duration_seconds
        return _MatchedVideo(item, self._snapshot.get_rows("codes", video_index), span or full_span)

    def _visualize_pair(
        self, query: _MatchedVideo, video: _MatchedVideo, score: float
    ) -> MatchDetails:
        query_frames = _select_frame_indices(query)
        video_frames = _select_frame_indices(video)
        matrix = compute_normalized_similarity(
            self.model,
            query.codes[query_frames],
            video.codes[video_frames],
            whitening=self._snapshot.whitening,
        )
        query_times = _get_preview_times(query.span)
        video_times = _get_preview_times(video.span)
        rows = _locate_span(query, query_frames)
        columns = _locate_span(video, video_frames)
        if _is_reversed(matrix, rows, columns):
            video_times.reverse()
        return MatchDetails(
            query=self._make_preview(query, query_frames, query_times),
            video=self._make_preview(video, video_frames, video_times),
            score=score,
            matrix=matrix,
        )

    def _make_preview(
        self, video: _MatchedVideo, frame_indices: np.ndarray, times: list[float]
    ) -> VideoPreview:
        item = video.item
        includes_last_frame = frame_indices[-1] == item.frame_count - 1
        end_seconds = item.duration_seconds if includes_last_frame else frame_indices[-1] + 1
        first_cell, *_, last_cell = _locate_span(video, frame_indices).tolist()
        preview = VideoPreview(
            name=item.id,
            matrix_span=(item.start_seconds + frame_indices[0], item.start_seconds + end_seconds),
            frames=(),
            match_fractions=(first_cell / len(frame_indices), (last_cell + 1) / len(frame_indices)),
        )
        try:
            frames = _read_frames(video.query_input or self._open_input(item), sorted(times))
        except (UnreadableVideoError, InputError, OSError) as error:
            return preview._replace(error_message=str(error).rstrip("."))
        return preview._replace(frames=[(time, frames[time]) for time in times])

    def _open_input(self, item: IndexItem) -> VideoInput:
        if is_outdated(item):
            raise UnreadableVideoError("it has moved or changed since it was indexed")
        if item.path:
            return make_entry_input(make_entry(item), _PREVIEW_SHORT_SIDE_PIXELS)
        if not item.root:
            raise UnreadableVideoError("it was added as an array, and an index stores no frames")
        if item.root not in self._inputs_by_root:
            inputs, _ = find_inputs(item.root, self.model.extractor.input.short_side)
            self._inputs_by_root[item.root] = {video.id: video for video in inputs}
        if item.id not in self._inputs_by_root[item.root]:
            raise UnreadableVideoError(f"it is no longer in {item.root}")
        return self._inputs_by_root[item.root][item.id]


def _get_pairs_per_group(group_count: int) -> int:
    max_count = _MAX_PAIRS_OF_SINGLE_GROUP if group_count == 1 else _MAX_PAIRS_PER_GROUP
    return min(_MAX_PAIR_COUNT // group_count, max_count)


def _get_preview_times(span: Span) -> list[float]:
    start, end = span
    return [
        start + (end - start) * (index + 0.5) / PREVIEW_FRAME_COUNT
        for index in range(PREVIEW_FRAME_COUNT)
    ]


def _select_frame_indices(video: _MatchedVideo) -> np.ndarray:
    """Returns the frames of the span and of its context, subsampled to fit the matrix."""
    start, end = np.subtract(video.span, video.item.start_seconds)
    margin = max(end - start, _MIN_CONTEXT_SECONDS)
    first_index = max(math.floor(start - margin), 0)
    last_index = math.floor(min(end + margin, video.item.frame_count - 1))
    count = min(last_index - first_index + 1, _MAX_MATRIX_SIDE)
    return np.linspace(first_index, last_index, count).round().astype(int)


def _locate_span(video: _MatchedVideo, frame_indices: np.ndarray) -> np.ndarray:
    """Returns the positions in `frame_indices` nearest to evenly spaced times of the span."""
    times = np.linspace(*video.span, _SPAN_SAMPLE_COUNT) - video.item.start_seconds
    return np.abs(times[:, None] - frame_indices).argmin(1)


def _is_reversed(matrix: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> bool:
    forward_similarity = abs(matrix[rows, columns].sum())
    return bool(_REVERSAL_WEIGHT * matrix[rows, columns[::-1]].sum() > forward_similarity)


def _read_frames(video: VideoInput, times: Sequence[float]) -> dict[float, np.ndarray]:
    """Returns the frame that is displayed at each of the increasing `times`."""
    if isinstance(entry := video.source, Entry):
        if times[-1] - times[0] > _MAX_SEQUENTIAL_DECODE_SECONDS:
            return {time: _read_frames(video, [time])[time] for time in times}
        entry = dataclasses.replace(entry, start=max(times[0] - _SEEK_MARGIN_SECONDS, 0), end=None)
        video = make_entry_input(entry, _PREVIEW_SHORT_SIDE_PIXELS)
    frames_by_time = {}
    with contextlib.closing(video.iter_frames()) as frames:
        current_frame = next(frames)
        next_frame = next(frames, None)
        for time in times:
            while next_frame and next_frame.time <= time:
                current_frame = next_frame
                next_frame = next(frames, None)
            frames_by_time[time] = current_frame.render()
    return frames_by_time
