"""Time-based clip sampling, re-exported from `data_pipelines.sampling.clips`."""

from data_pipelines.sampling.clips import (
    IDENTITY_TRANSFORM,
    Transform,
    parse_transform,
    sample_evenly_spaced_clips,
    sample_shifted_clips,
    sample_transformed_clips,
    sample_video_clips,
)

__all__ = [
    "IDENTITY_TRANSFORM",
    "Transform",
    "parse_transform",
    "sample_evenly_spaced_clips",
    "sample_shifted_clips",
    "sample_transformed_clips",
    "sample_video_clips",
]
