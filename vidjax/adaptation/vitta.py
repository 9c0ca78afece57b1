"""ViTTA (Lin et al., CVPR 2023): activation alignment and prediction consistency across views.

With `config.match`, the stream's moments are first matched to the source's in closed form. Gradient
steps, if enabled, reduce the remaining difference.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from vidjax import losses
from vidjax.adaptation.moment_matching import make_matching_hook
from vidjax.adaptation.optimizer import PartialOptimizer, select_if_finite
from vidjax.adaptation.views import classify_batch, crop_adaptation_views
from vidjax.configuration import Config
from vidjax.inference import Model
from vidjax.inference.activation_moments import (
    NormalizationHook,
    compute_channel_moments,
    get_stage_index,
    hook_normalization_layers,
)
from vidjax.inference.video_forward import (
    convert_to_probabilities,
    get_input_spec,
)
from vidjax.numerics.types import ClipBatch, Params, PyTree
from vidjax.runs.activation_statistics import SourceMoments

_PRIOR_VIDEO_COUNT = 15.0
"""After this many videos of a shift of strength 1, the matched activations have weight 0.5."""
_PREDICTION_WINDOW_VIDEO_COUNT = 12
_SINGLE_CLASS_AGREEMENT = 0.48
"""The chance-corrected agreement between two predictions at which the diversity reaches 0."""
_DIVERSITY_RAMP_WIDTH = 0.12


class Vitta:
    """ViTTA, with one set of parameters and a separate memory for each detected shift.

    A memory has these entries, whose keys are stored in adapter files:
        "videos": The effective video counts of the early and the late layers, of shape [2].
        "updates": The number of gradient steps.
        "average": The moving average of each aligned layer's moments, of shape [2, C].
        "stream": With `config.match`, every layer's moments before matching, of shape [2, C].
        "covariance": With `config.match`, the first layer's covariance, of shape [C, C].
        "answers": With `config.match`, decayed counts of the predicted classes, of shape [K].
    """

    def __init__(self, model: Model, source_moments: SourceMoments, config: Config) -> None:
        """Initializes the method.

        Args:
            model: The source model.
            source_moments: The model's activation statistics on the training set.
            config: The adaptation config.
        """
        self._model = model
        self._source_moments = source_moments
        self._config = config
        self._optimizer = PartialOptimizer(config)
        last_unaligned_stage = max(map(get_stage_index, source_moments.layers)) - config.stages
        self._aligned_layers = [
            name for name in source_moments.layers if get_stage_index(name) > last_unaligned_stage
        ]

    def init(self) -> PyTree:
        """Returns the initial state, which is empty if `config.learning_rate` is 0."""
        if not self._config.learning_rate:
            return {}
        params = self._model.params
        return {"params": params, "optimizer": self._optimizer.init(params)}

    def init_memory(self) -> PyTree:
        """Returns the memory of a newly detected shift."""
        source = self._source_moments
        memory: PyTree = {"videos": jnp.zeros(2), "updates": jnp.zeros(())}
        memory["average"] = {
            name: jnp.zeros_like(source.layers[name]) for name in self._aligned_layers
        }
        if self._config.match:
            memory |= {"stream": source.layers, "covariance": source.covariance}
            memory["answers"] = jnp.zeros(len(self._model.spec.classes))
        return memory

    def step(
        self, state: PyTree, memory: PyTree, batch: ClipBatch, key: Array
    ) -> tuple[PyTree, PyTree, Array]:
        """Adapts to a batch and then classifies it.

        Args:
            state: The model's variables, overlaid with the method's state.
            memory: The memory of the batch's shift.
            batch: "frames" and any "views" of shape [B, V, T, H, W, 3], "size" of shape [B, 2],
                and the shift's scalar "strength".
            key: A PRNG key.

        Returns:
            The new state, the new memory, and class probabilities of shape [B, K]. If the
            probabilities are not finite, the state and the memory are unchanged.
        """
        config = self._config
        carry = initial_carry = state["params"], state.get("optimizer"), memory

        def run_update(update_index: int | Array, carry: PyTree) -> PyTree:
            params, optimizer_state, memory = carry

            def compute_loss(params: Params) -> tuple[Array, PyTree]:
                update_key = jax.random.fold_in(key, update_index)
                return self._compute_loss(state | {"params": params}, memory, batch, update_key)

            return self._optimizer.step(compute_loss, params, optimizer_state, memory)

        if config.learning_rate:
            if config.updates > 1:
                carry = lax.fori_loop(0, config.updates, run_update, carry)
            else:
                carry = run_update(0, carry)
        params, optimizer_state, memory = carry
        hook, memory_updates = self._make_matching_hook(
            memory, len(batch["size"]), batch["strength"]
        )
        with hook_normalization_layers(hook):
            probabilities = classify_batch(self._model, params, state, batch)
        if config.match:
            class_counts = jax.nn.one_hot(probabilities.argmax(1), probabilities.shape[1]).sum(0)
            decay = (1 - 1 / _PREDICTION_WINDOW_VIDEO_COUNT) ** len(probabilities)
            memory_updates["answers"] = decay * memory["answers"] + class_counts
        carry = params, optimizer_state, memory | memory_updates
        params, optimizer_state, memory = select_if_finite(probabilities, carry, initial_carry)
        return {"params": params, "optimizer": optimizer_state}, memory, probabilities

    def _compute_loss(
        self, state: PyTree, memory: PyTree, batch: ClipBatch, key: Array
    ) -> tuple[Array, PyTree]:
        """Returns the weighted sum of the alignment and consistency losses, and the new memory."""
        config = self._config
        network = self._model.network
        crop_key, dropout_key = jax.random.split(key)
        views = crop_adaptation_views(
            get_input_spec(network), batch, crop_key, use_random_crop=config.crop
        )
        match_moments, _ = self._make_matching_hook(memory, len(views), batch["strength"])
        alpha = 1.0 if config.episodic else config.alpha
        averages = {}

        def update_average(name: str, output: Array) -> Array:
            output = match_moments(name, output)
            if name in self._aligned_layers:
                previous = memory["average"][name]
                averages[name] = alpha * compute_channel_moments(output) + (1 - alpha) * previous
            return output

        variables = {name: state[name] for name in ("params", "batch_stats")}
        with hook_normalization_layers(update_average):
            outputs: Any = network.apply(
                variables, views, use_dropout=config.dropout, rngs={"dropout": dropout_key}
            )
        update_count = memory["updates"] + 1
        bias_correction = 1 if config.zero_start else 1 - (1 - alpha) ** update_count
        source_layers = self._source_moments.layers
        alignment_loss = sum(
            losses.alignment_loss(averages[name] / bias_correction, source_layers[name])
            for name in self._aligned_layers
        )
        probabilities = convert_to_probabilities(network, outputs["classes"])
        consistency_loss = losses.consistency_loss(probabilities).mean()
        loss = config.alignment * alignment_loss + config.consistency * consistency_loss
        return loss, memory | {"average": averages, "updates": update_count}

    def _make_matching_hook(
        self, memory: PyTree, batch_size: int, shift_strength: Array
    ) -> tuple[NormalizationHook, PyTree]:
        """Returns a hook that matches the source moments, and the memory updates that it fills in.

        Late layers depend on the class, so their matching is scaled by the prediction diversity.
        """
        if not self._config.match:
            return lambda _, output: output, {}
        diversity = compute_prediction_diversity(memory["answers"])
        # Moments that the late layers accumulated while unmatched become stale, so they decay.
        video_counts = memory["videos"] * jnp.stack([1, 0.8 + 0.2 * (diversity > 0.5)]) + batch_size
        min_batch_weight = min(batch_size / self._config.memory, 1)
        batch_weights = jnp.clip(batch_size / video_counts, min_batch_weight)
        # The moments of a few videos mostly reflect their content, especially under a mild shift.
        blend_weight = video_counts[0] / (video_counts[0] + _PRIOR_VIDEO_COUNT / shift_strength**2)
        blend_weights = blend_weight * jnp.stack([1, diversity])
        hook, updates = make_matching_hook(
            self._source_moments, memory, batch_weights, blend_weights
        )
        updates["videos"] = video_counts
        return hook, updates


def compute_prediction_diversity(class_counts: Array) -> Array:
    """Returns a scalar from 0, if one class dominates the predictions, to 1, if they are varied.

    Args:
        class_counts: How often each class was recently predicted, of shape [K].
    """
    chance = 1 / len(class_counts)
    frequencies = class_counts / class_counts.sum().clip(1e-9)
    agreement = jnp.where(class_counts.any(), jnp.square(frequencies).sum(), 1)
    corrected_agreement = (agreement - chance) / (1 - chance)
    return jnp.clip((_SINGLE_CLASS_AGREEMENT - corrected_agreement) / _DIVERSITY_RAMP_WIDTH, 0, 1)
