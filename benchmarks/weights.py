"""Random weights, which run as fast as trained ones. Flax's initializers would compile slowly."""

import math

import flax.linen as nn
import jax
import numpy as np

from vidjax.models.backbones.registry import BACKBONES, VISION_TRANSFORMERS
from vidjax.numerics.types import PyTree, Variables

STEP_BACKBONES = [name for name in BACKBONES if name not in VISION_TRANSFORMERS]
"""The backbones whose training step has a PyTorch peer."""


def make_random_variables(module: nn.Module, *inputs: PyTree) -> Variables:
    """Returns seeded random variables, scaled so that activations keep their magnitude."""
    rng = np.random.default_rng(0)

    def sample_array(path: jax.tree_util.KeyPath, template: jax.ShapeDtypeStruct) -> np.ndarray:
        noise = rng.standard_normal(template.shape, np.float32)
        if template.ndim > 1:
            return noise * math.prod(template.shape[:-1]) ** -0.5
        mean = 1.0 if path[-1].key in ("scale", "var") else 0.0
        return 0.1 * noise + np.float32(mean)

    templates = jax.eval_shape(module.init, jax.random.key(0), *inputs)
    return jax.tree.map_with_path(sample_array, templates)
