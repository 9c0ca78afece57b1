"""The color, geometric and temporal transforms that generate ViSiL's training copies.

The paper lists the transforms but not their strengths, so those are specific to vidjax.
"""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

_ImageTransform = Callable[[Image.Image], Image.Image]

_MAX_COLOR_FACTOR = 2.5
_SIDE_FRACTION_RANGE = (0.45, 0.9)
_MAX_ROTATION_DEGREES = 45
_MAX_WIDTH_SCALE = 1.8
_DOWNSCALE_FACTOR_RANGE = (0.12, 0.5)
_MIN_SIDE_PIXELS = 8
_MAX_SPEED_FACTOR = 2


def sample_frame_transform(rng: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
    """Samples one color and one geometric transform, to apply to every frame of a video.

    Args:
        rng: The random generator. The returned function is deterministic.

    Returns:
        A function from a uint8 frame of shape [H, W, 3] to one that may have another size.
    """
    transform_color = _sample_color_transform(rng)
    transform_geometry = _sample_geometric_transform(rng)
    return lambda frame: np.asarray(transform_geometry(transform_color(Image.fromarray(frame))))


def _sample_color_transform(rng: np.random.Generator) -> _ImageTransform:
    factor = _MAX_COLOR_FACTOR ** rng.uniform(-1, 1)
    hue_shift = int(rng.integers(256))

    def shift_hue(image: Image.Image) -> Image.Image:
        hue, saturation, value = image.convert("HSV").split()
        shifted_hue = hue.point(lambda level: (level + hue_shift) % 256)
        return Image.merge("HSV", [shifted_hue, saturation, value]).convert("RGB")

    transforms: list[_ImageTransform] = [
        lambda image: image.convert("L").convert("RGB"),
        lambda image: ImageEnhance.Brightness(image).enhance(factor),
        lambda image: ImageEnhance.Contrast(image).enhance(factor),
        lambda image: ImageEnhance.Color(image).enhance(factor**2),
        shift_hue,
    ]
    return transforms[rng.integers(len(transforms))]


def _sample_geometric_transform(rng: np.random.Generator) -> _ImageTransform:
    side_fraction = rng.uniform(*_SIDE_FRACTION_RANGE)
    x_fraction, y_fraction = rng.random(2)
    angle = rng.uniform(-_MAX_ROTATION_DEGREES, _MAX_ROTATION_DEGREES)
    width_scale = _MAX_WIDTH_SCALE ** rng.uniform(-1, 1)
    downscale_factor = rng.uniform(*_DOWNSCALE_FACTOR_RANGE)

    def crop_image(image: Image.Image) -> Image.Image:
        left = (1 - side_fraction) * x_fraction * image.width
        top = (1 - side_fraction) * y_fraction * image.height
        right = left + side_fraction * image.width
        bottom = top + side_fraction * image.height
        return image.crop((left, top, right, bottom))

    def add_borders(image: Image.Image) -> Image.Image:
        padded_image = Image.new("RGB", image.size)
        content = ImageOps.scale(image, side_fraction)
        left = round(x_fraction * (padded_image.width - content.width))
        top = round(y_fraction * (padded_image.height - content.height))
        padded_image.paste(content, (left, top))
        return padded_image

    def downscale_image(image: Image.Image) -> Image.Image:
        return ImageOps.scale(image, max(downscale_factor, _MIN_SIDE_PIXELS / min(image.size)))

    transforms: list[_ImageTransform] = [
        ImageOps.mirror,
        ImageOps.flip,
        crop_image,
        lambda image: image.rotate(angle, Image.Resampling.BILINEAR),
        lambda image: image.resize((max(round(image.width * width_scale), 1), image.height)),
        downscale_image,
        add_borders,
    ]
    return transforms[rng.integers(len(transforms))]


def apply_temporal_transform(
    frame_indices: np.ndarray, distractor_indices: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Randomly slows down, speeds up, pauses or reverses a video, or inserts unrelated frames.

    Args:
        frame_indices: The video's frame indices, of shape [T].
        distractor_indices: The indices of unrelated frames, of shape [N].
        rng: The random generator.

    Returns:
        A one-dimensional array of frame indices, whose length depends on the transform.
    """
    length = len(frame_indices)
    position = rng.integers(length)
    speed = rng.uniform(1, _MAX_SPEED_FACTOR)
    pause_length = rng.integers(1, length // 2 + 2)
    insertion_length = rng.integers(1, length // 2 + 2)
    candidates = [
        frame_indices[(np.arange(round(length * speed)) / speed).astype(int)],
        frame_indices[np.arange(0, length - 1e-6, speed).astype(int)],
        np.insert(frame_indices, position, [frame_indices[position]] * pause_length),
        frame_indices[::-1],
        np.insert(frame_indices, position, distractor_indices[:insertion_length]),
    ]
    return candidates[rng.integers(len(candidates))]
