"""DSM (Wang et al., AAAI 2021): contrastive learning that decouples the scene and the motion.

The positive has the anchor's motion in a warped scene. The negative has the anchor's scene with
different motion.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_pipelines.common.errors import InputError, check_choice
from data_pipelines.common.parameter_names import format_config_key
from data_pipelines.common.types import HostBatch
from data_pipelines.datasets.dataset import DataInfo
from data_pipelines.datasets.video_source import VideoSource
from vidjax import losses
from vidjax.augment import apply_thin_plate_warp, scale_motion
from vidjax.configuration import Config, check_limits
from vidjax.inference.video_forward import get_input_spec
from vidjax.interfaces.method import Aux, Method
from vidjax.methods import video
from vidjax.methods.momentum import MomentumContrast
from vidjax.numerics.types import ClipBatch, ModelState, Params
from vidjax.numerics.vectors import l2_normalize
from vidjax.sampling import sample_shifted_clips

_CONFIG_LIMITS = {
    "dsm.warp_strength": (0, 0.25),
    "dsm.min_shift": (0, 60),
    "dsm.max_shift": (0, 60),
    "dsm.max_flow_factor": (0, 100),
    "dsm.margin": (0, 2),
    "input.frames": (2, 1024),
}


def make_method(config: Config, data: DataInfo) -> Method:
    """Creates the DSM pretraining method.

    Args:
        config: The run's config, with `dsm` and `contrast` sections.
        data: The dataset's sizes and labels.

    Raises:
        InputError: If the config is invalid.
    """
    _check_config(config)
    dsm_config = config.dsm
    contrast = MomentumContrast.from_config(config, data)
    network = contrast.network
    uses_queue = dsm_config.loss != "triplet"
    input_spec = get_input_spec(network)

    def sample_example(source: VideoSource, index: int, rng: np.random.Generator) -> HostBatch:
        """Reads one clip for the anchor and positive and, with `dsm.shift`, a negative clip."""
        sign = rng.choice([-1, 1])
        shift_seconds = sign * rng.uniform(dsm_config.min_shift, dsm_config.max_shift)
        shifts = [0, shift_seconds] if dsm_config.shift else [0]
        frame_indices = sample_shifted_clips(
            source[index], shifts, input_spec.sampled_frame_count, input_spec.interval, rng
        )
        return {**source.clips(index, frame_indices, rng), "index": np.int32(index)}

    def compute_loss(
        params: Params, state: ModelState, batch: ClipBatch, key: Array
    ) -> tuple[Array, Aux]:
        view_key, online_key, teacher_key = jax.random.split(key, 3)
        anchor_views, *other_views = make_triplet_views(config, batch, view_key)
        # Without a queue there is no momentum encoder, so the online network embeds the anchors.
        online_views = jnp.stack(
            other_views if uses_queue else [*other_views, anchor_views], axis=1
        )
        outputs, state = video.training_outputs(
            network, params, state, views=online_views, key=online_key
        )
        projections = l2_normalize(outputs["projection"], losses.NORM_EPSILON)
        positives, *other_projections = jnp.unstack(projections, axis=1)
        if uses_queue:
            anchors = contrast.encode_keys(state, anchor_views, teacher_key)
        else:
            anchors = other_projections.pop()
        negatives = other_projections[0] if other_projections else None

        loss_terms = {}
        metrics = {"embedding_spread": losses.compute_embedding_std(positives)}
        if uses_queue:
            loss_terms["contrastive_loss"], contrast_metrics = contrast.compute_loss(
                state,
                queries=positives,
                keys=anchors,
                video_indices=batch["index"],
                hard_negatives=negatives,
            )
            metrics |= contrast_metrics
        if negatives is not None:
            metrics["motion_accuracy"] = ((positives - negatives) * anchors).sum(-1) > 0
            if dsm_config.loss != "contrastive":
                loss_terms["triplet_loss"] = losses.triplet_loss(
                    anchors, positives, negatives, margin=dsm_config.margin
                ).mean()
        extras = {"keys": anchors, "videos": batch["index"]}
        return jnp.stack([*loss_terms.values()]).sum(), Aux(state, metrics | loss_terms, extras)

    momentum_fields = (
        {"init": contrast.init_state, "update": contrast.update_state} if uses_queue else {}
    )
    has_negative = _has_negative(config)
    return video.pretraining(
        config,
        data,
        network,
        evaluators=(),
        sample=sample_example,
        loss=compute_loss,
        views=["positive", "negative", "anchor"] if has_negative else ["positive", "anchor"],
        **momentum_fields,
    )


def make_triplet_views(config: Config, batch: ClipBatch, key: Array) -> list[Array]:
    """Builds DSM's anchor, positive and negative views.

    Args:
        config: The run's config.
        batch: Clips whose "frames" have shape [B, N, T, H, W, 3]. With `dsm.shift`, the last clip
            of each video is the temporally shifted one.
        key: PRNG key.

    Returns:
        The anchors, the positives and, if `dsm.shift` or `dsm.flow` is set, the negatives. Each
        has shape [B, T, S, S, 3].
    """
    dsm_config = config.dsm
    frames = batch["frames"]
    warp_key, flow_key, *view_keys = jax.random.split(key, 5)
    clip_indices = [0, 0, -1] if _has_negative(config) else [0, 0]
    views = []
    for clip_index, view_key in zip(clip_indices, view_keys, strict=False):
        single_clip_batch = {**batch, "frames": frames[:, clip_index, None]}
        views.append(video.random_views(config, single_clip_batch, view_key)[0][:, 0])
    if dsm_config.warp:
        warp_clips = jax.vmap(apply_thin_plate_warp, in_axes=(0, 0, None))
        warp_keys = jax.random.split(warp_key, len(frames))
        views[1] = warp_clips(warp_keys, views[1], dsm_config.warp_strength)
    if dsm_config.flow:
        scale_clip_motions = jax.vmap(scale_motion, in_axes=(0, 0, None))
        flow_keys = jax.random.split(flow_key, len(frames))
        views[2] = scale_clip_motions(flow_keys, views[2], dsm_config.max_flow_factor)
    return views


def _has_negative(config: Config) -> bool:
    return config.dsm.shift or config.dsm.flow


def _check_config(config: Config) -> None:
    dsm_config = config.dsm
    check_limits(config, _CONFIG_LIMITS)
    check_choice("dsm.loss", dsm_config.loss, ("contrastive", "triplet", "sum"))
    if dsm_config.min_shift > dsm_config.max_shift:
        raise InputError(
            f"{format_config_key('dsm.min_shift', dsm_config.min_shift)} must not exceed "
            f"{format_config_key('dsm.max_shift', dsm_config.max_shift)}."
        )
    if dsm_config.loss != "contrastive" and not _has_negative(config):
        raise InputError(
            f"The triplet loss requires a negative. Set {format_config_key('dsm.shift', True)} or "
            f"{format_config_key('dsm.flow', True)}."
        )
