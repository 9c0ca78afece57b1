"""The examples in a ViSiL run's report. Only cached region vectors are used."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from data_pipelines.common.arithmetic import ceil_divide
from data_pipelines.datasets.dataset import Dataset
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.metadata import Video
from data_pipelines.splits.grouping import find_linked_groups
from vidjax.reporting.sections.sample_predictions import SamplePredictions, SampleVideo
from vidjax.visil.match_details import (
    PREVIEW_FRAME_COUNT,
    MatchDetails,
    VideoPreview,
    compute_normalized_similarity,
)
from vidjax.visil.model import SimilarityModel, quantize_vectors
from vidjax.visil.region_cache import (
    VideoVariant,
    get_cache_path,
    get_snippet_start,
    iter_variant_clips,
)

_MAX_VIDEOS_PER_SPLIT = 80
_MAX_LOOKUPS_PER_SPLIT = 5000
_FRAMES_PER_VIDEO = 8
_TRIPLET_COUNT = 3


class _Snippet(NamedTuple):
    preview: VideoPreview
    codes: np.ndarray


@dataclass
class CachedVideos:
    """A sample of the videos whose region vectors are in the cache.

    Attributes:
        model: The run's model.
        source: The sampled videos, with the held-out ones first.
        holdout_count: The number of held-out videos.
        snippet_length: The maximum number of frames in a snippet.
    """

    model: SimilarityModel
    source: VideoSource
    holdout_count: int
    snippet_length: int

    @classmethod
    def from_dataset(
        cls, model: SimilarityModel, dataset: Dataset, snippet_length: int
    ) -> "CachedVideos":
        """Samples cached videos from both splits.

        Args:
            model: The run's model.
            dataset: The run's dataset.
            snippet_length: The run's `input.frames`.
        """

        def sample_cached_videos(source: Any) -> list[Video]:
            indices = np.random.default_rng(0).permutation(len(source))[:_MAX_LOOKUPS_PER_SPLIT]
            get_path = functools.partial(get_cache_path, model.extractor, source, snippet_length)
            videos = (
                source[index]
                for index in indices.tolist()
                if get_path(VideoVariant(index, 0)).exists()
            )
            return list(itertools.islice(videos, _MAX_VIDEOS_PER_SPLIT))

        assert isinstance(dataset.train, VideoSource)
        holdout_videos = sample_cached_videos(dataset.eval)
        source = dataset.train.replace_videos(holdout_videos + sample_cached_videos(dataset.train))
        return cls(model, source, holdout_count=len(holdout_videos), snippet_length=snippet_length)

    @functools.cached_property
    def sample_predictions(self) -> SamplePredictions:
        """The videos, with their mean vectors as embeddings."""
        examples = [
            SampleVideo(
                video.id,
                video.labels,
                index < self.holdout_count,
                self.model.compute_mean_vector(self._sampled_codes[index], self._whitening),
                source_and_index=(self.source, index),
            )
            for index, video in enumerate(self.source.videos)
        ]
        return SamplePredictions(examples, is_copy_detection=True)

    def make_triplet_section(self) -> dict[str, list[list[MatchDetails]]] | None:
        """Matches a few videos with their augmented copy and the nearest video of another group.

        Returns:
            The section's template context, or None if no copy is cached.
        """
        groups = list(find_linked_groups(self.source.videos).values())
        embeddings = np.array([example.embedding for example in self.sample_predictions.examples])
        indices_with_copy = (
            index for index in range(len(groups)) if self._get_path(VideoVariant(index, 1)).exists()
        )
        triplets = []
        for anchor_index in itertools.islice(indices_with_copy, _TRIPLET_COUNT):
            start = round(get_snippet_start(self.source[anchor_index], 1, self.snippet_length))
            anchor = self._load_snippet(VideoVariant(anchor_index, 0), start)
            ranking = np.argsort(-embeddings @ embeddings[anchor_index]).tolist()
            negatives = [
                VideoVariant(index, 0) for index in ranking if groups[index] != groups[anchor_index]
            ]
            variants = VideoVariant(anchor_index, 1), *negatives[:1]
            snippets = (self._load_snippet(variant, 0) for variant in variants)
            triplets.append([self._compare_snippets(anchor, snippet) for snippet in snippets])
        return {"triplets": triplets} if triplets else None

    @functools.cached_property
    def _sampled_codes(self) -> list[np.ndarray]:
        videos = (self._load_vectors(VideoVariant(index, 0)) for index in range(len(self.source)))
        return [
            self._quantize_vectors(vectors[:: ceil_divide(len(vectors), _FRAMES_PER_VIDEO)])
            for vectors in videos
        ]

    @functools.cached_property
    def _whitening(self) -> np.ndarray | None:
        return self.model.fit_library_whitening(self._sampled_codes)

    def _get_path(self, variant: VideoVariant) -> epath.Path:
        return get_cache_path(self.model.extractor, self.source, self.snippet_length, variant)

    def _load_vectors(self, variant: VideoVariant) -> np.ndarray:
        return np.load(self._get_path(variant), mmap_mode="r")

    def _quantize_vectors(self, vectors: np.ndarray) -> np.ndarray:
        return quantize_vectors(np.asarray(vectors), self.model.state.get("whitening"))

    def _load_snippet(self, variant: VideoVariant, start: int) -> _Snippet:
        vectors = self._load_vectors(variant)
        start = min(start, len(vectors) - 1)
        end = min(start + self.snippet_length, len(vectors))
        preview_seconds = np.linspace(start, end - 1, PREVIEW_FRAME_COUNT).round()
        clips = iter_variant_clips(self.model.extractor, self.source, self.snippet_length, variant)
        frames = [
            (second, clip[len(clip) // 2])
            for second, clip in zip(range(end), clips, strict=False)
            if second in preview_seconds
        ]
        preview = VideoPreview(self.source[variant.video_index].id, (start, end), frames)
        return _Snippet(preview, self._quantize_vectors(vectors[start:end]))

    def _compare_snippets(self, query: _Snippet, video: _Snippet) -> MatchDetails:
        (score,) = self.model.compute_scores(
            self.model.prepare_query(query.codes, self._whitening),
            [self.model.prepare_target(video.codes, self._whitening)],
        )
        matrix = compute_normalized_similarity(
            self.model, query.codes, video.codes, whitening=self._whitening
        )
        return MatchDetails(query.preview, video.preview, score=float(score), matrix=matrix)
