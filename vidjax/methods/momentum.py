"""The momentum encoder and its queue of keys, which MoCo and DSM share."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from data_pipelines.datasets.dataset import DataInfo
from vidjax import losses
from vidjax.configuration import Config, check_limits
from vidjax.methods.video import init_network, make_network, training_outputs
from vidjax.models import HeadSpec, VideoNetwork
from vidjax.numerics.types import ClipBatch, ModelState, Params
from vidjax.numerics.vectors import l2_normalize

_CONFIG_LIMITS = {
    "contrast.temperature": (1e-4, 100),
    "contrast.momentum": (0, 1),
    "contrast.queue": (1, 2**20),
    "contrast.dimensions": (1, 2**14),
    "contrast.hidden": (0, 2**16),
}
_EMPTY_SLOT_VIDEO_INDEX = -1


@dataclass(frozen=True)
class MomentumContrast:
    """Contrastive learning against a momentum encoder (the teacher) and a queue of its keys.

    Attributes:
        network: The encoder, with a "projection" head. The teacher has the same architecture.
        temperature: The InfoNCE temperature.
        momentum: The decay rate of the teacher's moving average of the parameters.
        queue_size: The number of keys in the queue.
    """

    network: VideoNetwork
    temperature: float
    momentum: float
    queue_size: int

    @classmethod
    def from_config(cls, config: Config, data: DataInfo) -> "MomentumContrast":
        """Creates an instance from `config.contrast`.

        Args:
            config: The run's config.
            data: The dataset's sizes. The queue is capped at half an epoch, since a longer one
                would fill with stale keys of repeated videos.
        """
        check_limits(config, _CONFIG_LIMITS)
        contrast_config = config.contrast
        projection = HeadSpec(contrast_config.dimensions, hidden=contrast_config.hidden)
        return cls(
            network=make_network(config, projection=projection),
            temperature=contrast_config.temperature,
            momentum=contrast_config.momentum,
            queue_size=max(min(contrast_config.queue, data.train_size // 2), 1),
        )

    def init_state(self, key: Array, batch: ClipBatch) -> tuple[Params, ModelState]:
        """Returns initial parameters, and a state with the teacher and an empty queue.

        Args:
            key: PRNG key.
            batch: Unused. It is part of the `Method.init` signature.
        """
        params, state = init_network(self.network, key)
        queue = {
            "keys": jnp.zeros((self.queue_size, self.network.spec.heads["projection"].outputs)),
            "videos": jnp.full(self.queue_size, _EMPTY_SLOT_VIDEO_INDEX, jnp.int32),
        }
        return params, {**state, "teacher": params, "queue": queue}

    def encode_keys(self, state: ModelState, views: Array, key: Array) -> Array:
        """Embeds views with the teacher, using the batch's statistics.

        Args:
            state: The model state, which holds the teacher's parameters.
            views: Shape [B, T, H, W, 3].
            key: PRNG key for dropout.

        Returns:
            L2-normalized projections of shape [B, D].
        """
        outputs, _ = training_outputs(self.network, state["teacher"], state, views=views, key=key)
        return l2_normalize(outputs["projection"], losses.NORM_EPSILON)

    def compute_loss(
        self,
        state: ModelState,
        queries: Array,
        keys: Array,
        video_indices: Array,
        hard_negatives: Array | None = None,
    ) -> tuple[Array, dict[str, Array]]:
        """Computes InfoNCE, with the queue and the batch's other keys as negatives.

        The batch's keys share the positive's BatchNorm statistics, so the network cannot identify
        the positive by its statistics. A key from the query's own video is never a negative.

        Args:
            state: The model state, which holds the queue.
            queries: L2-normalized projections of shape [B, D].
            keys: Each query's positive, of shape [B, D].
            video_indices: Each query's video index, of shape [B].
            hard_negatives: One additional negative per query, of shape [B, D].

        Returns:
            The scalar mean loss, and metrics of shape [B].
        """

        def score_negatives(candidates: Array, candidate_video_indices: Array) -> Array:
            is_other_video = candidate_video_indices != video_indices[:, None]
            is_negative = is_other_video & (candidate_video_indices != _EMPTY_SLOT_VIDEO_INDEX)
            return jnp.where(is_negative, queries @ candidates.T, -jnp.inf)

        # If concatenated with the batch's keys, the queue would be sharded and then regathered.
        queue_scores = score_negatives(state["queue"]["keys"], state["queue"]["videos"])
        positive_scores = (queries * keys).sum(-1)
        negative_scores = jnp.column_stack([score_negatives(keys, video_indices), queue_scores])
        metrics = {"neighbour_accuracy": positive_scores > negative_scores.max(1)}
        if hard_negatives is not None:
            hard_scores = (queries * hard_negatives).sum(-1)
            negative_scores = jnp.column_stack([negative_scores, hard_scores])
        loss = losses.info_nce_loss(positive_scores, negative_scores, self.temperature).mean()
        return loss, metrics

    def update_state(
        self, params: Params, state: ModelState, extras: dict[str, Array]
    ) -> tuple[Params, ModelState]:
        """Updates the teacher and enqueues the batch's keys. Implements `Method.update`.

        Args:
            params: The parameters after the optimizer's step, which are returned unchanged.
            state: The model state.
            extras: The batch's "keys", of shape [B, D], and "videos", of shape [B].
        """
        teacher = optax.incremental_update(params, state["teacher"], 1 - self.momentum)

        def enqueue_entries(entries: Array, queued: Array) -> Array:
            entries = entries[: self.queue_size]
            shift_padding = [(len(entries), -len(entries), 0)] + [(0, 0, 0)] * (queued.ndim - 1)
            shifted = lax.pad(queued, jnp.zeros((), queued.dtype), shift_padding)
            return shifted.at[: len(entries)].set(entries)

        queue = jax.tree.map(enqueue_entries, extras, state["queue"])
        return params, {**state, "teacher": teacher, "queue": queue}
