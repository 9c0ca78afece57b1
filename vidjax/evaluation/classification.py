"""Classifier evaluation: multi-view accuracy, and ablations that measure reliance on the scene."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from data_pipelines.common.types import HostBatch
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.metadata import Video
from vidjax.evaluation.metrics import average_precision, wilson_interval
from vidjax.inference.predictions import find_top_indices
from vidjax.inference.video_forward import (
    compute_video_outputs,
    count_stored_crops,
    get_input_spec,
    select_stored_clips,
)
from vidjax.inference.view_protocol import ViewProtocol
from vidjax.interfaces.evaluator import Evaluator, Table
from vidjax.models import ModelSpec, VideoNetwork
from vidjax.numerics.types import ClipBatch, ModelState, Params

_MAX_TRAINING_VIDEO_COUNT = 256
_MULTI_LABEL_THRESHOLD = 0.5
_TABLE_DECIMALS = 4

_FrameIndexTransform = Callable[[np.ndarray, np.random.Generator], np.ndarray]
"""Maps frame indices of shape [N, T] to new ones of the same shape."""


def _keep_frames(frame_indices: np.ndarray, _rng: np.random.Generator) -> np.ndarray:
    return frame_indices


def _repeat_center_frame(frame_indices: np.ndarray, _rng: np.random.Generator) -> np.ndarray:
    frame_count = frame_indices.shape[1]
    return frame_indices[:, [frame_count // 2] * frame_count]


def _shuffle_frames(frame_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.permuted(frame_indices, axis=1)


_MOTION_ABLATIONS: dict[str, _FrameIndexTransform] = {
    "top_1_still": _repeat_center_frame,
    "top_1_shuffled": _shuffle_frames,
}


def make_multi_hot_encoder(spec: ModelSpec) -> Callable[[Video], np.ndarray]:
    """Creates a function that encodes a video's labels as a boolean vector of shape [C].

    Labels are matched by name, since another dataset may order its classes differently. Unknown
    labels are ignored.

    Args:
        spec: The model whose `classes` define the order.
    """
    class_indices = {name: index for index, name in enumerate(spec.classes)}

    def encode_labels(video: Video) -> np.ndarray:
        multi_hot = np.zeros(len(class_indices), bool)
        multi_hot[[class_indices[label] for label in video.labels if label in class_indices]] = True
        return multi_hot

    return encode_labels


def make_classification_evaluators(
    network: VideoNetwork,
    protocol: ViewProtocol,
    include_train_split: bool,
) -> list[Evaluator]:
    """Creates the accuracy evaluator, followed by those for static and shuffled clips.

    Args:
        network: A network with a "classes" head.
        protocol: The views of each video.
        include_train_split: Whether to also score a sample of the training videos, which gives the
            generalization gap.
    """
    input_spec = get_input_spec(network)
    encode_labels = make_multi_hot_encoder(network.spec)
    count_crops = functools.partial(count_stored_crops, protocol)

    def sample_example(
        transform: _FrameIndexTransform, source: VideoSource, index: int, rng: np.random.Generator
    ) -> HostBatch:
        frame_indices = select_stored_clips(input_spec, protocol.clip_count, source[index])
        crop_count = count_crops(source, index)
        clips = source.clips(
            index, transform(frame_indices, rng), crop_count=crop_count, squeeze=protocol.squeeze
        )
        return {**clips, "labels": encode_labels(source[index])}

    def predict_batch(params: Params, state: ModelState, batch: ClipBatch) -> tuple[Array, Array]:
        outputs = compute_video_outputs(network, protocol, params, state, batch)
        return outputs["probabilities"], batch["labels"]

    accuracy_evaluator = Evaluator(
        sample=functools.partial(sample_example, _keep_frames),
        apply=predict_batch,
        reducer=functools.partial(AccuracyReducer, network.spec),
        splits=("train", "eval") if include_train_split else ("eval",),
        protocol={
            "test_views": protocol.name,
            "test_clips": protocol.clip_count,
            "test_crops": protocol.fixed_crop_count or "auto",
        },
        most_train=_MAX_TRAINING_VIDEO_COUNT,
        count_crops=count_crops,
    )
    ablation_evaluators = [
        Evaluator(
            sample=functools.partial(sample_example, transform),
            apply=predict_batch,
            reducer=functools.partial(Top1Reducer, metric_name),
            when="final",
            count_crops=count_crops,
        )
        for metric_name, transform in _MOTION_ABLATIONS.items()
    ]
    return [accuracy_evaluator, *ablation_evaluators]


def make_ensemble_evaluator(members: Sequence[Evaluator]) -> Evaluator:
    """Creates an evaluator that averages the probabilities of several models.

    Args:
        members: Each model's instance of the same classification evaluator.

    Returns:
        An evaluator whose `params` and `state` are lists, with one entry per model.
    """
    samplers: list[Any] = [member.sample for member in members]

    def sample_example(source: VideoSource, index: int, _rng: np.random.Generator) -> HostBatch:
        return [sample(source, index, np.random.default_rng(index)) for sample in samplers]

    def predict_batch(
        all_params: list[Params], states: list[ModelState], batches: list[ClipBatch]
    ) -> tuple[Array, Array]:
        inputs = zip(members, all_params, states, batches, strict=True)
        outputs = [member.apply(params, state, batch) for member, params, state, batch in inputs]
        probabilities, labels = zip(*outputs, strict=True)
        return jnp.stack(probabilities).mean(0), labels[0]

    return dataclasses.replace(members[0], sample=sample_example, apply=predict_batch)


class _PredictionCollector:
    """Accumulates each split's probabilities and labels, and drops unlabeled videos."""

    def __init__(self) -> None:
        self._batches: dict[str, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)

    def add(self, split: str, outputs: tuple[np.ndarray, np.ndarray]) -> None:
        """Stores a batch of probabilities and multi-hot labels, both of shape [B, C]."""
        probabilities, labels = outputs
        is_labeled = labels.any(1)
        if is_labeled.any():
            self._batches[split].append((probabilities[is_labeled], labels[is_labeled]))

    def _concatenate_split(self, split: str) -> list[np.ndarray]:
        """Returns the probabilities and the labels, or an empty list without labeled videos."""
        return [np.concatenate(arrays) for arrays in zip(*self._batches[split], strict=True)]


class Top1Reducer(_PredictionCollector):
    """Computes the top-1 accuracy on the evaluation split."""

    def __init__(self, metric_name: str) -> None:
        """Initializes the reducer.

        Args:
            metric_name: The key of the accuracy in the result.
        """
        super().__init__()
        self._metric_name = metric_name

    def result(self) -> dict[str, float]:
        """Returns the accuracy, or no metrics if there is no labeled video."""
        if not (eval_outputs := self._concatenate_split("eval")):
            return {}
        probabilities, labels = eval_outputs
        return {self._metric_name: _top_k_accuracy(probabilities, labels, k=1)}


class AccuracyReducer(_PredictionCollector):
    """Computes classification metrics. A prediction is correct if it is any of a video's labels."""

    def __init__(self, spec: ModelSpec) -> None:
        """Initializes the reducer.

        Args:
            spec: The model, which provides the class names.
        """
        super().__init__()
        self._spec = spec

    def result(self) -> dict[str, float | Table]:
        """Returns the metrics and tables, or none if there is no labeled evaluation video."""
        if not (eval_outputs := self._concatenate_split("eval")):
            return {}
        probabilities, labels = eval_outputs
        top_1 = _top_k_accuracy(probabilities, labels, k=1)
        top_1_low, top_1_high = wilson_interval(top_1, len(labels))
        metrics: dict[str, float | Table] = {
            "top_1": top_1,
            "top_5": _top_k_accuracy(probabilities, labels, k=5),
            "top_1_low": top_1_low,
            "top_1_high": top_1_high,
            "labelled_videos": len(labels),
            "majority_baseline": float(labels.mean(0).max()),
        }
        if train_outputs := self._concatenate_split("train"):
            train_probabilities, train_labels = train_outputs
            train_top_1 = _top_k_accuracy(train_probabilities, train_labels, k=1)
            metrics["train_top_1"] = train_top_1
            metrics["generalisation_gap"] = train_top_1 - top_1
        return metrics | self._compute_class_metrics(probabilities, labels)

    def _compute_class_metrics(
        self, probabilities: np.ndarray, labels: np.ndarray
    ) -> dict[str, float | Table]:
        """Returns the per-class tables and their means, over the classes that have videos."""
        classes = self._spec.classes
        if self._spec.multi_label:
            is_predicted = probabilities >= _MULTI_LABEL_THRESHOLD
        else:
            is_predicted = probabilities.argmax(1)[:, None] == np.arange(len(classes))
        video_counts = labels.sum(0).tolist()
        recalls = []
        average_precisions = []
        class_rows = []
        for index in np.flatnonzero(labels.any(0)).tolist():
            recall = float(is_predicted[labels[:, index], index].mean())
            precision = average_precision(probabilities[:, index], labels[:, index])
            recall_interval = wilson_interval(recall, video_counts[index])
            rounded_values = np.round([recall, *recall_interval, precision], _TABLE_DECIMALS)
            recalls.append(recall)
            average_precisions.append(precision)
            class_rows.append((classes[index], video_counts[index], *rounded_values))

        header = ("class", "videos", "recall", "recall_low", "recall_high", "average_precision")
        metrics: dict[str, float | Table] = {
            "map": float(np.mean(average_precisions)),
            "per_class": Table(header, class_rows),
        }
        if not self._spec.multi_label:
            metrics["balanced_accuracy"] = float(np.mean(recalls))
            confusion_rows = [
                (name, *is_predicted[labels[:, index]].sum(0).tolist())
                for index, name in enumerate(classes)
            ]
            metrics["confusion"] = Table(("true class", *classes), confusion_rows)
        return metrics


def _top_k_accuracy(probabilities: np.ndarray, labels: np.ndarray, k: int) -> float:
    top_indices = find_top_indices(probabilities, k)
    return float(np.take_along_axis(labels, top_indices, 1).any(1).mean())
