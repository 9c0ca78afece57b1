"""ViSiL's training data: a pool of whitened region vectors, and triplets sampled from it."""

import dataclasses
import functools
from collections import Counter

import numpy as np
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.common.types import Arrays
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.splits.grouping import find_linked_groups
from data_pipelines.storage import atomic, cache, filesystem
from vidjax.models.visil import (
    COMPARATOR_STRIDE,
    NORM_EPSILON,
    WHITENING_EPSILON,
    make_tiled_frame_indices,
)
from vidjax.numerics.types import ArrayTree
from vidjax.numerics.vectors import l2_normalize
from vidjax.numerics.whitening import fit_whitening
from vidjax.visil.copy_augmentation import apply_temporal_transform
from vidjax.visil.model import whiten_vectors
from vidjax.visil.region_cache import VideoVariant, ensure_regions_cached, get_snippet_start
from vidjax.visil.region_extractor import RegionExtractor

_POOL_FILE_NAME = "vectors.npy"
_WHITENING_SAMPLE_COUNT = 50_000
_MAX_NEGATIVE_SIMILARITY = 0.8
"""A video whose mean vector is at least this similar may be an unannotated copy."""


@dataclasses.dataclass(frozen=True)
class TripletSampler:
    """Samples (anchor, positive, negative) snippets from a pool of cached region vectors.

    The pool has one row per frame, for each video and each of its augmented copies.

    Attributes:
        extractor: The network that computes region vectors.
        snippet_length: The maximum number of frames in a snippet.
        whitened_dim: The dimension after PCA whitening. 0 disables the whitening.
        copy_count: The number of augmented copies per video.
        max_video_count: The maximum number of videos in the pool.
        negative_count: The number of hard negatives per video.
        annotated_probability: The probability that the positive is another video of the anchor's
            group, if there is one.
        distractor_probability: The probability that a positive or a negative is surrounded by
            unrelated frames.
    """

    extractor: RegionExtractor
    snippet_length: int
    whitened_dim: int
    copy_count: int
    max_video_count: int
    negative_count: int
    annotated_probability: float
    distractor_probability: float

    def setup(self, source: VideoSource) -> ArrayTree:
        """Selects the videos, fits the whitening, and mines each video's hard negatives.

        Args:
            source: The training videos. Those that share a group with another are preferred.

        Returns:
            The assets for `sample`.
        """
        group_by_id = find_linked_groups(source.videos)
        group_sizes = Counter(group_by_id.values())

        def get_priority(index: int) -> tuple[bool, str]:
            return group_sizes[group_by_id[source[index].id]] == 1, source[index].digest

        video_indices = np.sort(
            sorted(range(len(source)), key=get_priority)[: self.max_video_count]
        )
        videos = [source[index] for index in video_indices]
        groups = np.unique([group_by_id[video.id] for video in videos], return_inverse=True)[1]
        if not groups.any():
            raise InputError("ViSiL requires at least two groups of training videos for negatives.")
        paths = self._ensure_cached(source, video_indices)
        lengths = np.array([len(np.load(path, mmap_mode="r")) for path in paths])
        assets = {
            "videos": video_indices,
            "groups": groups,
            "starts": np.r_[0, lengths.cumsum()],
            # Time ranges of one file share a group, but are not copies of each other.
            "files": np.array([video.source_interval[0] for video in videos], np.uint64),
        }
        assets |= self._fit_whitening(paths, lengths.sum())
        pool_key = [
            [path.name for path in paths],
            [self.extractor.spec.identity, self.whitened_dim],
        ]
        assets["pool"] = np.array(cache.compute_fingerprint(pool_key))
        pool = self._open_pool(source, assets)
        mean_vectors = [
            pool[self._get_pool_rows(assets, index, 0)].mean((0, 1), np.float32)
            for index in range(len(videos))
        ]
        negatives = _mine_hard_negatives(np.array(mean_vectors), groups, self.negative_count)
        return assets | {"negatives": negatives}

    def sample(
        self, source: VideoSource, index: int, rng: np.random.Generator, assets: ArrayTree
    ) -> Arrays:
        """Samples one triplet.

        Args:
            source: The training videos.
            index: The anchor's index in `source`. If the pool is a subset, the anchor is random.
            rng: The random generator.
            assets: The result of `setup`.

        Returns:
            Padded "vectors" of shape [3, snippet_length, R, D] and their "lengths" of shape [3], in
            the order anchor, positive, negative.
        """
        pool = self._open_pool(source, assets)
        groups = assets["groups"]
        snippet_length = self.snippet_length
        get_rows = functools.partial(self._get_pool_rows, assets)
        anchor_index = index if len(groups) == len(source) else int(rng.integers(len(groups)))
        anchor = get_rows(anchor_index, 0)
        is_same_group = groups == groups[anchor_index]
        is_other_file = assets["files"] != assets["files"][anchor_index]
        annotated_indices = np.flatnonzero(is_same_group & is_other_file)

        copy_index = int(rng.integers(self.copy_count) + 1) if self.copy_count else 0
        if len(annotated_indices) and (
            rng.random() < self.annotated_probability or not self.copy_count
        ):
            positive_index = int(rng.choice(annotated_indices))
            copy_index = int(rng.integers(self.copy_count + 1))
            if len(get_rows(positive_index, 0)) > snippet_length:
                copy_index = 0  # A snippet of a longer video may miss the shared content.
            anchor, positive = self._align_snippets(
                pool, anchor, get_rows(positive_index, copy_index)
            )
        else:
            video = source[assets["videos"][anchor_index]]
            start = round(get_snippet_start(video, copy_index, snippet_length))
            anchor = anchor[min(start, len(anchor) - 1) :]
            positive = get_rows(anchor_index, copy_index)
        anchor = anchor[:snippet_length]
        negative_index = rng.choice(assets["negatives"][anchor_index])
        _, negative = self._align_snippets(pool, anchor, get_rows(negative_index, copy_index))

        def sample_distractor() -> np.ndarray:
            rows = get_rows(int(rng.choice(np.flatnonzero(~is_same_group))), 0)
            return rows[rng.integers(len(rows)) :][:snippet_length]

        def augment_snippet(rows: np.ndarray) -> np.ndarray:
            rows = apply_temporal_transform(rows[:snippet_length], sample_distractor(), rng)
            rows = rows[:snippet_length]
            prefix_length, suffix_length = rng.integers(
                (snippet_length - len(rows)) // 2 + 1, size=2
            )
            if rng.random() >= self.distractor_probability:
                return rows
            prefix = sample_distractor()[:prefix_length]
            suffix = sample_distractor()[:suffix_length]
            return np.r_[prefix, rows, suffix]

        # The negative is augmented too, or the augmentation would identify the positive.
        triplet = [anchor, augment_snippet(positive), augment_snippet(negative)]
        vectors = np.zeros((3, snippet_length, *pool.shape[1:]), pool.dtype)
        lengths = np.empty(3, np.int32)
        for position, rows in enumerate(triplet):
            tiled_rows = rows[make_tiled_frame_indices(len(rows))]
            lengths[position] = len(tiled_rows)
            vectors[position, : len(tiled_rows)] = pool[tiled_rows]
        return {"vectors": vectors, "lengths": lengths}

    def _ensure_cached(self, source: VideoSource, video_indices: np.ndarray) -> list[epath.Path]:
        variants = [
            VideoVariant(video_index, copy_index)
            for video_index in video_indices.tolist()
            for copy_index in range(self.copy_count + 1)
        ]
        return ensure_regions_cached(self.extractor, source, variants, self.snippet_length)

    def _get_pool_rows(self, assets: ArrayTree, video_index: int, copy_index: int) -> np.ndarray:
        variant_index = video_index * (self.copy_count + 1) + copy_index
        return np.arange(*assets["starts"][variant_index : variant_index + 2])

    def _align_snippets(
        self, pool: np.ndarray, first_rows: np.ndarray, second_rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Trims two videos' starts, so that their snippets include their most similar frames."""
        if max(len(first_rows), len(second_rows)) <= self.snippet_length:
            return first_rows, second_rows
        first, second = (pool[rows].mean(1, np.float32) for rows in (first_rows, second_rows))
        similarities = first @ second.T
        first_peak, second_peak = np.unravel_index(similarities.argmax(), similarities.shape)
        frames_after = min(len(first) - first_peak, len(second) - second_peak)
        # The peak is centered, or placed later if a video would end before the snippet does.
        preferred_context = max(self.snippet_length // 2, self.snippet_length - frames_after)
        context = max(min(preferred_context, first_peak, second_peak), COMPARATOR_STRIDE - 1)
        first_start = max(first_peak - context, 0)
        second_start = max(second_peak - context, 0)
        return first_rows[first_start:], second_rows[second_start:]

    def _fit_whitening(self, paths: list[epath.Path], frame_count: int) -> Arrays:
        if not self.whitened_dim:
            return {}
        rng = np.random.default_rng(0)
        samples = []
        for path in paths:
            vectors = np.load(path)
            probability = _WHITENING_SAMPLE_COUNT / (frame_count * vectors.shape[1])
            samples.append(vectors[vectors.any(-1) & (rng.random(vectors.shape[:2]) < probability)])
        if sum(map(len, samples)) < 2:
            raise InputError("Cannot fit the whitening: the training videos are blank.")
        whitening = fit_whitening(np.concatenate(samples), self.whitened_dim)
        return whitening.to_projection(WHITENING_EPSILON)

    def _open_pool(self, source: VideoSource, assets: ArrayTree) -> np.ndarray:
        """Memory-maps the [frames, R, D] pool, which is rebuilt if it is missing or corrupt."""
        pool_directory = cache.ensure_files(
            f"regions/pool-{assets['pool']}-{self.extractor.view}",
            [_POOL_FILE_NAME],
            lambda directory, _: self._write_pool(directory / _POOL_FILE_NAME, source, assets),
        )
        path = str(pool_directory / _POOL_FILE_NAME)
        return _memory_map_array(path, filesystem.get_size_and_mtime(path))

    def _write_pool(self, path: epath.Path, source: VideoSource, assets: ArrayTree) -> None:
        whitening = get_whitening(assets)
        with atomic.replace_file(path) as temporary_path, temporary_path.open("wb") as file:
            for index, variant_path in enumerate(self._ensure_cached(source, assets["videos"])):
                vectors = np.load(variant_path).astype(np.float32)
                # A resumed run's offsets apply even if the decoder finds more or fewer frames.
                frame_count = assets["starts"][index + 1] - assets["starts"][index]
                vectors = vectors.take(np.arange(frame_count), axis=0, mode="clip")
                vectors = whiten_vectors(vectors, whitening).astype("<f2")
                if index == 0:
                    shape = int(assets["starts"][-1]), *vectors.shape[1:]
                    header = {"descr": "<f2", "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(vectors.tobytes())


def get_whitening(assets: ArrayTree) -> Arrays | None:
    """Returns the whitening's "mean" and "projection", or None if whitening is disabled.

    Args:
        assets: The result of `TripletSampler.setup`.
    """
    return {name: assets[name] for name in ("mean", "projection")} if "mean" in assets else None


@functools.lru_cache(2)
def _memory_map_array(path: str, version: tuple[int, int]) -> np.ndarray:
    """Maps a file. `version` serves only as part of the cache key."""
    return np.asarray(np.load(path, mmap_mode="r"))


def _mine_hard_negatives(mean_vectors: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Returns [videos, count] indices of the nearest videos in other groups, repeated if few."""
    mean_vectors = l2_normalize(mean_vectors - mean_vectors.mean(0), NORM_EPSILON)
    negatives = []
    for mean_vector, group in zip(mean_vectors, groups, strict=True):
        candidates = np.flatnonzero(groups != group)
        similarities = (mean_vectors @ mean_vector)[candidates]
        is_dissimilar = similarities < _MAX_NEGATIVE_SIMILARITY
        if is_dissimilar.any():
            candidates = candidates[is_dissimilar]
            similarities = similarities[is_dissimilar]
        nearest = candidates[np.argsort(-similarities, kind="stable")[:count]]
        negatives.append(np.resize(nearest, count))
    return np.array(negatives)
