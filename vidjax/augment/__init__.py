"""Video augmentations that run on the device.

Most functions take one clip of shape [T, H, W, 3]. Use `jax.vmap` to apply them to a batch.
"""

from vidjax.augment.color import jitter_color
from vidjax.augment.flow import compute_optical_flow, scale_motion
from vidjax.augment.geometry import (
    Box,
    compute_center_box,
    crop_and_resize,
    rotate_clip,
    sample_crop_box,
)
from vidjax.augment.views import (
    AugmentationStrengths,
    augment_batch,
    augment_clip,
    crop_center,
    mixup,
)
from vidjax.augment.warp import apply_thin_plate_warp

__all__ = [
    "AugmentationStrengths",
    "Box",
    "apply_thin_plate_warp",
    "augment_batch",
    "augment_clip",
    "compute_center_box",
    "compute_optical_flow",
    "crop_and_resize",
    "crop_center",
    "jitter_color",
    "mixup",
    "rotate_clip",
    "sample_crop_box",
    "scale_motion",
]
