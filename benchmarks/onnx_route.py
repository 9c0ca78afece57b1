"""Converts models to ONNX as in docs/guides/export.md, and compares the outputs.

Requires that page's environment: ORT_DISABLE_TELEMETRY=1 python -m benchmarks.onnx_route RUN...
"""

import sys

import jax
import jax2onnx
import numpy as np
import onnxruntime

import vidjax
from vidjax.exporters.functions import StandaloneFunction

SYMBOLIC_SIZES = {"height": 120, "width": 160, "time": 20, "query_time": 12, "target_time": 20}
VALUE_RANGES = {"uint8": (0, 256), "int32": (1, 12), "float32": (-0.2, 0.2)}
BATCH_SIZE = 3


def compute_max_relative_error(standalone: StandaloneFunction) -> float:
    """Returns ONNX Runtime's largest error, relative to the largest magnitude of each output."""
    rng = np.random.default_rng(0)
    abstract_inputs = []
    inputs = []
    for dtype, (_, *dimensions) in standalone.inputs.values():
        shape = [SYMBOLIC_SIZES.get(dimension, dimension) for dimension in dimensions]
        abstract_inputs.append(jax.ShapeDtypeStruct(("batch", *shape), dtype))
        low, high = VALUE_RANGES[dtype]
        inputs.append(rng.uniform(low, high, (BATCH_SIZE, *shape)).astype(dtype))
    model = jax2onnx.to_onnx(lambda *arrays: jax.tree.leaves(standalone(*arrays)), abstract_inputs)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    input_names = [node.name for node in session.get_inputs()]
    actual_outputs = session.run(None, dict(zip(input_names, inputs, strict=True)))
    expected_outputs = jax.tree.leaves(jax.jit(standalone.function)(standalone.weights, *inputs))
    return max(
        abs(actual - expected).max() / abs(expected).max()
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True)
    )


if __name__ == "__main__":
    for run_path in sys.argv[1:]:
        for name, function in vidjax.standalone_functions(vidjax.load(run_path)).items():
            try:
                print(run_path, name, f"{compute_max_relative_error(function):.0e}", flush=True)
            except Exception as error:  # The converter and the runtime raise many exception types.
                print(run_path, name, "failed:", str(error).partition("\n")[0][:200], flush=True)
