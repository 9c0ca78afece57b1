"""The Motion, Sync and Order probes, which train a small MLP on frozen embeddings.

They measure temporal information without labels. TransRank's definitions are not public, so these
are specific to vidjax.
"""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from data_pipelines.common.types import HostBatch
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.metadata import Video
from vidjax import losses
from vidjax.augment import AugmentationStrengths, augment_batch
from vidjax.inference.video_forward import apply_network, get_input_spec
from vidjax.interfaces.evaluator import Evaluator
from vidjax.models import HeadSpec, InputSpec, VideoNetwork
from vidjax.models.video_network import Head
from vidjax.numerics.types import ClipBatch, ModelState, Params
from vidjax.sampling import sample_shifted_clips

_MOTION_CLIP_COUNT = 4
_SYNC_SHIFTS = range(-3, 4)
"""The Sync probe's shifts in clip frames: -6 to 6 source frames at the paper's frame interval."""
_CROP_ONLY_STRENGTHS = AugmentationStrengths(min_area=0.6, max_aspect=4 / 3)
_MAX_TRAINING_VIDEO_COUNT = 2048
_HIDDEN_DIM = 128
_STEP_COUNT = 200
_LEARNING_RATE = 3e-3
_WEIGHT_DECAY = 1e-2


def make_temporal_probe_evaluator(network: VideoNetwork) -> Evaluator:
    """Creates an evaluator that fits the probes on the training split and scores them on "eval".

    Args:
        network: The encoder to evaluate.
    """
    input_spec = get_input_spec(network)

    def sample_example(source: VideoSource, index: int, rng: np.random.Generator) -> HostBatch:
        frame_indices = sample_probe_frames(source[index], input_spec, rng)
        return {**source.clips(index, frame_indices), "seed": rng.integers(2**31, dtype=np.uint32)}

    def extract_features(params: Params, state: ModelState, batch: ClipBatch) -> dict[str, Array]:
        # Each clip gets its own crop. Otherwise pixel matching would solve Sync and Order.
        keys = jax.vmap(jax.random.key)(batch["seed"])
        views, _ = augment_batch(
            keys,
            batch["frames"],
            batch["size"],
            output_side=input_spec.size,
            strengths=_CROP_ONLY_STRENGTHS,
        )
        embeddings = apply_network(network, params, state, views)["embedding"]
        boundaries = np.cumsum([_MOTION_CLIP_COUNT, 1, len(_SYNC_SHIFTS), 1]).tolist()
        motion, anchor, shifted, earlier, later = jnp.split(embeddings, boundaries, axis=1)
        order = jnp.concatenate([earlier - later, later - earlier], axis=1)
        return {"probe_motion": motion, "probe_sync": shifted - anchor, "probe_order": order}

    return Evaluator(
        sample=sample_example,
        apply=extract_features,
        reducer=ProbeReducer,
        splits=("train", "eval"),
        when="thorough",
        most_train=_MAX_TRAINING_VIDEO_COUNT,
    )


def sample_probe_frames(video: Video, spec: InputSpec, rng: np.random.Generator) -> np.ndarray:
    """Samples the frame indices of all probe clips of one video.

    Args:
        video: The video's metadata.
        spec: The clip length and the frame interval.
        rng: The random generator.

    Returns:
        Indices of shape [14, T]: Motion's uniform, palindromic, shuffled and irregular clips,
        Sync's anchor and its seven shifts, and Order's earlier and later clips.
    """
    frame_count = spec.sampled_frame_count
    interval = spec.interval
    (long_clip,) = sample_shifted_clips(video, [0], 2 * frame_count - 1, interval, rng)
    uniform = long_clip[::2]
    center = frame_count // 2
    palindromic = uniform[center - np.abs(np.arange(frame_count) - center)]
    irregular = long_clip[np.sort(rng.choice(len(long_clip), frame_count, replace=False))]
    motion_clips = np.stack([uniform, palindromic, rng.permutation(uniform), irregular])
    sync_shifts_seconds = np.multiply([0, *_SYNC_SHIFTS], interval).tolist()
    sync_clips = sample_shifted_clips(video, sync_shifts_seconds, frame_count, interval, rng)
    order_shifts_seconds = [0, frame_count * interval]
    order_clips = sample_shifted_clips(video, order_shifts_seconds, frame_count, interval, rng)
    return np.concatenate([motion_clips, sync_clips, order_clips])


class ProbeReducer:
    """Accumulates features, then trains and scores one probe per output name."""

    def __init__(self) -> None:
        self._feature_batches: dict[str, dict[str, list[np.ndarray]]] = defaultdict(
            lambda: defaultdict(list)
        )

    def add(self, split: str, outputs: dict[str, np.ndarray]) -> None:
        """Stores a batch of features.

        Args:
            split: "train" or "eval".
            outputs: Features of shape [B, K, D] by probe name. Each video contributes one example
                of each of the K classes, in class order.
        """
        for name, features in outputs.items():
            self._feature_batches[name][split].append(features)

    def result(self) -> dict[str, float]:
        """Returns each probe's accuracy on the evaluation split."""
        return {
            name: float(
                _fit_and_score_probe(
                    np.concatenate(batches["train"]), np.concatenate(batches["eval"])
                )
            )
            for name, batches in self._feature_batches.items()
        }


@jax.jit
def _fit_and_score_probe(train_features: Array, eval_features: Array) -> Array:
    """Trains an MLP on standardized [N, K, D] features and returns its evaluation accuracy."""
    mean, std = train_features.mean((0, 1)), train_features.std((0, 1))
    train_features, eval_features = (
        (x - mean) / (std + 1e-3 * std.mean() + 1e-12) for x in (train_features, eval_features)
    )
    labels = jnp.arange(train_features.shape[1])
    head: Any = Head(HeadSpec(len(labels), hidden=_HIDDEN_DIM))
    optimizer = optax.chain(
        optax.add_decayed_weights(_WEIGHT_DECAY),
        optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, _STEP_COUNT)),
    )

    def compute_loss(params: Params) -> Array:
        return losses.classification_loss(head.apply(params, train_features), labels).mean()

    def run_step(_step: int, carry: tuple[Params, optax.OptState]) -> tuple[Params, optax.OptState]:
        params, optimizer_state = carry
        gradients = jax.grad(compute_loss)(params)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return optax.apply_updates(params, updates), optimizer_state

    params = head.init(jax.random.key(0), train_features)
    params, _ = jax.lax.fori_loop(0, _STEP_COUNT, run_step, (params, optimizer.init(params)))
    return (head.apply(params, eval_features).argmax(-1) == labels).mean()
