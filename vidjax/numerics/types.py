"""Type aliases for pytrees, Flax variables, batches and metrics."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

PyTree = Any
"""Nested containers of arrays. Type checkers cannot express JAX's registry of containers."""

AnyArray = np.ndarray | jax.Array
"""An array on the host or on a device."""

ArrayTree = Mapping[str, PyTree]
"""A pytree whose root is a mapping with string keys."""

Params = PyTree
"""A model's trainable parameters: Flax's "params" collection."""

ModelState = PyTree
"""A model's non-trainable state, such as {"batch_stats": ...} or a momentum encoder."""

Variables = dict[str, PyTree]
"""Flax collections by name, as `Module.apply` takes them."""

Batch = Mapping[str, jax.Array]
"""Device arrays by name, each of shape [B, ...]."""

ClipBatch = Batch
"""A `Batch` of video clips, as a clip sampler produces them."""

Metrics = Mapping[str, jax.Array]
"""Metric values by name, on a device."""

ScalarMetrics = dict[str, float]
"""Metric values by name, reduced to Python floats."""
