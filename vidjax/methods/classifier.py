"""Supervised classification: fine-tuning, or a linear probe if `classifier.frozen` is set."""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_config_key
from data_pipelines.common.types import ArrayMapping, Arrays
from data_pipelines.datasets.dataset import DataInfo
from data_pipelines.datasets.video_source import VideoSource
from vidjax import losses
from vidjax.adaptation.source_statistics import compute_source_moments
from vidjax.augment import mixup
from vidjax.configuration import Config, check_limits
from vidjax.evaluation.classification import make_multi_hot_encoder
from vidjax.evaluation.defaults import make_classifier_evaluators, make_encoder_evaluators
from vidjax.interfaces.method import Aux, Method
from vidjax.methods import video
from vidjax.models import HeadSpec, ImageResNet, ModelSpec, make_backbone
from vidjax.numerics.types import ClipBatch, ModelState, Params, PyTree
from vidjax.pretrained.hub import load_image_weights

_CONFIG_LIMITS = {
    "classifier.smoothing": (0, 0.99),
    "classifier.jitter": (0, 0.9),
    "classifier.mixup": (0, 10),
}
_WEIGHTS_CONFIG_KEY = "classifier.image_weights"
_DEFAULT_FLIP_PROBABILITY = 0.5
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_DIRECTION_PATTERN = re.compile(r"(left|right)(wards?)?|(anti|counter)?clockwise|c?cw")


def make_method(config: Config, data: DataInfo) -> Method:
    """Creates the supervised classification method.

    Args:
        config: The run's config, with a `classifier` section.
        data: The dataset's classes and their training video counts.

    Raises:
        InputError: If a config value is out of range, or `data` has fewer than two classes.
    """
    check_limits(config, _CONFIG_LIMITS)
    if len(data.class_counts) < 2:
        raise InputError(
            "A classifier requires training videos of at least two classes, but the dataset has "
            f"{len(data.class_counts)}. Use one directory per class, or a table with labels."
        )
    config = _resolve_flip_probability(config, data.classes)
    classifier_config = config.classifier
    head_spec = HeadSpec(len(data.classes), norms=("input",) if classifier_config.frozen else ())
    network = video.make_network(config, classes=head_spec)
    spec = dataclasses.replace(network.spec, classes=data.classes, multi_label=data.multi_label)
    network = network.clone(spec=spec, is_backbone_frozen=classifier_config.frozen)
    sample_clip = video.clip_sampler(network, clips=1, jitter=classifier_config.jitter)
    encode_labels = make_multi_hot_encoder(spec)

    def compute_sampling_weights(source: VideoSource) -> Arrays:
        """Weights the labeled videos equally, or by inverse class frequency with `balance`."""
        label_sets = [metadata.labels for metadata in source.videos]
        if classifier_config.balance:
            weights = [
                sum(1 / data.class_counts[label] for label in labels) for labels in label_sets
            ]
        else:
            weights = [1.0 if labels else 0.0 for labels in label_sets]
        return {"cumulative_weights": np.cumsum(weights, dtype=float)}

    def sample_example(
        source: VideoSource, index: int, rng: np.random.Generator, assets: ArrayMapping
    ) -> Arrays:
        if classifier_config.balance or not source[index].labels:
            cumulative_weights = assets["cumulative_weights"]
            threshold = rng.random() * cumulative_weights[-1]
            index = int(cumulative_weights.searchsorted(threshold, side="right"))
        mixup_alpha = classifier_config.mixup
        mixup_weight = rng.beta(mixup_alpha, mixup_alpha) if mixup_alpha else 0.0
        targets = {
            "labels": encode_labels(source[index]),
            "mixed_in": np.float32(min(mixup_weight, 1 - mixup_weight)),
        }
        return {**sample_clip(source, index, rng), **targets}

    def compute_loss(
        params: Params, state: ModelState, batch: ClipBatch, key: Array
    ) -> tuple[Array, Aux]:
        view_key, dropout_key = jax.random.split(key)
        views = video.random_views(config, batch, view_key)[0][:, 0]
        targets = batch["labels"]
        if classifier_config.mixup:
            views = mixup(views, batch["mixed_in"])
            targets = mixup(targets, batch["mixed_in"])
        outputs, state = video.training_outputs(network, params, state, views, key=dropout_key)
        logits = outputs["classes"]
        loss = losses.cross_entropy_loss(
            logits, targets, multi_label=spec.multi_label, smoothing=classifier_config.smoothing
        ).mean()
        is_correct = jnp.take_along_axis(batch["labels"], logits.argmax(1)[:, None], 1)
        return loss, Aux(state, {"top_1": is_correct})

    classification_evaluators = make_classifier_evaluators(
        network, config, include_train_split=True
    )
    return Method(
        model=spec,
        sample=sample_example,
        init=functools.partial(video.init_network, network),
        loss=compute_loss,
        trainable=_make_head_only_mask if classifier_config.frozen else None,
        views=["augmented"],
        setup=compute_sampling_weights,
        finish=functools.partial(compute_source_moments, network, config.eval.clips),
        start=_make_image_weight_loader(spec, classifier_config.get("image_weights")),
        evaluators=[
            *(classification_evaluators if data.labelled else []),
            *make_encoder_evaluators(network, config, data),
        ],
    )


def _make_image_weight_loader(
    spec: ModelSpec, source: str | None
) -> Callable[..., tuple[Params, ModelState]] | None:
    """Returns a `Method.start` that loads image ResNet weights into all but the temporal layers."""
    if not source:
        return None

    def load_backbone(
        params: Params, state: ModelState, assets: ArrayMapping
    ) -> tuple[Params, ModelState]:
        backbone = make_backbone(spec.backbone, **spec.options)
        if not isinstance(backbone, ImageResNet):
            raise InputError(
                f"Image weights are incompatible with the backbone {spec.backbone}. "
                f"Set {format_config_key(_WEIGHTS_CONFIG_KEY, '')}."
            )
        image_network = backbone.clone(temporal_mixer=None)
        image_variables = load_image_weights(
            source, image_network, input_shape=(1, 1, 32, 32, 3), config_key=_WEIGHTS_CONFIG_KEY
        ).variables
        log.info("Initializing the backbone from %s.", source)

        def merge_collection(initial: PyTree, collection: str) -> PyTree:
            pretrained = {"backbone": image_variables[collection]}
            return unflatten_dict(flatten_dict(initial) | flatten_dict(pretrained))

        batch_stats = merge_collection(state["batch_stats"], "batch_stats")
        return merge_collection(params, "params"), {**state, "batch_stats": batch_stats}

    return load_backbone


def _make_head_only_mask(params: Params) -> dict[str, bool]:
    return {name: name != "backbone" for name in params}


def _resolve_flip_probability(config: Config, classes: Sequence[str]) -> Config:
    """Fills in an unset `augment.flip`, with zero if mirroring could change a label."""
    if config.augment.flip is not None:
        return config
    directional_classes = [name for name in classes if _has_direction_word(name)]
    if directional_classes:
        log.info(
            "Disabling horizontal flips, because the class name '%s' contains a direction.",
            directional_classes[0],
        )
    config = copy.deepcopy(config)
    config.augment.flip = 0.0 if directional_classes else _DEFAULT_FLIP_PROBABILITY
    return config


def _has_direction_word(class_name: str) -> bool:
    words = _WORD_PATTERN.findall(class_name)
    return any(_DIRECTION_PATTERN.fullmatch(word.lower()) for word in words)
