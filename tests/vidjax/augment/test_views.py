"""Tests for crops, flips, rotations, color jitter and mixup."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from vidjax import augment
from vidjax.augment import AugmentationStrengths, Box

KEY = jax.random.key(0)
CLIP = np.random.default_rng(0).integers(0, 256, (2, 24, 32, 3), np.uint8)
FRAME_SIZE = np.array([24, 32])
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
STRENGTHS = AugmentationStrengths(
    min_area=0.3,
    max_aspect=4 / 3,
    flip_probability=0.5,
    color_probability=0.8,
    brightness=0.4,
    contrast=0.4,
    saturation=0.4,
    hue=0.1,
    grayscale_probability=0.2,
)
NO_JITTER = {"brightness": 0, "contrast": 0, "saturation": 0, "hue": 0}


def apply_jitter(clip, **strengths):
    """Applies `jitter_color` with zero for all strengths that are not given."""
    return augment.jitter_color(KEY, clip, **(NO_JITTER | strengths))


@pytest.mark.parametrize("side", [8, 40])
def test_crop_and_resize_matches_pillow(side):
    box = Box(top=2.5, left=4.0, height=20.0, width=25.5)
    actual = augment.crop_and_resize(CLIP, FRAME_SIZE, box, side)
    expected = Image.fromarray(CLIP[0]).resize((side, side), Image.BILINEAR, (4, 2.5, 29.5, 22.5))
    np.testing.assert_allclose(actual[0], np.asarray(expected), atol=1.1)


def test_crop_and_resize_mirrors_horizontally_when_flip_is_set():
    box = Box(top=0, left=4, height=24, width=24)
    flipped = augment.crop_and_resize(CLIP, FRAME_SIZE, box, output_side=24, flip=True)
    np.testing.assert_allclose(flipped, CLIP[:, :, 4:28][:, :, ::-1], atol=1e-3)


def test_crop_center_only_slices_when_short_side_matches_frame():
    view = augment.crop_center(CLIP, FRAME_SIZE, output_side=16, short_side=24)
    np.testing.assert_allclose(view * 255, CLIP[:, 4:20, 8:24], atol=1e-3)


def test_augment_clip_ignores_padding_and_applies_one_transform_to_all_frames():
    static_clip = np.repeat(CLIP[:1], 3, axis=0)
    padded_clip = np.pad(static_clip, ((0, 0), (0, 9), (0, 3), (0, 0)), constant_values=255)

    def make_view(key, clip):
        return augment.augment_clip(key, clip, FRAME_SIZE, output_side=12, strengths=STRENGTHS)[0]

    make_views = jax.vmap(make_view, in_axes=(0, None))
    keys = jax.random.split(KEY, 50)
    views = make_views(keys, padded_clip)
    np.testing.assert_allclose(views, make_views(keys, static_clip), atol=1e-5)
    np.testing.assert_allclose(views[:, 0], views[:, 2], atol=1e-6)
    assert 0 <= views.min() < views.max() <= 1
    assert len(np.unique(views.mean((1, 2, 3, 4)))) == 50


@pytest.mark.parametrize("size", [(24, 32), (40, 30), (16, 16)])
def test_sample_crop_box_stays_inside_frame_and_covers_aspect_range(size):
    sample_boxes = jax.vmap(
        lambda key: augment.sample_crop_box(key, jnp.array(size), min_area=0.25, max_aspect=2.0)
    )
    top, left, height, width = map(np.asarray, sample_boxes(jax.random.split(KEY, 2000)))
    assert min(top.min(), left.min()) > -1e-4
    assert (top + height).max() < size[0] + 1e-4
    assert (left + width).max() < size[1] + 1e-4
    assert (height * width).min() / np.prod(size) == pytest.approx(0.25, abs=0.01)
    np.testing.assert_allclose(
        np.quantile(np.log2(width / height), [0, 0.5, 1]), [-1, 0, 1], atol=0.06
    )


@pytest.mark.parametrize("quarter_turns", range(4))
def test_rotate_clip_matches_numpy(quarter_turns):
    square_clip = CLIP[:, :, :24]
    expected = np.rot90(square_clip, quarter_turns, (1, 2))
    np.testing.assert_array_equal(augment.rotate_clip(square_clip, quarter_turns), expected)


def test_jitter_color_is_identity_when_strengths_are_zero():
    clip = jnp.array(CLIP / 255)
    np.testing.assert_allclose(apply_jitter(clip), clip, atol=1e-5)


def test_jitter_color_returns_luma_when_converting_to_grayscale():
    clip = jnp.array(CLIP / 255)
    luma = (CLIP / 255 @ LUMA_WEIGHTS)[..., None].repeat(3, -1)
    np.testing.assert_allclose(apply_jitter(clip, to_grayscale=True), luma, atol=1e-5)


def test_jitter_color_changes_only_expected_statistics_for_each_strength():
    clip = jnp.array(0.35 + 0.2 * CLIP / 255)  # The narrow range avoids clipping.

    def compute_statistics(x):
        """Returns the luma's mean, the luma's standard deviation and the chroma's."""
        luma = x @ LUMA_WEIGHTS
        return np.array([luma.mean(), luma.std(), (x - luma[..., None]).std()])

    def detect_changes(**strengths):
        ratios = compute_statistics(apply_jitter(clip, **strengths)) / compute_statistics(clip)
        return (np.abs(ratios - 1) > 1e-3).tolist()

    assert detect_changes(brightness=0.4) == [True, True, True]
    assert detect_changes(contrast=0.4) == [False, True, True]
    assert detect_changes(saturation=0.4) == [False, False, True]
    assert detect_changes(hue=0.2)[:2] == [False, False]
    assert not np.allclose(apply_jitter(clip, hue=0.2), clip, atol=1e-2)


def test_augment_clip_negates_frame_differences_when_inverting():
    def compute_differences(invert_probability):
        strengths = STRENGTHS._replace(invert_probability=invert_probability)
        view, _ = augment.augment_clip(KEY, CLIP, FRAME_SIZE, output_side=8, strengths=strengths)
        return np.diff(view, axis=0)

    np.testing.assert_allclose(compute_differences(1), -compute_differences(0), atol=1e-6)


def test_mixup_blends_each_example_with_preceding_one():
    mixed = augment.mixup(jnp.eye(3, dtype=bool), jnp.array([0.25, 0, 0.5]))
    assert mixed.tolist() == [[0.75, 0, 0.25], [0, 1, 0], [0, 0.5, 0.5]]
