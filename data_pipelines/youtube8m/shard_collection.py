"""Opens several shards as one source, and resolves their classes and feature space."""

import dataclasses
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_config_key, format_parameter
from data_pipelines.datasets.dataset import FeatureInfo
from data_pipelines.storage.paths import is_local, to_absolute_path
from data_pipelines.youtube8m import shard_writer
from data_pipelines.youtube8m.ragged import RaggedArray
from data_pipelines.youtube8m.record_table import RecordTable
from data_pipelines.youtube8m.schema import CLASS_COUNT_BY_RELEASE, OFFICIAL_FEATURE_SPACE, Schema
from data_pipelines.youtube8m.shard_discovery import filter_by_level, select_preferred_level
from data_pipelines.youtube8m.shard_index import load_shard_indexes
from data_pipelines.youtube8m.source import FeatureSource
from data_pipelines.youtube8m.vocabulary import (
    Vocabulary,
    find_vocabulary,
    make_numeric_vocabulary,
    read_vocabulary,
)


class RecordRequirements(NamedTuple):
    """The record contents that a model reads.

    Attributes:
        requires_frames: Whether the records must be frame-level.
        uses_audio: Whether to read audio features, if the records have them.
    """

    requires_frames: bool = False
    uses_audio: bool = True


def open_records(shards: Sequence[str], requirements: RecordRequirements) -> FeatureSource:
    """Opens shards as a source with one example per video, in shard order.

    Args:
        shards: The paths of the shards. If they have both levels, only one level is opened.
        requirements: Selects the level, and whether audio dimensions must match.

    Raises:
        InputError: If the shards are empty, have different schemas or lack required frames.
    """
    _find_manifests(shards)  # Raises if an extraction is incomplete.
    shards = select_preferred_level(shards, requirements.requires_frames)
    # A video-level record has a few kilobytes, so a request per record would be too slow.
    remote_shards = [shard for shard in shards if not is_local(shard)]
    mirrored_paths = filter_by_level(remote_shards, has_frames=False)
    indexes = dict(zip(shards, load_shard_indexes(shards, mirrored_paths), strict=True))
    schemas = {path: index.schema for path, index in indexes.items() if index.schema}
    if not schemas:
        raise InputError(f"{shards[0]} contains no videos, and neither does any other shard.")
    matching_schemas = {
        path: schema
        for path, schema in schemas.items()
        if schema.has_frames == requirements.requires_frames
    }
    if requirements.requires_frames and not matching_schemas:
        raise InputError(
            f"This operation needs frame-level records, but {shards[0]} is video-level. Use the "
            "frame-level shards, or a video-level recipe such as yt8m_moe."
        )
    schemas = matching_schemas or schemas
    records = RecordTable.from_indexes(
        schema=_get_common_schema(schemas, requirements.uses_audio),
        paths=list(schemas),
        indexes=[indexes[path] for path in schemas],
        mirrored_paths=mirrored_paths,
    )
    return FeatureSource.from_records(records)


def load_feature_metadata(
    source: FeatureSource,
    root: str,
    vocabulary_path: str | None = None,
    pca_path: str | None = None,
) -> tuple[tuple[str, ...], FeatureInfo]:
    """Returns the class names and the feature metadata of `source`.

    The classes do not depend on which labels occur in the shards.

    Args:
        source: The opened shards.
        root: The first directory to search for a vocabulary file.
        vocabulary_path: A vocabulary file to use instead of searching for one.
        pca_path: The PCA that produced the features. Defaults to the one that `extract` wrote.

    Raises:
        InputError: If the classes are unknown or inconsistent, or the PCA does not match.
    """
    records = source.records
    schema = records.schema
    manifests = [
        (directory, manifest)
        for directory, manifest in _find_manifests(records.paths)
        if manifest.feature_space == schema.space
    ]
    first_directory, first_manifest = manifests[0] if manifests else (None, None)
    for directory, manifest in manifests:
        if first_manifest and manifest.classes != first_manifest.classes:
            raise InputError(
                f"{first_directory} and {directory} have different class indices. Extract their "
                "videos together, or train on one and run `vidjax evaluate` on the other."
            )

    path = vocabulary_path and str(to_absolute_path(vocabulary_path))
    if not path and first_manifest:
        vocabulary = Vocabulary(tuple(first_manifest.classes))
    elif path := path or find_vocabulary([root, *map(os.path.dirname, records.paths)]):
        vocabulary = read_vocabulary(path, schema.release)
    elif schema.release:
        log.info("Naming classes by index, since no vocabulary.csv was found with the shards.")
        vocabulary = make_numeric_vocabulary(CLASS_COUNT_BY_RELEASE[schema.release])
    else:
        raise InputError(
            f"{records.paths[0]} was moved out of the output directory of `extract`, which names "
            "its classes. Move it back, or pass that directory's vocabulary.csv as "
            f"{format_config_key('shards.vocabulary', flag='vocabulary')}."
        )
    _check_label_range(records, len(vocabulary.names), path or f"the {schema.release} release")

    pca_location = pca_path or first_directory
    pca = shard_writer.read_pca(pca_location) if pca_location else {}
    if pca and str(pca.get("space", OFFICIAL_FEATURE_SPACE)) != schema.space:
        raise InputError(f"{pca_location} is not the PCA that produced {records.paths[0]}.")
    has_release_classes = len(vocabulary.names) == CLASS_COUNT_BY_RELEASE.get(schema.release)
    feature_info = FeatureInfo(
        space=schema.space,
        release=schema.release if has_release_classes else 0,
        rgb=schema.rgb,
        audio=schema.audio,
        categories=vocabulary.categories,
        pca=pca,
    )
    return vocabulary.names, feature_info


def remap_labels(source: FeatureSource, index_map: np.ndarray) -> FeatureSource:
    """Returns a copy of `source` in which class `c` is replaced by `index_map[c]`.

    Args:
        source: The examples to relabel.
        index_map: The new index of each class, of shape [C].
    """

    def remap_classes(labels: RaggedArray) -> RaggedArray:
        return labels._replace(values=index_map[labels.values])

    rejected = None if source.rejected is None else remap_classes(source.rejected)
    return dataclasses.replace(source, labels=remap_classes(source.labels), rejected=rejected)


def check_class_indices(source: FeatureSource, classes: Sequence[str], release: int) -> None:
    """Checks that a model's class indices denote the same classes in `source`.

    Args:
        source: The examples for which a submission will be written.
        classes: The model's class names.
        release: The release year of the model's classes, or 0 for custom classes.

    Raises:
        InputError: If `source` is labeled and uses other class indices.
    """
    schema = source.records.schema
    is_labeled = source.has_labels.any()
    if release and schema.release not in (0, release):
        mismatch = (
            f"The run has the classes of {release}, but the shards are from {schema.release}."
        )
        if is_labeled:
            raise InputError(
                f"{mismatch} Train on them with {format_parameter('init', 'RUN')} first."
            )
        log.warning("%s The submission uses the run's class indices.", mismatch)
    if not is_labeled:
        return
    for directory, manifest in _find_manifests(source.records.paths):
        if manifest.classes != tuple(classes)[: len(manifest.classes)]:
            raise InputError(
                f"The class indices of {directory} differ from the run's, so a submission cannot "
                f"be scored against it. Use `evaluate`, or `predict` without "
                f"{format_parameter('out')}."
            )


def _find_manifests(
    shards: Sequence[str],
) -> list[tuple[epath.Path, shard_writer.ExtractedManifest]]:
    """Returns the output directory and manifest of each extraction that contains `shards`."""
    shard_by_directory = {os.path.dirname(shard): shard for shard in shards}
    return list(filter(None, map(shard_writer.find_manifest, shard_by_directory.values())))


def _get_common_schema(schemas: dict[str, Schema], uses_audio: bool) -> Schema:
    """Returns the schema that all shards share, ignoring audio unless `uses_audio`."""
    path_by_schema = {
        schema if uses_audio else schema._replace(audio=0): path
        for path, schema in reversed(schemas.items())
    }
    if len(path_by_schema) > 1:
        (schema, path), (other_schema, other_path), *_ = path_by_schema.items()
        if schema._replace(audio=0) == other_schema._replace(audio=0):
            remedy = f"Set {format_config_key('input.audio', False)}."
        else:
            remedy = "Select shards with the same schema."
        raise InputError(f"{path} has {schema}, but {other_path} has {other_schema}. {remedy}")
    return next(iter(path_by_schema))


def _check_label_range(records: RecordTable, class_count: int, vocabulary_name: str) -> None:
    rated_classes = records.ratings._replace(values=records.ratings.values[:, 1])
    for labels in records.labels, rated_classes:
        invalid_offsets = np.flatnonzero(labels.values >= class_count)
        if len(invalid_offsets):
            offset = invalid_offsets[0]
            record_index = int(np.searchsorted(labels.starts + labels.counts, offset, side="right"))
            raise InputError(
                f"{records.format_location(record_index)} has the label {labels.values[offset]}, "
                f"but {vocabulary_name} has only {class_count:,} classes. Pass the vocabulary of "
                f"these shards as {format_config_key('shards.vocabulary', flag='vocabulary')}."
            )
