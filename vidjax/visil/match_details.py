"""The data that a report shows for a match: frames of both videos, and their similarity matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vidjax.visil import batched_similarity
from vidjax.visil.model import SimilarityModel

PREVIEW_FRAME_COUNT = 4
"""The number of frames shown for each video of a match."""
Span = tuple[float, float]


class VideoPreview(NamedTuple):
    """One of the two videos of a match.

    Attributes:
        name: The video's id.
        matrix_span: The time range that the similarity matrix covers, in seconds.
        frames: Pairs of a time in seconds and a uint8 frame of shape [H, W, 3].
        match_fractions: The start and end of the match, as fractions of the matrix's side.
        error_message: The reason why `frames` is empty, if it is.
    """

    name: str
    matrix_span: Span
    frames: Sequence[tuple[float, np.ndarray]]
    match_fractions: Span | None = None
    error_message: str = ""


class MatchDetails(NamedTuple):
    """A match between two videos.

    Attributes:
        query: The video along the rows of `matrix`.
        video: The video along its columns.
        score: The score of the match.
        matrix: Frame similarities of shape [Tq, Tt]: one per second, or fewer for long videos.
    """

    query: VideoPreview
    video: VideoPreview
    score: float
    matrix: np.ndarray


def compute_normalized_similarity(
    model: SimilarityModel,
    query_codes: np.ndarray,
    video_codes: np.ndarray,
    *,
    whitening: np.ndarray | None,
) -> np.ndarray:
    """Computes frame similarities, scaled so that the query's self-similarity peaks at 1.

    The scaling removes the effect of the attention weights on the range of the values.

    Args:
        model: The model that computed the codes.
        query_codes: An int8 array of shape [Tq, R, D].
        video_codes: An int8 array of shape [Tt, R, D].
        whitening: The library whitening, of shape [D, D], or None.

    Returns:
        An array of shape [Tq, Tt].
    """
    vectors, weights = model.decode_regions(query_codes, whitening)
    self_similarity = np.square(weights * np.linalg.norm(vectors, axis=-1)).mean(1).max()
    query = model.prepare_query(query_codes, whitening)
    target = model.prepare_target(video_codes, whitening)
    matrix = next(batched_similarity.iter_frame_similarities(query, [target], model.symmetric))
    return matrix / max(self_similarity, 1e-6)
