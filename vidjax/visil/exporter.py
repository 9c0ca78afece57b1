"""Exports a ViSiL model as two standalone functions, with their test cases."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vidjax.augment.geometry import Box, compute_center_box, crop_and_resize
from vidjax.exporters.functions import (
    LENGTHS_INPUT,
    Outputs,
    StandaloneFunction,
    TensorSpec,
    make_clip_inputs,
)
from vidjax.exporters.metadata import describe_clip_sampling
from vidjax.exporters.verification import VerificationCase, make_test_clips
from vidjax.inference.view_protocol import CENTER_CROP
from vidjax.models import visil
from vidjax.numerics.types import PyTree
from vidjax.numerics.vectors import l2_normalize
from vidjax.visil.model import SimilarityModel, quantize_vectors
from vidjax.visil.region_extractor import RegionExtractor


def make_functions(model: SimilarityModel) -> dict[str, StandaloneFunction]:
    """Builds the functions to export.

    Args:
        model: The model to export.

    Returns:
        "regions", which maps uint8 clips of shape [B, T, H, W, 3] to vectors of shape [B, R, D];
        and "similarity", which maps padded vectors of shapes [B, Tq, R, D] and [B, Tt, R, D], and
        their lengths, to scores of shape [B].
    """
    apply_network, variables = model.extractor.build_network(jnp.float32)
    spec = model.extractor.input
    attention = model.params.get("attention")

    def compute_regions(weights: PyTree, clips: Array) -> Outputs:
        vectors = apply_network(weights["extractor"], resize_clips(model.extractor, clips))
        codes = quantize_vectors(vectors, weights["whitening"], not model.is_trained)
        vectors = l2_normalize(codes.astype(jnp.float32), visil.NORM_EPSILON)
        if attention is not None:
            vectors *= visil.compute_attention_weights(vectors, attention)[..., None]
        return {"regions": vectors}

    weights = {"extractor": variables, "whitening": model.state.get("whitening")}
    clip = np.zeros((1, spec.sampled_frame_count, spec.size, spec.size, 3), np.uint8)
    region_shape = jax.eval_shape(compute_regions, weights, clip)["regions"].shape[1:]
    pair_inputs = {
        "query": TensorSpec("float32", ("batch", "query_time", *region_shape)),
        "query_lengths": LENGTHS_INPUT,
        "target": TensorSpec("float32", ("batch", "target_time", *region_shape)),
        "target_lengths": LENGTHS_INPUT,
    }
    score_pairs = functools.partial(_score_pairs, model.symmetric)
    return {
        "regions": StandaloneFunction(compute_regions, weights, make_clip_inputs(spec)),
        "similarity": StandaloneFunction(score_pairs, model.params.get("comparator"), pair_inputs),
    }


def resize_clips(extractor: RegionExtractor, clips: Array) -> Array:
    """Applies an extractor's view on the device, as its `iter_clips` does on the host.

    Args:
        extractor: The network that the clips are for, whose input has the side S.
        clips: A uint8 array of shape [B, T, H, W, 3].

    Returns:
        Values in [0, 255], of shape [B, T, S, S, 3].
    """
    spec = extractor.input
    frame_size = jnp.asarray([clips.shape[2], clips.shape[3]])
    if extractor.view == CENTER_CROP:
        box = compute_center_box(frame_size, spec.size / spec.short_side)
    else:
        box = Box(jnp.zeros(()), jnp.zeros(()), height=frame_size[0], width=frame_size[1])
    return jax.vmap(lambda clip: crop_and_resize(clip, frame_size, box, spec.size))(clips)


def make_test_cases(
    model: SimilarityModel, rng: np.random.Generator
) -> dict[str, VerificationCase]:
    """Returns random inputs for each function, with the outputs that the search code computes.

    Args:
        model: The model to export.
        rng: The generator of the inputs.
    """
    spec = model.extractor.input
    apply_network, variables = model.extractor.build_network(jnp.float32)
    clips = make_test_clips(spec, rng)
    pixels = resize_clips(model.extractor, jnp.asarray(clips))
    vectors, weights = model.decode_regions(
        np.asarray(model.encode(apply_network(variables, pixels)))
    )
    regions = vectors * weights[..., None]

    def sample_videos(frame_count: int) -> np.ndarray:
        frames = regions[rng.integers(len(regions), size=(3, frame_count))]
        noise = rng.standard_normal(frames.shape, np.float32) * frames.std()
        return l2_normalize(frames + noise, visil.NORM_EPSILON)

    def remove_padding(video: np.ndarray, length: int) -> visil.Regions:
        return visil.Regions(video[:length], np.ones(video[:length].shape[:-1], np.float32))

    queries = sample_videos(9)
    query_lengths = np.array([9, 3, 1], np.int32)
    targets = sample_videos(14)
    target_lengths = np.array([14, 6, 2], np.int32)
    pairs = queries, query_lengths, targets, target_lengths
    scores = [
        model.compute_scores(
            remove_padding(query, query_length), [remove_padding(target, target_length)]
        )
        for query, query_length, target, target_length in zip(*pairs, strict=True)
    ]
    return {
        "regions": VerificationCase((clips,), {"regions": regions}),
        "similarity": VerificationCase(pairs, {"score": np.concatenate(scores)}),
    }


def describe_sampling(model: SimilarityModel) -> dict[str, Any]:
    """Returns the export metadata that describes how to sample clips from a video.

    Args:
        model: The model to export.
    """
    instructions = (
        "Give `regions` one uncropped clip that starts at each second of a video. Give "
        "`similarity` the regions of pairs of videos, padded with anything finite, and their "
        "lengths."
    )
    extractor = model.extractor
    sampling = describe_clip_sampling(instructions, extractor.input, extractor.interval)
    return sampling | {"views": extractor.view}


def _score_pairs(
    symmetric: bool,
    comparator_params: PyTree,
    queries: Array,
    query_lengths: Array,
    targets: Array,
    target_lengths: Array,
) -> Outputs:
    def compute_similarity_matrix(*pair: Array) -> Array:
        query, target = (visil.Regions(vectors, jnp.ones(vectors.shape[:-1])) for vectors in pair)
        return visil.compute_frame_similarity(query, target, symmetric)

    def compute_score(matrix: Array, valid_shape: Array) -> Array:
        return visil.chamfer_similarity(
            matrix, symmetric=symmetric, valid_shape=(valid_shape[0], valid_shape[1])
        )

    matrices = jax.vmap(compute_similarity_matrix)(queries, targets)
    valid_shapes = jnp.stack([query_lengths, target_lengths], 1)
    if comparator_params is not None:
        matrices, valid_shapes = jax.vmap(_tile_short_matrix)(matrices, valid_shapes)
        variables = {"params": comparator_params}
        outputs: Any = visil.Comparator().apply(variables, matrices, valid_shapes)
        matrices = outputs.clip(-1, 1)
        valid_shapes = valid_shapes // visil.COMPARATOR_STRIDE
    return {"score": jax.vmap(compute_score)(matrices, valid_shapes)}


def _tile_short_matrix(matrix: Array, valid_shape: Array) -> tuple[Array, Array]:
    """Applies `visil.make_tiled_frame_indices` to a `valid_shape` that is unknown while tracing."""
    row_indices, column_indices = (
        jnp.arange(visil.COMPARATOR_STRIDE * (size // visil.COMPARATOR_STRIDE + 2)) % length
        for size, length in zip(matrix.shape, valid_shape, strict=True)
    )
    tiled_shape = valid_shape
    for length in range(1, visil.COMPARATOR_STRIDE):
        tiled_shape = jnp.where(
            valid_shape == length, len(visil.make_tiled_frame_indices(length)), tiled_shape
        )
    return matrix[row_indices][:, column_indices], tiled_shape
