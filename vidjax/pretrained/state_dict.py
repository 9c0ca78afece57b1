"""Reads named arrays from other frameworks' weight files, without executing code in them."""

import argparse
import os
import pickle
import warnings
from collections.abc import Mapping

import ml_dtypes  # noqa: F401  Registers bfloat16, which many weight files use, with NumPy.
from etils import epath
from safetensors import safe_open

from data_pipelines.common.errors import InputError, make_not_found_error
from data_pipelines.common.types import Arrays, PathLike
from data_pipelines.storage import serialization
from data_pipelines.storage.paths import to_absolute_path

WEIGHT_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".tar")
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")
"""The keys under which training checkpoints commonly nest the state dict."""
_MAX_CAUSE_LENGTH = 120


def read_weights(path: PathLike) -> Arrays:
    """Reads the arrays of a weights file.

    Args:
        path: A safetensors file, an .npz file or a PyTorch checkpoint, which requires PyTorch.

    Raises:
        InputError: If the file is missing, is corrupt or contains objects other than weights, or
            if it requires PyTorch and that is unavailable.
    """
    absolute_path = to_absolute_path(path)
    if not absolute_path.is_file():
        raise make_not_found_error("weights file", path)
    readers = {".safetensors": _read_safetensors, ".npz": serialization.read_arrays}
    try:
        # For an empty file, PyTorch would raise the same error as for one that contains code.
        if not absolute_path.stat().length:
            raise ValueError("it is empty")
        return readers.get(absolute_path.suffix.lower(), _read_torch_checkpoint)(absolute_path)
    except InputError:
        raise
    except Exception as error:  # The three libraries raise many exception types.
        cause = str(error).partition("\n")[0][:_MAX_CAUSE_LENGTH] or type(error).__name__
        raise InputError(f"{path} is corrupt, or is not a weights file ({cause}).") from None


def read_metadata(path: epath.Path) -> dict[str, str]:
    """Returns the metadata in a safetensors header, or an empty dict for other formats.

    Args:
        path: A weights file.
    """
    if path.suffix.lower() != ".safetensors":
        return {}
    with safe_open(path, "numpy") as file:
        return file.metadata() or {}


def _read_safetensors(path: epath.Path) -> Arrays:
    with safe_open(path, "numpy") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _read_torch_checkpoint(path: epath.Path) -> Arrays:
    install_message = (
        f"Reading {path} requires PyTorch 2.6 or later: pip install 'torch>=2.6'. Or convert the "
        "file to safetensors on a machine with PyTorch."
    )
    try:
        import torch
    except ImportError:
        raise InputError(install_message) from None
    if torch.__version__ < "2.6":  # Earlier versions can execute code despite `weights_only`.
        raise InputError(install_message)
    try:
        # torchvision's training script saves its arguments, which are plain data, with the weights.
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            checkpoint = torch.load(os.fspath(path), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} contains objects other than weights, or is corrupt. Loading it could execute "
            "code, so it was rejected. Save only the weights, with "
            "torch.save(model.state_dict(), FILE)."
        ) from None
    if not isinstance(checkpoint, Mapping):
        raise ValueError("its arrays have no names")
    for key in _STATE_DICT_KEYS:
        if isinstance(checkpoint.get(key), Mapping):
            checkpoint = checkpoint[key]
    return {
        str(name): value.detach().float().numpy()
        for name, value in checkpoint.items()
        if torch.is_tensor(value)
    }
