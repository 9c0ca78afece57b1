"""Resolves and classifies local paths, `gs://` paths and TFDS names."""

import functools
import os
import re
from http import HTTPStatus
from typing import Any

from etils import epath
from etils.epath.backend import fsspec_backend

from data_pipelines.common.errors import InputError, TransientError, is_transient_error
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.common.types import PathLike

TFDS_PREFIX = "tfds:"


def to_path_string(path: PathLike) -> str:
    """Returns a path as a string.

    Args:
        path: A string or path object.

    Raises:
        InputError: If `path` has any other type.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(
            f"Expected a path, got {type(path).__name__}. To use a loaded model, an Index or an "
            "Adapter, call its own methods, which also accept arrays."
        )
    return os.fspath(path)


def is_local(path: PathLike) -> bool:
    """Returns whether a path is neither a URL nor a TFDS name.

    Args:
        path: A path, URL or TFDS name.
    """
    return "://" not in to_path_string(path) and not is_tfds_name(path)


def is_tfds_name(path: PathLike) -> bool:
    """Returns whether a path starts with "tfds:".

    Args:
        path: A path, URL or TFDS name.
    """
    return to_path_string(path).startswith(TFDS_PREFIX)


def normalize_data_path(path: PathLike) -> str:
    """Returns a TFDS name unchanged, and anything else as an absolute path.

    Args:
        path: A path, URL or TFDS name.
    """
    return to_path_string(path) if is_tfds_name(path) else str(to_absolute_path(path))


def to_absolute_path(path: PathLike) -> epath.Path:
    """Returns a local path in absolute form with "~" expanded, and a `gs://` path unchanged.

    Args:
        path: A local or `gs://` path.

    Raises:
        InputError: If `path` is of another type, or its bucket is unreachable.
    """
    if is_local(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))
    _check_bucket(get_bucket_url(path))
    return epath.Path(path)


def get_bucket_url(path: PathLike) -> str:
    """Returns the `gs://BUCKET` prefix of a remote path.

    Args:
        path: A `gs://` path.

    Raises:
        InputError: If `path` is a TFDS name or has another URL scheme.
    """
    if is_tfds_name(path):
        raise InputError(
            f"{path} is a TFDS name, and a path is expected here. The {format_parameter('data')} "
            "option of a recipe on video accepts such a name, as do `prepare` and `extract`."
        )
    if not (bucket := re.match(r"gs://[^/]+", os.fspath(path))):
        raise InputError(f"{path} is neither a local path nor a gs:// one. Download it first.")
    return bucket[0]


@functools.cache
def _check_bucket(bucket: str) -> None:
    """Lists one object, since anonymous callers and objects-only roles lack `buckets.get`."""
    try:
        client: Any = fsspec_backend.fs(bucket)
        client.call("GET", "b/{}/o", bucket.removeprefix("gs://"), maxResults=1)
    except Exception as error:  # The storage clients have no common exception class.
        status_code = getattr(error, "code", None)
        if status_code == HTTPStatus.UNAUTHORIZED or str(error).startswith("Forbidden"):
            return  # The caller may still have access to single objects or to a managed folder.
        raise (TransientError if is_transient_error(error) else InputError)(
            f"{bucket} cannot be reached ({type(error).__name__}: {error}). Check its name and "
            "your credentials, which `gcloud auth application-default login` creates."
        ) from error


def remove_extension(name: str) -> str:
    """Returns a name without its file extension.

    Args:
        name: A file name or path. A suffix that starts with a digit, as in "v1.2", is kept.
    """
    return re.sub(r"\.[A-Za-z][A-Za-z0-9]{1,3}$", "", name)
