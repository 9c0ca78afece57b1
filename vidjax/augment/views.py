"""Augmentation pipelines that convert padded uint8 clips to square views in [0, 1]."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from vidjax.augment.color import jitter_color
from vidjax.augment.geometry import Box, compute_center_box, crop_and_resize, sample_crop_box


class AugmentationStrengths(NamedTuple):
    """The parameters of `augment_clip`, which `config.augment` provides in training.

    The defaults disable everything but the crop.

    Attributes:
        min_area: The minimum crop area, as a fraction of the frame's.
        max_aspect: The maximum aspect ratio of a crop.
        flip_probability: The probability of a horizontal flip.
        color_probability: The probability of color jitter.
        brightness: The maximum relative change in brightness.
        contrast: The maximum relative change in contrast.
        saturation: The maximum relative change in saturation.
        hue: The maximum hue rotation, as a fraction of a full circle.
        grayscale_probability: The probability of conversion to grayscale.
        invert_probability: The probability of inverting the pixel values.
    """

    min_area: float
    max_aspect: float
    flip_probability: float = 0.0
    color_probability: float = 0.0
    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0
    grayscale_probability: float = 0.0
    invert_probability: float = 0.0


def augment_clip(
    key: Array, clip: Array, frame_size: Array, output_side: int, strengths: AugmentationStrengths
) -> tuple[Array, Box]:
    """Applies one random crop, flip and color transform to all frames of a clip.

    Args:
        key: PRNG key.
        clip: Padded uint8 frames of shape [T, H, W, 3].
        frame_size: The unpadded height and width, of shape [2].
        output_side: The view's height and width in pixels.
        strengths: The augmentations' ranges and probabilities.

    Returns:
        The view, of shape [T, S, S, 3] with S = `output_side` and values in [0, 1], and its
        crop box.
    """
    box_key, bernoulli_key, color_key = jax.random.split(key, 3)
    flip_draw, color_draw, grayscale_draw, invert_draw = jax.random.uniform(bernoulli_key, (4,))
    box = sample_crop_box(box_key, frame_size, strengths.min_area, strengths.max_aspect)
    is_flipped = flip_draw < strengths.flip_probability
    view = crop_and_resize(clip, frame_size, box, output_side, flip=is_flipped) / 255
    if strengths.color_probability or strengths.grayscale_probability:
        is_jittered = color_draw < strengths.color_probability
        view = jitter_color(
            color_key,
            view,
            brightness=is_jittered * strengths.brightness,
            contrast=is_jittered * strengths.contrast,
            saturation=is_jittered * strengths.saturation,
            hue=is_jittered * strengths.hue,
            to_grayscale=grayscale_draw < strengths.grayscale_probability,
        )
    if strengths.invert_probability:
        view = jnp.where(invert_draw < strengths.invert_probability, 1 - view, view)
    return view, box


def augment_batch(
    keys: Array,
    clips: Array,
    frame_sizes: Array,
    output_side: int,
    strengths: AugmentationStrengths,
) -> tuple[Array, Box]:
    """Applies `augment_clip` independently to each of N clips of each of B videos.

    Args:
        keys: One PRNG key per video, of shape [B].
        clips: Padded uint8 frames of shape [B, N, T, H, W, 3].
        frame_sizes: Each video's unpadded height and width, of shape [B, 2].
        output_side: The views' height and width in pixels.
        strengths: The augmentations' ranges and probabilities.

    Returns:
        The views, of shape [B, N, T, S, S, 3] with S = `output_side` and values in [0, 1], and
        their crop boxes, whose fields have shape [B, N].
    """

    def augment_video(key: Array, video_clips: Array, frame_size: Array) -> tuple[Array, Box]:
        def make_view(clip_key: Array, clip: Array) -> tuple[Array, Box]:
            return augment_clip(
                clip_key, clip, frame_size, output_side=output_side, strengths=strengths
            )

        return jax.vmap(make_view)(jax.random.split(key, len(video_clips)), video_clips)

    return jax.vmap(augment_video)(keys, clips, frame_sizes)


def mixup(examples: Array, weights: Array) -> Array:
    """Blends each example of a batch with the preceding one.

    Args:
        examples: Clips or targets of shape [B, ...].
        weights: The preceding example's weight, of shape [B].

    Returns:
        An array of shape [B, ...].
    """
    weights = weights.reshape(-1, *[1] * (examples.ndim - 1))
    return (1 - weights) * examples + weights * jnp.roll(examples, 1, axis=0)


def crop_center(clip: Array, frame_size: Array, output_side: int, short_side: int) -> Array:
    """Resizes a clip and crops the center square, in one step.

    Args:
        clip: Padded uint8 frames of shape [T, H, W, 3].
        frame_size: The unpadded height and width, of shape [2].
        output_side: The crop's height and width in pixels.
        short_side: The shorter side in pixels after resizing, before cropping.

    Returns:
        A view of shape [T, output_side, output_side, 3] with values in [0, 1].
    """
    box = compute_center_box(frame_size, output_side / short_side)
    return crop_and_resize(clip, frame_size, box, output_side) / 255
