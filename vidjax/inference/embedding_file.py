"""The .npz file of embeddings, with the arrays `videos` and `embeddings`."""

import zipfile
from collections.abc import Callable

import numpy as np
from etils import epath

from data_pipelines.common.errors import TransientError
from data_pipelines.common.types import PathLike
from data_pipelines.storage import atomic, filesystem, outputs
from vidjax.inference.predictions import Embeddings

_ARCHIVE_COMMENT = b"vidjax embeddings"
_MEMBER_NAMES = ["videos.npy", "embeddings.npy"]


def write_embeddings(path: epath.Path, result: Embeddings) -> None:
    """Atomically writes an .npz file, with an archive comment that identifies it.

    Args:
        path: The file to write.
        result: The ids, and the embeddings of shape [N, D].
    """
    with (
        atomic.replace_file(path) as temporary_path,
        temporary_path.open("wb") as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        archive.comment = _ARCHIVE_COMMENT
        for name, array in zip(_MEMBER_NAMES, (result.videos, result.embeddings), strict=True):
            with archive.open(name, "w", force_zip64=True) as member:
                np.save(member, np.asarray(array), allow_pickle=False)


def check_embedding_path(path: PathLike, get_width: Callable[[], int | None]) -> epath.Path:
    """Checks that embeddings may be written to `path`, and returns the absolute path.

    A file without the archive comment, as release 0.1.0 wrote, is replaceable only if it has that
    release's layout and holds vectors of the model's width.

    Args:
        path: The output file.
        get_width: Returns the model's embedding width, or None to accept any width.

    Raises:
        InputError: If the suffix is not .npz, or the file holds anything else.
    """
    return outputs.check_output_file(
        path,
        description="a file of embeddings that vidjax wrote",
        suffixes=[".npz"],
        is_replaceable=lambda existing_path: _is_replaceable(existing_path, get_width),
        parameter_name="out",
    )


def _is_replaceable(path: epath.Path, get_width: Callable[[], int | None]) -> bool:
    if not path.stat().length:
        return True
    try:
        with filesystem.open_file(path) as file, zipfile.ZipFile(file) as archive:
            if archive.namelist() != _MEMBER_NAMES:
                return False
            if archive.comment == _ARCHIVE_COMMENT:
                return True
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                return False
            videos, embeddings = (np.load(archive.open(name)) for name in _MEMBER_NAMES)
    except TransientError:
        raise
    except (zipfile.BadZipFile, EOFError, ValueError):
        return False
    return (
        (videos.dtype.kind, videos.ndim) == ("U", 1)
        and embeddings.dtype == np.float32
        and embeddings.shape[:-1] == videos.shape
        and get_width() in (None, embeddings.shape[1])
    )
