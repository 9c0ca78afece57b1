"""Selects the frames of a batch before reading, so that only those frames are copied."""

import numpy as np

from data_pipelines.loader import UniformDraw
from data_pipelines.youtube8m.source import FeatureSource

SAMPLING_MODES = ("mean", "sample", "random", "run", "all")
MAX_FRAME_COUNT = 300
"""The length of a model's input in the official protocol."""


def load_feature_batch(
    source: FeatureSource,
    indices: np.ndarray,
    draw: UniformDraw | None,
    *,
    sampling: str,
    frames: int,
    audio: bool,
    should_subsample: bool = False,
) -> dict[str, np.ndarray]:
    """Loads the features and targets of a batch of examples.

    | `sampling` | Training                    | Evaluation                    |
    |------------|-----------------------------|-------------------------------|
    | "mean"     | The mean, as one frame      | The mean, as one frame        |
    | "sample"   | `frames` random frames      | `frames` evenly spaced frames |
    | "random"   | `frames` random frames      | All frames                    |
    | "run"      | `frames` consecutive frames | All frames                    |
    | "all"      | The first `frames` frames   | The first `frames` frames     |

    "All frames" and "the first" count among at most `max(frames, MAX_FRAME_COUNT)` frames.

    Args:
        source: The examples.
        indices: Example indices of shape [B].
        draw: The source of random numbers in training, or None in evaluation.
        sampling: One of `SAMPLING_MODES`.
        frames: The number of frames to sample per example.
        audio: Whether to append the audio features to the RGB features.
        should_subsample: If True, a longer example is reduced to that many evenly spaced frames.
            Otherwise it is truncated, as in the official protocol.

    Returns:
        "frames" of shape [B, T, D] (float32 for "mean", else uint8 codes), a boolean "mask" of
        shape [B, T] that is False for padding, and the items of `source.get_targets`.
    """
    lengths = source.lengths[indices, None]
    if sampling == "mean":
        features = source.read_means(indices, audio)[:, None]
        mask = np.ones_like(lengths, bool)
    else:
        frame_indices = _select_frame_indices(
            lengths,
            source.max_length,
            sampling=sampling,
            frame_count=frames,
            draw=draw,
            should_subsample=should_subsample,
        )
        features = source.read_frames(indices, frame_indices, audio)
        mask = frame_indices < lengths
    return {"frames": features, "mask": mask, **source.get_targets(indices)}


def _select_frame_indices(
    lengths: np.ndarray,
    max_length: int,
    *,
    sampling: str,
    frame_count: int,
    draw: UniformDraw | None,
    should_subsample: bool,
) -> np.ndarray:
    """Returns frame indices of shape [B, T], for `lengths` of shape [B, 1]."""
    if draw and sampling in ("sample", "random"):
        return (draw(frame_count) * lengths).astype(np.int32)
    if sampling == "sample":
        return ((np.arange(frame_count) + 0.5) / frame_count * lengths).astype(np.int32)
    frame_limit = max(frame_count, MAX_FRAME_COUNT)
    window_size = frame_count if draw or sampling == "all" else frame_limit
    offsets = np.arange(min(window_size, max_length))
    if draw and sampling == "run":
        max_starts = (lengths - window_size).clip(0)
        return (draw(1) * (max_starts + 1)).astype(np.int32) + offsets
    excess_counts = (lengths - frame_limit).clip(0) if should_subsample else np.zeros_like(lengths)
    return offsets + offsets * excess_counts // frame_limit
