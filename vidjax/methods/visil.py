"""ViSiL (Kordopatis-Zilos et al., ICCV 2019): trains attention and a comparator on triplets."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from data_pipelines.common.errors import InputError, check_choice
from data_pipelines.common.parameter_names import format_config_key
from data_pipelines.datasets.dataset import DataInfo
from vidjax import losses
from vidjax.configuration import Config, check_limits
from vidjax.inference import load
from vidjax.inference.view_protocol import ViewProtocol
from vidjax.interfaces.method import Aux, Method
from vidjax.models import visil
from vidjax.numerics.types import AnyArray, ArrayTree, Batch, ModelState, Params
from vidjax.numerics.vectors import l2_normalize
from vidjax.visil.evaluator import make_copy_retrieval_evaluators
from vidjax.visil.model import SimilarityModel, make_similarity_spec, to_similarity_model
from vidjax.visil.region_extractor import ExtractorSpec
from vidjax.visil.triplet_sampler import TripletSampler, get_whitening

_RESNET_STRIDE_PIXELS = 32
_CONFIG_LIMITS = {
    "input.frames": (8, 1024),
    "visil.grid": (1, 6),
    "visil.dimensions": (0, 2**14),
    "visil.margin": (0, 2),
    "visil.regulariser": (0, 1e6),
    "visil.copies": (0, 100),
    "visil.videos": (2, 10**6),
    "visil.negatives": (1, 10**4),
    "visil.annotated": (0, 1),
    "visil.hidden": (0, 1),
}


def make_method(config: Config, data: DataInfo) -> Method:
    """Builds the ViSiL training method.

    Args:
        config: A config of the `visil` recipe.
        data: Unused, since ViSiL needs no labels.
    """
    check_limits(config, _CONFIG_LIMITS)
    visil_config = config.visil
    base_model = _create_base_model(config).with_view(ViewProtocol.from_config(config.eval).name)
    sampler = TripletSampler(
        extractor=base_model.extractor,
        snippet_length=config.input.frames,
        whitened_dim=visil_config.dimensions,
        copy_count=visil_config.copies,
        max_video_count=visil_config.videos,
        negative_count=visil_config.negatives,
        annotated_probability=visil_config.annotated,
        distractor_probability=visil_config.hidden,
    )
    spec = make_similarity_spec(
        base_model.extractor.spec,
        symmetric=visil_config.symmetric,
        is_trained=True,
        uses_library_whitening=visil_config.by_library,
    )

    def init_variables(key: Array, batch: Batch, assets: ArrayTree) -> tuple[Params, ModelState]:
        attention_key, comparator_key = jax.random.split(key)
        context = l2_normalize(
            jax.random.normal(attention_key, batch["vectors"].shape[-1:]), visil.NORM_EPSILON
        )
        params = {"attention": context, "comparator": visil.init_comparator(comparator_key)}
        state = jax.tree.map(jnp.zeros_like, _get_frozen_state(base_model, assets))
        return {name: value for name, value in params.items() if visil_config[name]}, state

    def compute_loss(
        params: Params, state: ModelState, batch: Batch, key: Array
    ) -> tuple[Array, Aux]:
        scores, penalties = compute_pair_scores(params, batch, visil_config.symmetric)
        positive_scores, negative_scores = scores[:, 0], scores[:, 1]
        triplet_loss = losses.similarity_triplet_loss(
            positive_scores, negative_scores, visil_config.margin
        )
        regularization_loss = penalties.sum(1)
        metrics = {
            "triplet_loss": triplet_loss,
            "regulariser": regularization_loss,
            "triplet_accuracy": positive_scores > negative_scores,
        }
        loss = (triplet_loss + visil_config.regulariser * regularization_loss).mean()
        return loss, Aux(state, metrics)

    def normalize_attention(
        params: Params, state: ModelState, _: object
    ) -> tuple[Params, ModelState]:
        return {**params, "attention": l2_normalize(params["attention"], visil.NORM_EPSILON)}, state

    return Method(
        model=spec,
        sample=sampler.sample,
        init=init_variables,
        loss=compute_loss,
        update=normalize_attention if visil_config.attention else None,
        setup=sampler.setup,
        start=lambda params, _, assets: (params, _get_frozen_state(base_model, assets)),
        evaluators=make_copy_retrieval_evaluators(spec, config),
        uses_labels=False,
    )


def compute_pair_scores(params: Params, batch: Batch, symmetric: bool) -> tuple[Array, Array]:
    """Scores each anchor against its positive and its negative.

    Args:
        params: Any of "attention" and "comparator".
        batch: Padded "vectors" of shape [B, 3, T, R, D] and their "lengths" of shape [B, 3], in the
            order anchor, positive, negative.
        symmetric: If True, uses the symmetric Chamfer similarity.

    Returns:
        The scores and the comparator's regularization losses, both of shape [B, 2].
    """
    vectors = batch["vectors"].astype(jnp.float32)
    weights: AnyArray = jnp.ones(vectors.shape[:-1])
    if "attention" in params:
        weights = visil.compute_attention_weights(vectors, params["attention"])

    def compute_triplet_matrices(vectors: Array, weights: AnyArray) -> Array:
        anchor = visil.Regions(vectors[0], weights[0])
        targets = visil.Regions(*(x[1:].reshape(-1, *x.shape[2:]) for x in (vectors, weights)))
        matrix = visil.compute_frame_similarity(anchor, targets, symmetric)
        return jnp.stack(jnp.split(matrix, 2, axis=1))

    def compute_score(matrix: Array, valid_shape: Array) -> Array:
        return visil.chamfer_similarity(matrix, symmetric, (valid_shape[0], valid_shape[1]))

    frame_count = vectors.shape[2]
    matrices = jax.vmap(compute_triplet_matrices)(vectors, weights)
    matrices = matrices.reshape(-1, frame_count, frame_count)
    valid_shapes = batch["lengths"][:, jnp.array([[0, 1], [0, 2]])].reshape(-1, 2)
    penalties = jnp.zeros(len(matrices))
    if "comparator" in params:
        variables = {"params": params["comparator"]}
        outputs: Any = visil.Comparator().apply(variables, matrices, valid_shapes)
        valid_shapes = valid_shapes // visil.COMPARATOR_STRIDE
        penalties = losses.similarity_regularization_loss(outputs, valid_shapes)
        matrices = outputs.clip(-1, 1)
    scores = jax.vmap(compute_score)(matrices, valid_shapes)
    return scores.reshape(-1, 2), penalties.reshape(-1, 2)


def _create_base_model(config: Config) -> SimilarityModel:
    """Returns an untrained model whose frozen extractor is ResNet-50 or another run's backbone."""
    visil_config = config.visil
    if visil_config.extractor:
        model = to_similarity_model(load(visil_config.extractor))
        if model.is_trained:
            raise InputError(
                f"{format_config_key('visil.extractor')} must be the run of a video network, but "
                f"{visil_config.extractor} is a ViSiL run."
            )
        return model
    check_choice("ViSiL backbone", config.model.backbone, ["resnet_50"])
    min_size = _RESNET_STRIDE_PIXELS * visil_config.grid + 1
    if config.input.size < min_size:
        raise InputError(
            f"{format_config_key('visil.grid', visil_config.grid)} requires a "
            f"{format_config_key('input.size')} of at least {min_size}, got {config.input.size}."
        )
    spec = ExtractorSpec(
        weights=visil_config.weights,
        grid=visil_config.grid,
        width=config.model.width,
        size=config.input.size,
        short_side=config.input.short_side,
    )
    return SimilarityModel.create_untrained(spec, config_key="visil.weights")


def _get_frozen_state(base_model: SimilarityModel, assets: ArrayTree) -> ModelState:
    """Returns the frozen arrays. Checkpoints store them, so that a run depends on no other run."""
    whitening = get_whitening(assets)
    return base_model.state | ({"whitening": whitening} if whitening else {})
