"""The baselines NORM, TENT, DUA, SHOT and T3A.

All follow ViTTA's online protocol: one pass over the stream, adapting to each batch and then
classifying it. None uses labels or future videos.
"""

from typing import override

import jax
import jax.numpy as jnp
from jax import Array, lax

from data_pipelines.common.errors import InputError
from vidjax import augment, losses
from vidjax.adaptation.optimizer import PartialOptimizer, entropy, select_if_finite
from vidjax.adaptation.views import CROP_STRENGTHS, classify_batch, crop_adaptation_views
from vidjax.configuration import Config
from vidjax.inference import Model
from vidjax.inference.video_forward import get_input_spec
from vidjax.models.hooks import ModuleCall, intercept_calls
from vidjax.models.variables import make_variables
from vidjax.numerics.types import ClipBatch, Params, PyTree
from vidjax.numerics.vectors import l2_normalize

_DUA_VIEW_COUNT = 16
_DUA_STRENGTHS = CROP_STRENGTHS._replace(flip_probability=0.5)
_SHOT_PSEUDO_LABEL_WEIGHT = 1e-3
_SHOT_WINDOW_VIDEO_COUNT = 12


class Norm:
    """NORM: updates BatchNorm's running statistics from the stream, at the usual rate of 0.1.

    Attributes:
        requires_batch_norm: Whether the method needs BatchNorm layers in the backbone.
        model: The source model.
        config: The adaptation config.
    """

    requires_batch_norm = True

    def __init__(self, model: Model, config: Config) -> None:
        """Initializes the method.

        Args:
            model: The source model.
            config: The adaptation config.

        Raises:
            InputError: If the method requires BatchNorm and `model` has none.
        """
        self.model = model
        self.config = config
        if self.requires_batch_norm and "backbone" not in model.state["batch_stats"]:
            raise InputError(
                "NORM, TENT and DUA update only BatchNorm layers, and this model has none."
            )

    def init(self) -> PyTree:
        """Returns the initial state: only the collections that the method updates."""
        return {"batch_stats": self.model.state["batch_stats"]}

    def init_memory(self) -> PyTree:
        """Returns the initial per-shift state, which is empty for the baselines."""
        return {}

    def step(
        self, state: PyTree, _memory: PyTree, batch: ClipBatch, key: Array
    ) -> tuple[PyTree, PyTree, Array]:
        """Adapts to a batch and then classifies it.

        Args:
            state: The model's variables, overlaid with the method's state.
            batch: "frames" and "views" of shape [B, V, T, H, W, 3], and "size" of shape [B, 2].
            key: A PRNG key.

        Returns:
            The new state, an empty memory, and class probabilities of shape [B, K].
        """
        state = state | self._compute_state_updates(state, batch, key)
        probabilities = classify_batch(self.model, state["params"], state, batch)
        return state, {}, probabilities

    def _compute_state_updates(self, state: PyTree, batch: ClipBatch, key: Array) -> PyTree:
        """Returns the entries of `state` that change."""
        views = self._crop_views(batch, key)
        _, _, updates = self._apply_in_training_mode(state["params"], state, views)
        return select_if_finite(updates, updates, {name: state[name] for name in updates})

    def _crop_views(self, batch: ClipBatch, key: Array) -> Array:
        spec = get_input_spec(self.model.network)
        return crop_adaptation_views(spec, batch, key, use_random_crop=False)

    def _apply_in_training_mode(
        self, params: Params, state: PyTree, views: Array
    ) -> tuple[Array, Array, PyTree]:
        """Returns logits [B, V, K], features [B, V, D] and the updated running statistics."""
        variables = make_variables(params, state)
        outputs, mutated = self.model.network.apply(variables, views, True, mutable="batch_stats")
        return outputs["classes"], outputs["embedding"], {"batch_stats": mutated["batch_stats"]}


class Dua(Norm):
    """DUA: NORM on cropped, flipped and rotated views of the first `config.dua_videos` videos."""

    @override
    def init(self) -> PyTree:
        return super().init() | {"videos": jnp.zeros((), int)}

    @override
    def _compute_state_updates(self, state: PyTree, batch: ClipBatch, key: Array) -> PyTree:
        crop_size = get_input_spec(self.model.network).size
        video_count = len(batch["size"])
        previous = {name: state[name] for name in ("batch_stats", "videos")}

        def update_statistics() -> PyTree:
            keys = jax.random.split(key, video_count + 1)
            clips = batch["views"][:, jnp.arange(_DUA_VIEW_COUNT) % batch["views"].shape[1]]
            views, _ = augment.augment_batch(
                keys[1:], clips, batch["size"], crop_size, _DUA_STRENGTHS
            )
            quarter_turns = jax.random.randint(keys[0], views.shape[:2], 0, 4)
            views = jax.vmap(jax.vmap(augment.rotate_clip))(views, quarter_turns)
            _, _, statistics = self._apply_in_training_mode(state["params"], state, views)
            updates = statistics | {"videos": state["videos"] + video_count}
            return select_if_finite(statistics, updates, previous)

        is_adapting = state["videos"] < self.config.dua_videos
        return lax.cond(is_adapting, update_statistics, lambda: previous)


class Tent(Norm):
    """TENT: NORM, plus entropy minimization over the normalization scales and biases."""

    @override
    def init(self) -> PyTree:
        params = self.model.params
        return super().init() | {"params": params, "optimizer": self._optimizer.init(params)}

    @property
    def _optimizer(self) -> PartialOptimizer:
        return PartialOptimizer(self.config, train_head=False)

    @override
    def _compute_state_updates(self, state: PyTree, batch: ClipBatch, key: Array) -> PyTree:
        aux = {name: tree for name, tree in state.items() if name not in ("params", "optimizer")}

        def compute_loss(params: Params) -> tuple[Array, PyTree]:
            views = self._crop_views(batch, key)
            logits, features, statistics = self._apply_in_training_mode(params, state, views)
            loss, updates = self._compute_objective(jax.nn.softmax(logits), features, state)
            return loss, statistics | updates

        params, optimizer_state, aux = self._optimizer.step(
            compute_loss, state["params"], state["optimizer"], aux
        )
        return aux | {"params": params, "optimizer": optimizer_state}

    def _compute_objective(
        self, probabilities: Array, features: Array, state: PyTree
    ) -> tuple[Array, PyTree]:
        """Returns the loss and state updates, from [B, V, K] and [B, V, D] arrays."""
        return entropy(probabilities).mean(), {}


class Shot(Tent):
    """SHOT: information maximization and nearest-centroid pseudo-labels, with a frozen head.

    The centroids accumulate over the stream. The mean prediction is a moving average over about
    `_SHOT_WINDOW_VIDEO_COUNT` videos.
    """

    requires_batch_norm = False

    @override
    def init(self) -> PyTree:
        class_count = len(self.model.spec.classes)
        feature_dim = len(_get_classifier_kernel(self.model))
        averages = {
            "centroids": jnp.zeros((class_count, feature_dim)),
            "mean": jnp.full(class_count, 1 / class_count),
        }
        return super().init() | averages

    @override
    def _compute_objective(
        self, probabilities: Array, features: Array, state: PyTree
    ) -> tuple[Array, PyTree]:
        batch_weight = min(len(probabilities) / _SHOT_WINDOW_VIDEO_COUNT, 1)
        mean = (1 - batch_weight) * state["mean"] + batch_weight * probabilities.mean((0, 1))
        features = l2_normalize(features, losses.NORM_EPSILON)
        centroids = state["centroids"] + jnp.einsum("bvk,bvd->kd", probabilities, features)
        pseudo_labels = (features @ l2_normalize(centroids, losses.NORM_EPSILON).T).argmax(-1)
        label_probabilities = jnp.take_along_axis(probabilities, pseudo_labels[..., None], -1)
        loss = entropy(probabilities).mean() - entropy(mean) / batch_weight
        loss -= _SHOT_PSEUDO_LABEL_WEIGHT * jnp.log(label_probabilities + 1e-12).mean()
        return loss, {"centroids": centroids, "mean": mean}


class T3a(Norm):
    """T3A: classifies by prototypes, each the sum of a class's lowest-entropy features.

    A support set starts with the classifier's weights for its class. The state holds the
    "supports", of shape [K, S, D], and their entropies under the stored key "doubts", [K, S].
    """

    requires_batch_norm = False

    @override
    def init(self) -> PyTree:
        weights = _get_classifier_kernel(self.model).T
        shape = len(weights), self.config.supports
        entropies = entropy(jax.nn.softmax(weights @ weights.T))
        supports = jnp.zeros((*shape, weights.shape[1]))
        return {
            "supports": supports.at[:, 0].set(l2_normalize(weights, losses.NORM_EPSILON)),
            "doubts": jnp.full(shape, jnp.inf, jnp.float32).at[:, 0].set(entropies),
        }

    @override
    def step(
        self, state: PyTree, _memory: PyTree, batch: ClipBatch, key: Array
    ) -> tuple[PyTree, PyTree, Array]:
        classifier_inputs = []

        def record_features(call: ModuleCall) -> Array:
            classifier_inputs.append(call.args[0].mean(1))
            return call.run()

        with intercept_calls(
            lambda module: module.path == ("classes_head", "out"), record_features
        ):
            probabilities = classify_batch(self.model, state["params"], state, batch)
        features = classifier_inputs[0]

        def add_support(state: PyTree, video: tuple[Array, Array]) -> tuple[PyTree, None]:
            """Replaces the predicted class's highest-entropy support, if `video`'s is lower."""
            feature, video_probabilities = video
            class_index = video_probabilities.argmax()
            support_index = class_index, state["doubts"][class_index].argmax()
            candidate = {
                "supports": l2_normalize(feature, losses.NORM_EPSILON),
                "doubts": entropy(video_probabilities),
            }
            has_lower_entropy = candidate["doubts"] < state["doubts"][support_index]
            new_state = {
                name: x.at[support_index].set(
                    jnp.where(has_lower_entropy, candidate[name], x[support_index])
                )
                for name, x in state.items()
            }
            return new_state, None

        state = {name: state[name] for name in ("supports", "doubts")}
        state, _ = lax.scan(add_support, state, (features, probabilities))
        prototypes = l2_normalize(state["supports"].sum(1), losses.NORM_EPSILON)
        return state, {}, jax.nn.softmax(features @ prototypes.T)


def _get_classifier_kernel(model: Model) -> Array:
    """Returns the last layer's kernel, of shape [D, K]."""
    return model.params["classes_head"]["out"]["kernel"]


BASELINES = {"norm": Norm, "tent": Tent, "dua": Dua, "shot": Shot, "t3a": T3a}
