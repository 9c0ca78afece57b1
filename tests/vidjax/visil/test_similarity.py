"""Tests ViSiL's scores against manual examples, a NumPy reference and the official head."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import vidjax
from tests.helpers.visil import make_scene
from vidjax import losses
from vidjax.methods.visil import compute_pair_scores
from vidjax.models import visil
from vidjax.models.visil import Regions
from vidjax.numerics.vectors import l2_normalize
from vidjax.pretrained.converters.torch import to_torch
from vidjax.runtime import backend
from vidjax.visil import batched_similarity
from vidjax.visil.model import quantize_vectors, whiten_vectors
from vidjax.visil.official_weights import convert_official_head


@pytest.fixture(scope="module")
def comparator():
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda x: rng.standard_normal(x.shape, np.float32) * 1.2 / max(x[..., 0].size, 99) ** 0.5,
        jax.tree.map(lambda x: np.empty(x.shape), visil.get_comparator_shapes()),
    )


def make_regions(frame_count, seed=0):
    rng = np.random.default_rng([frame_count, seed])
    vectors = l2_normalize(rng.standard_normal((frame_count, 4, 8), np.float32), visil.NORM_EPSILON)
    return Regions(vectors, rng.uniform(0.2, 1, (frame_count, 4)).astype(np.float32))


def apply_weights(regions):
    return regions.vectors * regions.weights[..., None]


def apply_reference_comparator(params, matrix):
    x = matrix[..., None]
    for name in "conv1", "conv2", "conv3":
        padded = np.pad(x, [(1, 1), (1, 1), (0, 0)], "edge")
        patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1))
        x = np.tensordot(patches, params[name]["kernel"], ([3, 4, 2], [0, 1, 2]))
        x = np.maximum(x + params[name]["bias"], 0)
        if name != "conv3":
            height, width = x.shape[0] // 2, x.shape[1] // 2
            x = x[: 2 * height, : 2 * width].reshape(height, 2, width, 2, -1).max((1, 3))
    return (x @ params["fconv"]["kernel"][0, 0] + params["fconv"]["bias"])[..., 0].clip(-1, 1)


def compute_reference_score(query, target, comparator=None, symmetric=False):
    """Computes ViSiL in NumPy, without padding, batching or tiling."""

    def reduce_chamfer(x, query_axis, target_axis):
        forward = x.max(target_axis, keepdims=True).mean(query_axis, keepdims=True)
        backward = x.max(query_axis, keepdims=True).mean(target_axis, keepdims=True)
        result = (forward + backward) / 2 if symmetric else forward
        return result.squeeze((query_axis, target_axis))

    videos = [apply_weights(query), apply_weights(target)]
    while comparator and min(map(len, videos)) < 4:
        videos = [np.concatenate([x, x]) if len(x) < 4 else x for x in videos]
    matrix = reduce_chamfer(np.einsum("iad,jbd->iajb", *videos), 1, 3)
    if comparator:
        matrix = apply_reference_comparator(comparator, matrix)
    return reduce_chamfer(matrix, 0, 1)


def test_frame_similarity_averages_best_match_of_each_query_region():
    query = Regions(np.float32([[[1, 0], [0, 1]]]), np.ones((1, 2), np.float32))
    target = Regions(np.float32([[[1, 0], [1, 0]], [[0.6, 0.8], [0, 1]]]), np.ones((2, 2), "f"))
    matrix = visil.compute_frame_similarity(query, target)
    np.testing.assert_allclose(matrix, [[0.5, 0.8]], rtol=1e-6)
    symmetric_matrix = visil.compute_frame_similarity(query, target, symmetric=True)
    np.testing.assert_allclose(symmetric_matrix, [[0.75, 0.85]], rtol=1e-6)


@pytest.mark.parametrize("frame_count", [1, 3, 7, 270])
@pytest.mark.parametrize("variant", ["f", "v", "sym"])
def test_scores_match_reference_when_padded_batched_and_tiled(comparator, frame_count, variant):
    options = {"comparator": None if variant == "f" else comparator, "symmetric": variant == "sym"}
    query = make_regions(frame_count, seed=1)
    targets = [make_regions(length) for length in (2, 5, 1, 483, 7)]
    expected = [compute_reference_score(query, target, **options) for target in targets]
    assert np.ptp(expected) > 1e-3
    actual = batched_similarity.compute_scores(query, targets, **options)
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@settings(max_examples=15)
@given(st.lists(st.integers(1, 9000), min_size=1, max_size=5))
def test_frame_similarities_match_reference_when_targets_span_blocks(lengths):
    query = make_regions(5, seed=1)
    targets = [make_regions(length) for length in lengths]
    matrices = batched_similarity.iter_frame_similarities(query, targets)
    for matrix, target in zip(matrices, targets, strict=True):
        dot_products = np.einsum("iad,jbd->iajb", apply_weights(query), apply_weights(target))
        np.testing.assert_allclose(matrix, dot_products.max(3).mean(1), atol=1e-5)


@pytest.mark.parametrize("symmetric", [False, True])
def test_pair_scores_match_reference_when_triplet_is_padded(comparator, symmetric):
    context = l2_normalize(np.arange(8, dtype=np.float32), visil.NORM_EPSILON)
    videos = [make_regions(length).vectors for length in (9, 16, 5)]
    padded = np.array([np.pad(x, [(0, 16 - len(x)), (0, 0), (0, 0)]) for x in videos])
    batch = {"vectors": padded[None], "lengths": np.int32([[9, 16, 5]])}
    params = {"attention": context, "comparator": comparator}
    scores, _ = jax.jit(compute_pair_scores, static_argnums=2)(params, batch, symmetric)
    anchor, *targets = (Regions(x, x @ context / 2 + 0.5) for x in videos)
    expected = [
        compute_reference_score(anchor, target, comparator, symmetric=symmetric)
        for target in targets
    ]
    np.testing.assert_allclose(scores[0], expected, atol=1e-5)


def test_scores_match_whitened_cosines_when_quantized_and_only_query_is_whitened(model):
    rng = np.random.default_rng(0)
    mixing_matrix = rng.standard_normal((64, 64)) * np.geomspace(1, 0.1, 64)[:, None]
    vectors = rng.standard_normal((40, 6, 4, 64)) @ mixing_matrix + 2
    videos = l2_normalize(vectors, visil.NORM_EPSILON).astype(np.float32)
    video_codes = [quantize_vectors(video, whitening=None) for video in videos]
    whitening = model.fit_library_whitening(video_codes)
    scores = model.compute_scores(
        model.prepare_query(video_codes[0], whitening),
        [model.prepare_target(codes, whitening) for codes in video_codes],
    )
    whitened_videos = [
        Regions(l2_normalize(video @ whitening, visil.NORM_EPSILON), np.ones((6, 4)))
        for video in videos
    ]
    expected = [compute_reference_score(whitened_videos[0], video) for video in whitened_videos]
    np.testing.assert_allclose(scores, expected, atol=0.01)
    assert scores[0] > 0.99
    assert scores[1:].max() < 0.5


def test_extractor_approximates_float32_regions_when_dtype_is_bfloat16(model):
    clips = make_scene(0, seconds=0.2, size=(66, 66))[:, None]
    networks = map(model.extractor.build_network, ("float32", "bfloat16"))
    expected, actual = (function(variables, clips) for function, variables in networks)
    assert (expected != actual).any()
    assert (expected * actual).sum(-1).min() > 0.995


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_frame_similarities_are_exact_when_vectors_are_int8(dtype, monkeypatch):
    monkeypatch.setattr(backend, "get_frozen_network_dtype", lambda: jnp.dtype(dtype))
    batched_similarity._compute_block_similarity.clear_cache()
    codes = np.random.default_rng(0).integers(-127, 128, (2, 6, 4, 512), np.int8)
    query, target = (Regions(x, np.ones((6, 4), np.float32)) for x in codes)
    (matrix,) = batched_similarity.iter_frame_similarities(query, [target])
    expected = np.einsum("iad,jbd->iajb", *codes.astype(int)).max(3).mean(1)
    np.testing.assert_array_equal(matrix, expected)


def test_pool_region_vectors_uses_official_windows():
    stages = {
        f"stage{index}": np.zeros((side, side, 2), "f")
        for index, side in enumerate((56, 28, 14, 7), 1)
    }
    for feature_map in stages.values():
        feature_map[..., 0] = 1
    stages["stage1"][27, 28, 1] = 1  # In the first two rows of windows, and the last two columns.
    stages["stage3"][12:, :, 1] = 1  # Outside every window of this stage.
    vectors = visil.pool_region_vectors(stages)
    np.testing.assert_array_equal(vectors[:, 1] > 0, [0, 1, 1, 0, 1, 1, 0, 0, 0])
    np.testing.assert_allclose(vectors[0], [0.5, 0] * 4)


def test_similarity_losses_match_manual_examples():
    triplet_loss = losses.similarity_triplet_loss(jnp.array([0.9, 0.2]), jnp.array([0.1, 0.4]))
    np.testing.assert_allclose(triplet_loss, [0, 0.7], rtol=1e-6)
    outputs = jnp.array([[[1.5, -3, 9], [0.5, -1, 9], [9, 9, 9]]])
    assert losses.similarity_regularization_loss(outputs, jnp.array([[2, 2]])) == 2.5


def test_scores_match_official_head(real_data_directory):
    official = dict(np.load(real_data_directory / "parity" / "visil_head.npz"))
    params = convert_official_head(official)
    assert sum(x.size for x in jax.tree.leaves(params["comparator"])) == 92_801
    videos = [official[f"video_{index}"] for index in range(4)]
    videos = [Regions(x, visil.compute_attention_weights(x, params["attention"])) for x in videos]
    for name in "visil_f", "visil_v", "visil_sym":
        comparator = None if name == "visil_f" else params["comparator"]
        symmetric = name == "visil_sym"
        scores = [
            batched_similarity.compute_scores(query, videos, comparator, symmetric=symmetric)
            for query in videos
        ]
        np.testing.assert_allclose(scores, official[name], atol=1e-4)
    (matrix,) = batched_similarity.iter_frame_similarities(videos[1], videos[3:])
    np.testing.assert_allclose(matrix, official["frame_matrix_1_3"], atol=1e-4)


def test_import_visil_sorts_components_and_rejects_other_files(comparator, tmp_path):
    head_path = tmp_path / "visil_symmetric.safetensors"
    pca_path = tmp_path / "pca.npz"
    head = {f"video_comperator.{name}": x for name, x in to_torch({"": comparator}).items()}
    head["attention.context_vector.weight"] = np.float32([[0.6, 0.8]])
    save_file(head, head_path)
    np.savez(pca_path, mean=np.full(3840, 0.5), d=np.array([0.25, 1e-3, 4]), V=np.eye(3840, 3))
    model = vidjax.import_visil(head_path, pca_path)
    assert model.symmetric
    assert not model.uses_library_whitening
    vector = np.zeros((1, 3840), np.float32)
    vector[0, :3] = 2.5, 7, 6.5
    whitened = whiten_vectors(vector, model.state["whitening"])
    np.testing.assert_allclose(whitened, [[0.6, 0.8]], rtol=1e-5)
    with pytest.raises(vidjax.InputError, match="not an official ViSiL head"):
        vidjax.import_visil(pca_path, pca_path)
    with pytest.raises(vidjax.InputError, match="not an official ViSiL whitening"):
        vidjax.import_visil(head_path, head_path)
