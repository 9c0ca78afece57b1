"""Tests for DSM's thin-plate-spline warp and optical flow."""

import itertools

import av
import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vidjax import augment
from vidjax.augment.flow import warp_by_scaled_flow
from vidjax.augment.warp import warp_by_grid

KEY = jax.random.key(0)
compute_flow = jax.jit(augment.compute_optical_flow)


def make_texture(seed, side):
    rng = np.random.default_rng(seed)
    octaves = (rng.normal(0, 0.1, (size, size, 3)).astype(np.float32) for size in (8, 20, 40))
    return 0.5 + sum(cv2.resize(x, (side, side), interpolation=cv2.INTER_CUBIC) for x in octaves)


def make_panning_clip(dy, dx, frame_count=3, side=64):
    """Returns a clip whose content moves by `dy` and `dx` pixels per frame."""
    scene = make_texture(seed=0, side=128)
    corners = [(32 - index * dy, 32 - index * dx) for index in range(frame_count)]
    return np.stack([scene[top : top + side, left : left + side] for top, left in corners])


def compute_opencv_flow(clip, preset=cv2.DISOPTICAL_FLOW_PRESET_MEDIUM):
    gray_frames = (clip.mean(-1).clip(0, 1) * 255).astype(np.uint8)
    estimator = cv2.DISOpticalFlow_create(preset)
    flows = [
        estimator.calc(frame, next_frame, None)
        for frame, next_frame in itertools.pairwise(gray_frames)
    ]
    return np.stack(flows)[..., ::-1].transpose(0, 3, 1, 2)


def make_coordinate_clip(side):
    """Returns a one-frame clip whose two channels hold each pixel's row and column."""
    return np.indices((side, side), np.float32).transpose(1, 2, 0)[None]


def test_warp_by_grid_interpolates_control_points():
    clip = make_coordinate_clip(41)
    displacements = np.random.default_rng(0).uniform(-0.05, 0.05, (2, 5, 5)).astype(np.float32)
    offsets = (warp_by_grid(clip, displacements.reshape(2, 25)) - clip)[0].transpose(2, 0, 1)
    expected = 40 * displacements[:, 1:4, 1:4]
    np.testing.assert_allclose(offsets[:, 10:31:10, 10:31:10], expected, atol=1e-3)


def test_warp_by_grid_is_exact_when_displacements_are_affine():
    clip = make_coordinate_clip(41)
    zoom_displacements = -0.1 * (np.indices((5, 5)).reshape(2, 25) / 4 - 0.5)
    np.testing.assert_allclose(warp_by_grid(clip, zoom_displacements), 2 + 0.9 * clip, atol=1e-3)


def test_thin_plate_warp_has_published_strength_and_black_borders():
    coordinates = make_coordinate_clip(64)
    clip = np.concatenate([coordinates, np.ones((1, 64, 64, 1))], axis=-1)
    warp_with_keys = jax.vmap(augment.apply_thin_plate_warp, in_axes=(0, None))
    warped = np.array(warp_with_keys(jax.random.split(KEY, 200), clip))
    is_inside = warped[..., 2] > 0.9999
    distances = np.linalg.norm(warped[..., :2] - coordinates, axis=-1)
    assert distances[is_inside].mean() / 64 == pytest.approx(0.029, abs=0.004)
    assert 0.01 < (warped[..., 2] == 0).mean() < 0.06


def test_thin_plate_warp_is_same_for_all_frames():
    clip = make_panning_clip(dy=1, dx=2)
    warped_clip = augment.apply_thin_plate_warp(KEY, clip)
    warped_last_frame = augment.apply_thin_plate_warp(KEY, clip[2:])
    np.testing.assert_allclose(warped_clip[2:], warped_last_frame, atol=1e-6)


def test_thin_plate_warp_is_identity_when_strength_is_zero():
    clip = make_panning_clip(dy=1, dx=2)
    actual = augment.apply_thin_plate_warp(KEY, clip, strength=0.0)
    np.testing.assert_allclose(actual, clip, atol=1e-6)


@pytest.mark.parametrize(("dy", "dx"), [(0, 0), (1, 0), (-2, 3), (4, -5)])
def test_optical_flow_returns_signed_pixel_displacements(dy, dx):
    flow = np.array(compute_flow(make_panning_clip(dy, dx)))[:, :, 12:-12, 12:-12]
    assert np.linalg.norm(flow - np.array([dy, dx])[:, None, None], axis=1).mean() < 0.25


def test_optical_flow_matches_opencv_when_scene_rotates_and_zooms():
    scene = make_texture(seed=1, side=64)
    matrices = [cv2.getRotationMatrix2D((32, 32), 4 * index, 1.05**index) for index in range(3)]
    clip = np.stack(
        [
            cv2.warpAffine(scene, matrix, (64, 64), borderMode=cv2.BORDER_REFLECT)
            for matrix in matrices
        ]
    )
    actual = np.array(compute_flow(clip))[:, :, 8:-8, 8:-8]
    expected = compute_opencv_flow(clip)[:, :, 8:-8, 8:-8]
    assert np.linalg.norm(expected, axis=1).mean() > 1.4
    assert np.linalg.norm(actual - expected, axis=1).mean() < 0.3


def test_optical_flow_matches_opencv_on_real_video(real_data_directory):
    flows = []
    for path in sorted((real_data_directory / "ucf101_10").glob("*/*_g1[05]_c01.mp4")):
        with av.open(path) as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        clip = np.stack(frames[:32:4])[:, 8:120, 29:141].astype(np.float32) / 255
        flows.append(
            [
                compute_opencv_flow(clip),
                compute_flow(clip),
                compute_opencv_flow(clip, cv2.DISOPTICAL_FLOW_PRESET_FAST),
            ]
        )
    expected, actual, fast_preset_flow = np.concatenate(flows, axis=1)
    error = np.linalg.norm(actual - expected, axis=1).mean()
    # OpenCV's own presets also disagree, which sets the scale of the tolerance.
    preset_error = np.linalg.norm(fast_preset_flow - expected, axis=1).mean()
    assert error < 1.6 * preset_error
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.7


def test_warp_by_scaled_flow_multiplies_motion():
    clip = make_panning_clip(dy=1, dx=-2)
    interior = np.s_[:, 16:-16, 16:-16]
    actual = jax.jit(warp_by_scaled_flow)(clip, jnp.array([3.0, 0.0]))
    expected = np.stack([clip[0], make_panning_clip(dy=3, dx=-6)[1], clip[1]])
    unwarped_error = np.abs(clip - expected)[interior].mean()
    assert np.abs(actual - expected)[interior].mean() < 0.1 * unwarped_error


def test_scale_motion_is_identity_when_clip_is_static():
    clip = make_panning_clip(dy=0, dx=0)
    np.testing.assert_allclose(jax.jit(augment.scale_motion)(KEY, clip), clip, atol=1e-4)
