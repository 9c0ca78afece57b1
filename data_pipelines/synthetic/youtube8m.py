"""Generates YouTube-8M shards for the demos. Each label is present in some segments of a video."""

import numpy as np
from etils import epath

from data_pipelines.common.arithmetic import ceil_divide
from data_pipelines.records import tfrecord
from data_pipelines.storage import cache, serialization
from data_pipelines.youtube8m.quantization import quantize
from data_pipelines.youtube8m.schema import FRAMES_PER_SEGMENT, encode_record

_CLASS_MEAN_STD = 0.6
_VIDEO_NOISE_STD = 0.3
_FRAME_NOISE_STD = 0.8
_MAX_LABELS_PER_VIDEO = 3
_MAX_RATED_SEGMENT_COUNT = 3


def ensure_demo_shards() -> epath.Path:
    """Returns a cache directory of shards, generating it on first use."""
    shard_names = [
        f"{level}/{split}0000.tfrecord"
        for level in ("video", "frame")
        for split in ("train", "validate")
    ]
    return cache.ensure_files(
        "demo-shards-1",
        [*shard_names, "vocabulary.csv"],
        lambda directory, _: write_shards(directory),
    )


def write_shards(
    directory: epath.Path,
    video_counts: tuple[int, int] = (1500, 300),
    class_count: int = 24,
    feature_dims: tuple[int, int] = (64, 16),
    frame_count_range: tuple[int, int] = (15, 40),
    seed: int = 0,
) -> None:
    """Writes video-level shards, frame-level shards with rated segments, and a vocabulary.

    Args:
        directory: The output directory.
        video_counts: The number of training videos and of validation videos.
        class_count: The number of classes.
        feature_dims: The dimensions of the RGB and the audio features.
        frame_count_range: The minimum and maximum number of frames per video, inclusive.
        seed: The random seed.
    """
    rng = np.random.default_rng(seed)
    class_means = rng.normal(0, _CLASS_MEAN_STD, (class_count, sum(feature_dims)))
    min_frame_count, max_frame_count = frame_count_range
    for level in "video", "frame":
        (directory / level).mkdir(parents=True, exist_ok=True)
    for split, video_count in zip(("train", "validate"), video_counts, strict=True):
        shard_name = f"{split}0000.tfrecord"
        with (
            (directory / "video" / shard_name).open("wb") as video_level_file,
            (directory / "frame" / shard_name).open("wb") as frame_level_file,
        ):
            for video_id in (f"{split}{index}" for index in range(video_count)):
                frame_count = int(rng.integers(min_frame_count, max_frame_count + 1))
                labels, features, ratings = _generate_video(class_means, frame_count, rng)
                rgb, audio = np.split(features, feature_dims[:1], axis=1)
                tfrecord.write_record(
                    video_level_file, encode_record(video_id, labels, rgb, audio, has_frames=False)
                )
                tfrecord.write_record(
                    frame_level_file,
                    encode_record(video_id, labels, rgb, audio, has_frames=True, ratings=ratings),
                )
    rows = ((index, f"topic {index}", f"group {index % 3}") for index in range(class_count))
    serialization.write_csv(directory / "vocabulary.csv", ("Index", "Name", "Vertical1"), rows)


def _generate_video(
    class_means: np.ndarray, frame_count: int, rng: np.random.Generator
) -> tuple[list[int], np.ndarray, list[tuple[int, int, bool]]]:
    """Returns the labels, quantized features of shape [T, D], and ratings of the first segments.

    The segments cycle through the labels.
    """
    class_count, feature_dim = class_means.shape
    class_weights = 1 / np.arange(2, class_count + 2)
    label_count = rng.integers(1, _MAX_LABELS_PER_VIDEO + 1)
    labels = rng.choice(
        class_count, label_count, replace=False, p=class_weights / class_weights.sum()
    )
    segment_labels = np.resize(labels, ceil_divide(frame_count, FRAMES_PER_SEGMENT))
    frame_labels = segment_labels.repeat(FRAMES_PER_SEGMENT)[:frame_count]
    features = class_means[frame_labels] + rng.normal(0, _VIDEO_NOISE_STD, feature_dim)
    ratings = [
        (segment_index * FRAMES_PER_SEGMENT, label, bool(label == segment_labels[segment_index]))
        for segment_index in range(min(len(segment_labels), _MAX_RATED_SEGMENT_COUNT))
        for label in sorted({int(labels[0]), int(rng.integers(class_count))})
    ]
    noise = rng.normal(0, _FRAME_NOISE_STD, features.shape)
    return labels.tolist(), quantize(features + noise), ratings
