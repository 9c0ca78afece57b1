"""Tests that ViSiL's features cover the whole frame, and that stored models keep their view."""

import jax
import numpy as np
import pytest

import vidjax
from data_pipelines.decoding.base import Frame
from tests.helpers.visil import FPS, make_scene
from vidjax.visil import exporter


def join_scenes(*seeds, axis=2):
    """Returns two seconds of scenes, side by side or stacked. Each fills whole JPEG blocks."""
    frames = np.concatenate([make_scene(seed, 2, size=(72, 96)) for seed in seeds], 2)
    return frames if axis == 2 else frames.swapaxes(1, 2)


@pytest.mark.parametrize("axis", [1, 2])
def test_compare_distinguishes_videos_that_differ_only_outside_the_center(model, axis):
    videos = [join_scenes(1, 0, 2, axis=axis), join_scenes(3, 0, 4, axis=axis)]
    assert model.embed(videos, FPS).prod(0).sum() < 0.999
    center_embeddings = model.with_view("center_crop").embed(videos, FPS)
    np.testing.assert_array_equal(*center_embeddings)


def test_search_finds_content_at_the_side_of_a_wide_frame(model, tmp_path):
    index = vidjax.Index(tmp_path / "index", model)
    index.add({str(seed): join_scenes(seed, 0, 0) for seed in range(1, 9)}, FPS)
    queries = [(join_scenes(seed, 0, 0) * 0.9 + 10).astype(np.uint8) for seed in range(1, 9)]
    results = index.search_each(queries, top=1, fps=FPS)
    assert [result["matches"][0]["video"] for result in results] == list("12345678")


@pytest.mark.parametrize("stored_view", ["whole_frame", "center_crop"])
def test_index_keeps_its_view_when_opened_with_another(model, tmp_path, stored_view):
    path = tmp_path / "index"
    vidjax.Index(path, model.with_view(stored_view)).add({"a": join_scenes(1, 0, 2)}, FPS)
    for run in None, model, model.with_view("center_crop"):
        index = vidjax.Index(path, run)
        assert index.model.extractor.view == stored_view
        (match,) = index.search(join_scenes(3, 0, 4), fps=FPS)
        assert (match["score"] > 0.999) == (stored_view == "center_crop")


def test_with_view_rejects_an_unknown_view(model):
    with pytest.raises(vidjax.InputError, match="whole_frame"):
        model.with_view("whole")


@pytest.mark.parametrize("view", ["whole_frame", "center_crop"])
def test_export_and_search_give_the_network_the_same_pixels(model, view):
    extractor = model.with_view(view).extractor
    rgb = join_scenes(1, 0, 2)[0]
    (expected,) = extractor.iter_clips([Frame(0.0, lambda: rgb)])
    actual = jax.jit(exporter.resize_clips, static_argnums=0)(extractor, rgb[None, None])
    np.testing.assert_allclose(actual[0], expected, atol=1.5)
