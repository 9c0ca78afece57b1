"""Imports the head and the whitening that ViSiL's authors released for PyTorch."""

import os

import jax
import numpy as np

from data_pipelines.common.errors import InputError
from data_pipelines.common.types import ArrayMapping, PathLike
from vidjax.inference.view_protocol import CENTER_CROP
from vidjax.models.visil import WHITENING_EPSILON, get_comparator_shapes
from vidjax.numerics.types import Params
from vidjax.numerics.whitening import Whitening
from vidjax.pretrained.converters.torch import from_torch
from vidjax.pretrained.state_dict import read_weights
from vidjax.visil.model import SimilarityModel, make_similarity_spec
from vidjax.visil.region_extractor import ExtractorSpec

_ATTENTION_KEY = "attention.context_vector.weight"
_COMPARATOR_PREFIX = "video_comperator."  # Misspelled in the official files.
_FEATURE_DIM = 3840


def import_visil(
    head: PathLike,
    whitening: PathLike,
    symmetric: bool | None = None,
    weights: PathLike | None = None,
) -> SimilarityModel:
    """Loads the official ViSiL model, which sees each frame's center crop, as published.

    To cover the whole frame, call the model's `with_view("whole_frame")`.

    Args:
        head: The path of visil.pth or visil_symmetric.pth.
        whitening: The path of pca_resnet50_vcdb_1M.pth.
        symmetric: Whether the head was trained with the symmetric Chamfer similarity. The file does
            not record this, so the default is True if its name contains "symmetric".
        weights: A local file of ResNet-50 weights, to use instead of downloading them.

    Raises:
        InputError: If either file does not have the official structure.
    """
    try:
        params = convert_official_head(read_weights(head))
    except InputError:
        raise
    except (KeyError, ValueError) as error:
        raise InputError(f"{head} is not an official ViSiL head: {error}.") from None
    projection = _read_whitening(whitening, len(params["attention"]))
    if symmetric is None:
        symmetric = "symmetric" in os.path.basename(head).lower()
    spec = make_similarity_spec(
        ExtractorSpec(view=CENTER_CROP), symmetric, is_trained=True, uses_library_whitening=False
    )
    return SimilarityModel(spec, params, {"whitening": projection}, weights=weights)


def convert_official_head(arrays: ArrayMapping) -> Params:
    """Converts a PyTorch state dict to the float32 parameters "attention" and "comparator".

    Args:
        arrays: The state dict of a ViSiL head, or of a full model.

    Raises:
        ValueError: If the head uses an unsupported type of attention.
    """
    arrays = {name.removeprefix("visil_head."): array for name, array in arrays.items()}
    if _ATTENTION_KEY not in arrays or "attention.transform.weight" in arrays:
        raise ValueError("its attention is not a single context vector")
    comparator_arrays = {
        name.removeprefix(_COMPARATOR_PREFIX): array
        for name, array in arrays.items()
        if _COMPARATOR_PREFIX in name
    }
    comparator = from_torch(comparator_arrays, {"params": get_comparator_shapes()})["params"]
    params = {"attention": arrays[_ATTENTION_KEY].ravel(), "comparator": comparator}
    return jax.tree.map(lambda x: x.astype(np.float32), params)


def _read_whitening(path: PathLike, output_dim: int) -> ArrayMapping:
    """Returns the "mean" and "projection" of the `output_dim` components of largest variance."""
    arrays = read_weights(path)
    mean, variances, components = (arrays.get(name, np.empty(0)) for name in ("mean", "d", "V"))
    if (
        mean.size != _FEATURE_DIM
        or components.shape != (_FEATURE_DIM, variances.size)
        or variances.size < output_dim
    ):
        raise InputError(
            f"{path} is not an official ViSiL whitening: expected the arrays 'mean', 'd' and 'V' "
            f"for {_FEATURE_DIM} channels."
        )
    indices = np.argsort(-variances.ravel(), kind="stable")[:output_dim]
    whitening = Whitening(mean.ravel(), components[:, indices], variances.ravel()[indices])
    return whitening.to_projection(WHITENING_EPSILON)
