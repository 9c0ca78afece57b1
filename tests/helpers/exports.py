"""Models with random weights, stored as exports so that no training is needed."""

import jax
import numpy as np
from etils import epath

from vidjax.runs.export_directory import ExportDirectory
from vidjax.runs.leakage import TrainingDigests
from vidjax.runs.saved_model import SavedModel


def make_random_weights(abstract_variables, seed=0):
    """Returns random variables in which no statistic, scale or bias has its initial value."""
    rng = np.random.default_rng(seed)

    def draw_array(path, x):
        values = rng.random(x.shape, np.float32) - 0.5
        if x.ndim == 1:
            return values + (path[-1].key in ("scale", "var"))
        return values * np.float32(12 / np.prod(x.shape[:-1])) ** 0.5

    return jax.tree.map_with_path(draw_array, abstract_variables)


def write_export_directory(directory, spec, params, state):
    """Writes an export that has weights and a config, but no standalone function."""
    directory.mkdir()
    config = {"precision": "auto", "eval.clips": 2, "eval.crops": 1}
    path = epath.Path(directory)
    ExportDirectory(path).write(
        SavedModel(path, spec, params, state, config), TrainingDigests(), {}
    )
    return directory


def write_random_export(directory, network, *inputs):
    """Writes an export of `network` with random weights. `inputs` determine their shapes."""
    variables = make_random_weights(jax.eval_shape(network.init, jax.random.key(0), *inputs))
    state = {"batch_stats": variables.get("batch_stats", {})}
    return write_export_directory(directory, network.spec, variables["params"], state)


def call_exported_function(path, *inputs):
    """Calls a .jaxexport file."""
    with open(path, "rb") as file:
        return jax.jit(jax.export.deserialize(bytearray(file.read())).call)(*inputs)


def assert_close(actual, expected, tolerance=1e-4):
    """Compares arrays with a tolerance relative to the largest magnitude in `expected`."""
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())
