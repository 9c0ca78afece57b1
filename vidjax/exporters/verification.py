"""Reads each exported file back, and compares its outputs with the model's."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.common.types import ArrayMapping
from vidjax.inference.load import build_model, read_saved_model
from vidjax.inference.registry import get_spec_family
from vidjax.interfaces.model_family import TrainedModel
from vidjax.models import InputSpec
from vidjax.numerics.trees import flatten_by_path
from vidjax.numerics.types import AnyArray
from vidjax.runs.saved_model import SavedModel

_MAX_RELATIVE_ERROR = 5e-3
"""The tolerance, relative to an output's L2 norm. A few quantized values may round differently."""
_TEST_CLIP_MARGIN_PIXELS = 4


class VerificationCase(NamedTuple):
    """Synthetic inputs of a standalone function, and the model's outputs for them.

    Attributes:
        inputs: The function's arguments, each of shape [B, ...].
        outputs: The expected outputs by name, each of shape [B, ...].
    """

    inputs: tuple[np.ndarray, ...]
    outputs: ArrayMapping


def make_verification_cases(model: TrainedModel) -> dict[str, VerificationCase]:
    """Returns one case per standalone function, with outputs from the evaluation code path.

    Args:
        model: The model to export.
    """
    rng = np.random.default_rng(0)
    with jax.default_matmul_precision("highest"):
        return get_spec_family(model.spec).get_exporter().make_test_cases(model, rng)


def verify_weights(path: epath.Path, saved_model: SavedModel) -> float:
    """Returns 0 if a weights file has the model's spec and arrays, or else raises InputError.

    Args:
        path: The exported weights file.
        saved_model: The model that was written to it.
    """
    reloaded = read_saved_model(path)
    expected = flatten_by_path((saved_model.params, saved_model.state))
    actual = flatten_by_path((reloaded.params, reloaded.state))
    has_equal_arrays = expected.keys() == actual.keys() and all(
        np.array_equal(expected[name], actual[name], equal_nan=True) for name in expected
    )
    is_identical = has_equal_arrays and reloaded.spec == saved_model.spec
    return _check_error(path, 0.0 if is_identical else np.inf)


def verify_function(path: epath.Path, case: VerificationCase) -> float:
    """Returns a serialized function's relative error, or raises InputError if it is too large.

    Args:
        path: A .jaxexport file.
        case: The inputs and the expected outputs.
    """
    function = jax.export.deserialize(bytearray(path.read_bytes()))
    outputs = jax.jit(function.call)(*case.inputs)
    return _check_error(path, _compute_relative_error(outputs, case.outputs))


def verify_torchvision(
    path: epath.Path, case: VerificationCase, config: Mapping[str, Any]
) -> float:
    """Returns a torchvision file's relative error, or raises InputError if it is too large.

    Reads the file with vidjax's converter, because PyTorch may not be installed.

    Args:
        path: The torchvision weights file.
        case: The expected outputs. Head outputs are ignored if the file has no head.
        config: The exported model's config values, which select its views.
    """
    model = build_model(dataclasses.replace(read_saved_model(path), config=config))
    outputs = make_verification_cases(model)["model"].outputs
    expected = {name: x for name, x in case.outputs.items() if name in outputs}
    return _check_error(path, _compute_relative_error(outputs, expected))


def _compute_relative_error(actual: Mapping[str, AnyArray], expected: ArrayMapping) -> float:
    """Returns the largest relative L2 error among the `expected` outputs."""
    errors = [
        np.linalg.norm(np.subtract(actual[name], x)) / (np.linalg.norm(x) + 1e-12)
        for name, x in expected.items()
    ]
    return float(np.max(errors))


def _check_error(path: epath.Path, error: float) -> float:
    if not error <= _MAX_RELATIVE_ERROR:
        cause = "are not finite" if np.isnan(error) else f"differ from the model's by {error:.1%}"
        raise InputError(f"Nothing was exported, because the outputs of {path.name} {cause}.")
    return error


def make_test_clips(spec: InputSpec, rng: np.random.Generator) -> np.ndarray:
    """Generates two clips of moving sinusoidal color patterns.

    Args:
        spec: The model's input spec, whose short side is S.
        rng: Draws the patterns' frequencies and phases.

    Returns:
        uint8 clips of shape [2, T, S, S + 8, 3].
    """
    side = spec.short_side
    shape = 2, spec.sampled_frame_count, side, side + 2 * _TEST_CLIP_MARGIN_PIXELS, 3
    _, *grids, _ = np.indices(shape, np.float32, sparse=True)
    rates = rng.uniform(-0.3, 0.3, (4, 2, 1, 1, 1, 3)).astype(np.float32)
    phases = sum(rate * grid for rate, grid in zip(rates, [*grids, 20], strict=True))
    return (128 + 100 * np.sin(phases)).astype(np.uint8)
