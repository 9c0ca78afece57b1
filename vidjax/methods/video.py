"""Building blocks for methods that train a `VideoNetwork`, including custom methods."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from data_pipelines.common.errors import check_choice
from data_pipelines.datasets.dataset import DataInfo
from data_pipelines.loader import Sampler
from vidjax import augment
from vidjax.augment import AugmentationStrengths, Box
from vidjax.configuration import Config
from vidjax.evaluation import Evaluator
from vidjax.evaluation.defaults import make_encoder_evaluators
from vidjax.inference.video_forward import get_input_spec, make_transform_sampler
from vidjax.interfaces.method import Method
from vidjax.models import BACKBONES, MODALITIES, STEMS, HeadSpec, ModelSpec, VideoNetwork
from vidjax.models.variables import make_variables
from vidjax.numerics.types import ArrayTree, ClipBatch, ModelState, Params
from vidjax.runtime import backend
from vidjax.sampling import IDENTITY_TRANSFORM, Transform


def pretraining(
    config: Config,
    data: DataInfo,
    network: VideoNetwork,
    evaluators: Sequence[Evaluator] = (),
    **method_fields: Any,
) -> Method:
    """Creates a self-supervised method.

    Args:
        config: The run's config.
        data: The dataset's sizes and labels.
        network: The network to train.
        evaluators: The method's own evaluators. Retrieval, the collapse metrics and the temporal
            probes are appended to them.
        **method_fields: The other fields of `Method`. `sample` and `loss` are required, and `init`
            defaults to `init_network`.
    """
    method_fields.setdefault("init", functools.partial(init_network, network))
    evaluators = [*evaluators, *make_encoder_evaluators(network, config, data)]
    return Method(network.spec, evaluators=evaluators, uses_labels=False, **method_fields)


def clip_sampler(
    network: VideoNetwork, clips: int | Sequence[Transform] = 1, jitter: float = 0.0
) -> Sampler:
    """Creates a `Method.sample` function that reads random clips of a video.

    Args:
        network: The network whose input format the clips have.
        clips: The number of untransformed clips per video, or one temporal transform per clip.
        jitter: The maximum relative change of each clip's playback speed.
    """
    transforms = [IDENTITY_TRANSFORM] * clips if isinstance(clips, int) else clips
    return make_transform_sampler(get_input_spec(network), transforms, jitter)


def make_network(config: Config, **heads: HeadSpec) -> VideoNetwork:
    """Creates the network that `config.model`, `config.input` and `config.precision` describe.

    Args:
        config: The run's config.
        **heads: The heads, by output name.

    Raises:
        InputError: If the backbone, the stem or the modality is unknown.
    """
    check_choice("backbone", config.model.backbone, BACKBONES)
    check_choice("stem", config.model.stem, STEMS)
    check_choice("modality", config.input.modality, MODALITIES)
    spec = ModelSpec.from_config(config, **heads)
    return VideoNetwork(spec, backend.get_compute_dtype(config.precision))


def init_network(
    network: VideoNetwork,
    key: Array,
    batch: ClipBatch | None = None,
    assets: ArrayTree | None = None,
) -> tuple[Params, ModelState]:
    """Returns initial parameters and state. With `network` bound, it implements `Method.init`.

    Args:
        network: The network to initialize.
        key: PRNG key.
        batch: Unused. It is part of the `Method.init` signature.
        assets: Unused. It is part of the `Method.init` signature.
    """
    spec = get_input_spec(network)
    variables = network.init(key, jnp.zeros((1, spec.sampled_frame_count, spec.size, spec.size, 3)))
    return variables["params"], {"batch_stats": variables.get("batch_stats", {})}


def training_outputs(
    network: VideoNetwork, params: Params, state: ModelState, views: Array, key: Array
) -> tuple[dict[str, Array], ModelState]:
    """Applies a network in training mode, with batch statistics and dropout.

    Args:
        network: The network to apply.
        params: The network's parameters.
        state: The model state, with the running statistics under "batch_stats".
        views: RGB values in [0, 1], of shape [..., T, H, W, 3].
        key: PRNG key for dropout.

    Returns:
        The outputs by name, each of shape [..., D], and `state` with updated running statistics.
    """
    outputs, updated_collections = network.apply(
        make_variables(params, state),
        views,
        use_batch_stats=True,
        use_dropout=True,
        rngs={"dropout": key},
        mutable="batch_stats",
    )
    return outputs, {**state, **updated_collections}


def random_views(config: Config, batch: ClipBatch, key: Array) -> tuple[Array, Box]:
    """Augments each clip of a batch independently, as `config.augment` specifies.

    Args:
        config: The run's config.
        batch: Padded uint8 "frames" of shape [B, N, T, H, W, 3], and their unpadded "size", of
            shape [B, 2].
        key: PRNG key.

    Returns:
        The views, of shape [B, N, T, S, S, 3] with S = `config.input.size` and values in [0, 1],
        and their crop boxes, whose fields have shape [B, N].
    """
    keys = jax.random.split(key, len(batch["frames"]))
    # Inversion only negates frame differences, but it would destroy the appearance of RGB frames.
    allows_inversion = config.input.modality == "diff"
    strengths = AugmentationStrengths(
        min_area=config.augment.min_area,
        max_aspect=config.augment.max_aspect,
        flip_probability=config.augment.flip,
        color_probability=config.augment.colour,
        brightness=config.augment.brightness,
        contrast=config.augment.contrast,
        saturation=config.augment.saturation,
        hue=config.augment.hue,
        grayscale_probability=config.augment.grey,
        invert_probability=config.augment.get("invert", 0.0) if allows_inversion else 0.0,
    )
    with backend.use_precision(backend.get_compute_dtype(config.precision)):
        return augment.augment_batch(
            keys, batch["frames"], batch["size"], output_side=config.input.size, strengths=strengths
        )


def average_over_moving_videos(batch: ClipBatch, values: Array) -> Array:
    """Averages per-video values, excluding videos whose clips repeat a single frame.

    Args:
        batch: A batch whose "moves" mask has shape [B].
        values: Shape [B].

    Returns:
        A scalar, which is zero if all videos are excluded.
    """
    return (values * batch["moves"]).sum() / batch["moves"].sum().clip(1)
