"""Label-free metrics that detect representation collapse."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from vidjax import losses
from vidjax.inference.video_forward import (
    apply_to_center_crops,
    get_input_spec,
    make_transform_sampler,
)
from vidjax.interfaces.evaluator import Evaluator
from vidjax.models import VideoNetwork
from vidjax.numerics.types import ClipBatch, ModelState, Params
from vidjax.numerics.vectors import l2_normalize
from vidjax.sampling import IDENTITY_TRANSFORM

_VIDEOS_PER_GALLERY = 256
_TIE_TOLERANCE = 1e-6


def make_collapse_evaluator(network: VideoNetwork) -> Evaluator:
    """Creates an evaluator that compares the embeddings of two random clips per video.

    Args:
        network: The encoder to evaluate.
    """

    def embed_batch(params: Params, state: ModelState, batch: ClipBatch) -> Array:
        embeddings = apply_to_center_crops(network, params, state, batch)["embedding"]
        return l2_normalize(embeddings, losses.NORM_EPSILON)

    sampler = make_transform_sampler(
        get_input_spec(network), [IDENTITY_TRANSFORM] * 2, jitter=0, center_crop=True
    )
    return Evaluator(sampler, embed_batch, CollapseReducer)


class CollapseReducer:
    """Computes the embeddings' standard deviation and their clip matching accuracy.

    The accuracy is the fraction of first clips whose nearest neighbor, among the second clips of
    about 256 videos, is from the same video.
    """

    def __init__(self) -> None:
        self._embedding_batches: list[np.ndarray] = []

    def add(self, split: str, outputs: np.ndarray) -> None:
        """Stores a batch of embeddings.

        Args:
            split: Unused, since the evaluator reads one split.
            outputs: L2-normalized embeddings of shape [B, 2, D].
        """
        self._embedding_batches.append(outputs)

    def result(self) -> dict[str, float]:
        """Returns the metrics, or none if there are fewer than two videos."""
        pairs = np.concatenate(self._embedding_batches)
        if len(pairs) < 2:
            return {}
        gallery_count = max(round(len(pairs) / _VIDEOS_PER_GALLERY), 1)
        galleries = [pairs[start::gallery_count] for start in range(gallery_count)]
        hit_count = sum(_count_hits(gallery[:, 0] @ gallery[:, 1].T) for gallery in galleries)
        return {
            "neighbour_accuracy": float(hit_count / len(pairs)),
            "embedding_spread": float(losses.compute_embedding_std(jnp.asarray(pairs[:, 0]))),
        }


def _count_hits(similarities: np.ndarray) -> int:
    """Counts the rows whose diagonal entry is the unique maximum.

    A tie is a miss, because otherwise rounding errors would decide among identical videos.
    """
    reaches_diagonal = similarities >= similarities.diagonal()[:, None] - _TIE_TOLERANCE
    return int((reaches_diagonal.sum(1) == 1).sum())
