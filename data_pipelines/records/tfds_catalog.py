"""Resolves `tfds:NAME[/CONFIG][:VERSION]` to a directory, and builds the dataset if necessary.

Finding a prepared dataset imports neither TFDS nor its builder, which may require TensorFlow.
"""

import contextlib
import fnmatch
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from natsort import natsorted

from data_pipelines.common.cluster import get_cluster
from data_pipelines.common.errors import (
    InputError,
    TransientError,
    format_suggestion,
    format_truncated_list,
)
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.records.readers import TFDS_INFO_NAME
from data_pipelines.storage import filesystem, serialization
from data_pipelines.storage.paths import TFDS_PREFIX, is_tfds_name, to_absolute_path

_NAME_PATTERN = re.compile(
    rf"{TFDS_PREFIX}(\w+)(?:/(\w[\w.+-]*))?(?::((?:\d+|\*)(?:\.(?:\d+|\*)){{2}}))?"
)
_VERSION_PATTERN = re.compile(r"\d+\.\d+\.\d+")


class _DatasetRequest(NamedTuple):
    text: str
    name: str
    config: str | None
    version: str | None
    split: int | None


def resolve_data_path(path: str, split: int | None) -> str:
    """Returns the directory of a TFDS name, and any other path unchanged.

    Args:
        path: A TFDS name or a path. A dataset that is not prepared yet is built.
        split: The official split number, which selects a config if the name has none.
    """
    if not is_tfds_name(path):
        return path
    request = _parse_request(path, split)
    cluster = get_cluster()
    directory = _find_prepared_directory(request)
    if all(cluster.gather(directory is not None)) and directory:
        return directory
    with cluster.run_leader_first(to_absolute_path(_get_default_data_directory())):
        return _find_prepared_directory(request) or _build_dataset(request)


def check_tfds_name(text: str) -> None:
    """Raises InputError unless the dataset is prepared or has a builder. Builds nothing.

    Args:
        text: A name of the form `tfds:NAME[/CONFIG][:VERSION]`.
    """
    request = _parse_request(text, None)
    if not _get_prepared_directories(request.name):
        with _import_tfds(request) as tfds:
            _get_builder_class(tfds, request)


def select_split_configs(configs: Iterable[str], split: int) -> list[str]:
    """Returns the configs that represent an official split, such as ucf101_2 for split 2.

    Args:
        configs: Config names, or paths that end in them.
        split: The official split number.
    """
    return [config for config in configs if re.search(rf"[a-z]\d*_{split}(_\d+)?$", config)]


def _parse_request(text: str, split: int | None) -> _DatasetRequest:
    if not (match := _NAME_PATTERN.fullmatch(text)):
        raise InputError(
            f"Invalid TFDS name '{text}'. Expected tfds:NAME[/CONFIG][:VERSION], such as "
            "tfds:ucf101/ucf101_1:2.0.0."
        )
    return _DatasetRequest(
        text=text,
        name=match[1],
        config=match[2],
        version=match[3],
        split=None if split == 1 else split,
    )


def _get_default_data_directory() -> str:
    return str(to_absolute_path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"))


def _list_dataset_directories(name: str) -> list[str]:
    """Lists the dataset's directory under each root, including those from `add_data_dir`."""
    roots = [_get_default_data_directory()]
    if tfds := sys.modules.get("tensorflow_datasets"):
        data_directories = tfds.core.utils.file_utils.list_data_dirs()
        roots += (str(to_absolute_path(directory)) for directory in data_directories)
    return [os.path.join(root, name) for root in dict.fromkeys(roots)]


def _get_prepared_directories(name: str) -> dict[tuple[str | None, str], str]:
    """Returns the directory of each prepared config and version."""
    directories: dict[tuple[str | None, str], str] = {}
    for root in _list_dataset_directories(name):
        filesystem.invalidate_listings(root)
        for config in None, *_list_children(root):
            parent = os.path.join(root, config) if config else root
            for version in filter(_VERSION_PATTERN.fullmatch, _list_children(parent)):
                if filesystem.is_file(os.path.join(parent, version, TFDS_INFO_NAME)):
                    directories.setdefault((config, version), os.path.join(parent, version))
    return directories


def _list_children(directory: str) -> list[str]:
    return filesystem.list_names(directory) if filesystem.is_dir(directory) else []


def _find_prepared_directory(request: _DatasetRequest) -> str | None:
    """Returns the directory of the latest prepared version that matches `request`."""
    directories = _get_prepared_directories(request.name)
    config = request.config
    if not config and request.split:
        matches = select_split_configs({name for name, _ in directories if name}, request.split)
        if len(matches) != 1:
            return None
        config = matches[0]
    config = config or _read_default_config(request.name)
    versions = [version for other_config, version in directories if other_config == config]
    versions = natsorted(fnmatch.filter(versions, request.version or "*"))
    return directories[config, versions[-1]] if versions else None


def _read_default_config(name: str) -> str | None:
    for root in _list_dataset_directories(name):
        if filesystem.is_file(path := os.path.join(root, ".config", "metadata.json")):
            metadata = serialization.read_json(path)
            return metadata.get("default_config_name") if isinstance(metadata, dict) else None
    return None


def _build_dataset(request: _DatasetRequest) -> str:
    data_directory = _get_default_data_directory()
    with _import_tfds(request) as tfds:
        builder_class = _get_builder_class(tfds, request)
        builder = builder_class(
            data_dir=data_directory,
            config=_choose_config(builder_class, request),
            version=request.version,
        )
        # TFDS writes its default format, TFRecord, with TensorFlow.
        has_tensorflow = importlib.util.find_spec("tensorflow") is not None
        log.info("Building %s in %s.", request.text, data_directory)
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False),
            file_format=None if has_tensorflow or builder.is_prepared() else "array_record",
        )
        return str(to_absolute_path(builder.data_path))


def _get_builder_class(tfds: Any, request: _DatasetRequest) -> Any:
    importlib.import_module("tensorflow_datasets.video")  # Importing registers these builders.
    try:
        return tfds.builder_cls(request.name)
    except tfds.core.DatasetNotFoundError:
        hint = format_suggestion(request.name, tfds.list_builders(with_community_datasets=False))
        raise InputError(
            f"{request.text} is not prepared in {_get_default_data_directory()}, and TFDS has no "
            f"builder named '{request.name}'.{_format_versions(request) or hint} TFDS_DATA_DIR "
            "sets the data directory."
        ) from None


def _choose_config(builder_class: Any, request: _DatasetRequest) -> str | None:
    if request.config or not request.split:
        return request.config
    configs = [config.name for config in builder_class.BUILDER_CONFIGS]
    if len(matches := select_split_configs(configs, request.split)) != 1:
        raise InputError(
            f"{request.text} has no single config for split {request.split}. Use "
            f"tfds:{request.name}/CONFIG without {format_parameter('split')}. Configs: "
            f"{format_truncated_list(configs, 8) or 'none'}."
        )
    return matches[0]


@contextlib.contextmanager
def _import_tfds(request: _DatasetRequest) -> Iterator[Any]:
    """Yields TFDS, with its online community index disabled, and translates its errors."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for results.
            import tensorflow_datasets as tfds

            visibility = tfds.core.visibility
            with visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]):
                yield tfds
    except InputError:
        raise
    except Exception as error:  # A builder is arbitrary code.
        raise _translate_error(error, request) from error


def _translate_error(error: Exception, request: _DatasetRequest) -> InputError:
    import requests

    cause: BaseException | None = error
    while cause and not (isinstance(cause, ModuleNotFoundError) and cause.name):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ModuleNotFoundError):
        module = str(cause.name).partition(".")[0]
        requirement = {
            "tensorflow": "TensorFlow. Install the extra: pip install '.[tensorflow]'",
            "apache_beam": "Apache Beam. Install the extra: pip install '.[beam]'",
        }.get(module, f"the module '{module}'. Install it with pip")
        return InputError(
            f"{request.text} is not prepared in {_get_default_data_directory()}, and building it "
            f"needs {requirement}.{_format_versions(request)}"
        )
    is_transient = isinstance(error, ConnectionError | requests.ConnectionError | requests.Timeout)
    return (TransientError if is_transient else InputError)(
        f"TFDS cannot build {request.text}: {type(error).__name__}: {error}"
    )


def _format_versions(request: _DatasetRequest) -> str:
    names = [
        "/".join(filter(None, [f"tfds:{request.name}", config])) + f":{version}"
        for config, version in _get_prepared_directories(request.name)
    ]
    return f" Already prepared: {format_truncated_list(sorted(names), 6)}." if names else ""
