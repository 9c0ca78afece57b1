"""A model as pure float32 functions that include their preprocessing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from vidjax.augment import crop_center
from vidjax.inference.registry import get_spec_family
from vidjax.interfaces.model_family import TrainedModel
from vidjax.models import InputSpec
from vidjax.models.layers.conv import use_portable_convolutions
from vidjax.numerics.types import AnyArray, PyTree
from vidjax.runtime import backend

Outputs = dict[str, Array]


class TensorSpec(NamedTuple):
    """The type of one input of a standalone function.

    Attributes:
        dtype: The name of a NumPy dtype.
        shape: The dimensions. A string, such as "batch", is a symbolic dimension.
    """

    dtype: str
    shape: tuple[int | str, ...]


LENGTHS_INPUT = TensorSpec("int32", ("batch",))


@dataclass(frozen=True, eq=False)
class StandaloneFunction:
    """A pure function with its weights, traced with operations that other formats support.

    Attributes:
        function: Maps the weights and then the inputs to outputs by name.
        weights: The first argument of `function`.
        inputs: The remaining arguments' types by name, in order.
    """

    function: Callable[..., Outputs]
    weights: PyTree
    inputs: Mapping[str, TensorSpec]

    def __call__(self, *arrays: AnyArray) -> Outputs:
        """Returns the outputs by name.

        Args:
            *arrays: One array per entry of `inputs`, with that entry's dtype and shape.
        """
        with use_portable_convolutions(True), backend.use_backend(backend.CPU):
            return self.function(self.weights, *arrays)


def standalone_functions(model: TrainedModel) -> dict[str, StandaloneFunction]:
    """Returns a model as pure functions, by name. A classifier or an encoder has one, "model".

    Args:
        model: A result of `vidjax.load`.
    """
    return get_spec_family(model.spec).get_exporter().make_functions(model)


def make_clip_inputs(spec: InputSpec) -> dict[str, TensorSpec]:
    """Returns the inputs of a function of uint8 clips of shape [B, T, H, W, 3].

    Args:
        spec: The model's input spec, which determines T.
    """
    shape = "batch", spec.sampled_frame_count, "height", "width", 3
    return {"clips": TensorSpec("uint8", shape)}


def crop_central_views(spec: InputSpec, clips: Array) -> Array:
    """Resizes and center-crops clips to values in [0, 1], of shape [B, T, size, size, 3].

    Args:
        spec: The model's input spec.
        clips: A uint8 array of shape [B, T, H, W, 3].
    """
    frame_size = jnp.asarray([clips.shape[2], clips.shape[3]])
    return jax.vmap(lambda clip: crop_center(clip, frame_size, spec.size, spec.short_side))(clips)
