"""Serializes a standalone function with `jax.export`, so that calling it requires only JAX."""

import jax

from data_pipelines.common.errors import InputError
from vidjax.exporters.functions import Outputs, StandaloneFunction
from vidjax.runtime import backend

PLATFORMS = ("cpu", "cuda", "tpu")
_MAX_WEIGHT_BYTES = 2 * 10**9  # A FlatBuffer is limited to 2 GiB.


def serialize_function(standalone: StandaloneFunction) -> bytes:
    """Serializes a function with its weights. Convolutions are lowered separately per platform.

    Args:
        standalone: The function to serialize.

    Raises:
        InputError: If the weights exceed the format's size limit.
    """
    weight_bytes = sum(array.nbytes for array in jax.tree.leaves(standalone.weights))
    if weight_bytes > _MAX_WEIGHT_BYTES:
        raise InputError(
            f"The model has {weight_bytes / 1e9:.1f} GB of weights, but a serialized function is "
            f"limited to {_MAX_WEIGHT_BYTES / 1e9:.0f} GB. Use the run directory, or train a "
            "narrower model."
        )
    scope = jax.export.SymbolicScope()
    abstract_inputs = [
        jax.ShapeDtypeStruct(
            jax.export.symbolic_shape(",".join(map(str, shape)), scope=scope), dtype
        )
        for dtype, shape in standalone.inputs.values()
    ]

    # The name of this function is stored in the exported file.
    def function(*arrays: jax.Array) -> Outputs:
        # Without the barrier, XLA spends minutes constant-folding computations on the weights.
        return standalone.function(jax.lax.optimization_barrier(standalone.weights), *arrays)

    # At the default precision, accelerators round float32 products and give different outputs.
    with jax.default_matmul_precision("highest"), backend.use_backend(backend.CPU):
        exported = jax.export.export(jax.jit(function), platforms=PLATFORMS)(*abstract_inputs)
    return bytes(exported.serialize())
