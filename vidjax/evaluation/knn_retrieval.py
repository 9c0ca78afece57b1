"""Nearest-neighbor retrieval, with evaluation videos as queries and training videos as gallery."""

import functools

import numpy as np
from jax import Array

from data_pipelines.common.types import HostBatch
from data_pipelines.datasets.video_source import VideoSource
from vidjax.inference.video_forward import (
    compute_video_outputs,
    count_stored_crops,
    get_input_spec,
    load_views,
)
from vidjax.inference.view_protocol import CENTER_CROP, ViewProtocol
from vidjax.interfaces.evaluator import Evaluator
from vidjax.models import VideoNetwork
from vidjax.numerics.types import ClipBatch, ModelState, Params
from vidjax.numerics.vectors import l2_normalize

_RECALL_CUTOFFS = (1, 5, 10, 20, 50)


def make_retrieval_evaluator(network: VideoNetwork, protocol: ViewProtocol) -> Evaluator:
    """Creates an evaluator that ranks by cosine similarity. With a center crop, it is VCOP's.

    Args:
        network: The encoder to evaluate.
        protocol: The views of each video.
    """
    input_spec = get_input_spec(network)
    protocol = protocol.with_single_center_crop()

    def sample_example(source: VideoSource, index: int, _rng: np.random.Generator) -> HostBatch:
        views = load_views(input_spec, protocol, source, index)
        return {**views, "labels": source.get_multi_hot_labels(index)}

    def embed_batch(params: Params, state: ModelState, batch: ClipBatch) -> tuple[Array, Array]:
        outputs = compute_video_outputs(network, protocol, params, state, batch)
        return outputs["embedding"], batch["labels"]

    return Evaluator(
        sample=sample_example,
        apply=embed_batch,
        reducer=RecallReducer,
        splits=("train", "eval"),
        protocol={
            "retrieval_clips": protocol.clip_count,
            "retrieval_crop": "centre" if protocol.name == CENTER_CROP else protocol.name,
            "retrieval_metric": "cosine",
        },
        count_crops=functools.partial(count_stored_crops, protocol),
    )


class RecallReducer:
    """Computes recall@k: the fraction of queries with a same-class video among their k nearest.

    It stores the gallery and scores the queries as they arrive. Unlabeled videos are ignored.
    """

    def __init__(self) -> None:
        self._gallery_batches: list[tuple[np.ndarray, np.ndarray]] = []
        self._hit_batches: list[np.ndarray] = []

    def add(self, split: str, outputs: tuple[np.ndarray, np.ndarray]) -> None:
        """Adds a batch to the gallery, or scores it as queries.

        Args:
            split: "train" for gallery videos, which must all precede the "eval" queries.
            outputs: Embeddings of shape [B, D] and multi-hot labels of shape [B, C].
        """
        is_labeled = outputs[1].any(1)
        embeddings, labels = (array[is_labeled] for array in outputs)
        embeddings = l2_normalize(embeddings, epsilon=1e-12)
        if split == "train":
            self._gallery_batches.append((embeddings, labels))
            return
        gallery_embeddings, gallery_labels = self._gallery
        if not len(gallery_embeddings):
            return
        distances = -(embeddings @ gallery_embeddings.T)
        neighbor_count = min(max(_RECALL_CUTOFFS), len(gallery_embeddings))
        neighbors = np.argpartition(distances, neighbor_count - 1, axis=1)[:, :neighbor_count]
        order = np.take_along_axis(distances, neighbors, 1).argsort(1, kind="stable")
        neighbor_labels = gallery_labels[np.take_along_axis(neighbors, order, 1)]
        is_match = (neighbor_labels & labels[:, None]).any(2)
        self._hit_batches.append(
            np.stack([is_match[:, :k].any(1) for k in _RECALL_CUTOFFS], axis=1)
        )

    def result(self) -> dict[str, float]:
        """Returns the recalls and the query and gallery sizes, or no metrics without queries."""
        if not sum(map(len, self._hit_batches)):
            return {}
        hits = np.concatenate(self._hit_batches)
        recalls = {
            f"recall_at_{k}": float(recall)
            for k, recall in zip(_RECALL_CUTOFFS, hits.mean(0), strict=True)
        }
        sizes = {"retrieval_queries": len(hits), "retrieval_gallery": len(self._gallery[0])}
        return recalls | sizes

    @functools.cached_property
    def _gallery(self) -> tuple[np.ndarray, np.ndarray]:
        """The concatenated embeddings and labels. The first access frees the separate batches."""
        embeddings, labels = zip(*self._gallery_batches, strict=True)
        self._gallery_batches.clear()
        return np.concatenate(embeddings), np.concatenate(labels)
