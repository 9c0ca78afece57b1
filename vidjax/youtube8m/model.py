"""Inference with a trained YouTube-8M model, on feature shards or, given its PCA, on raw video."""

import contextlib
import functools
import itertools
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import make_progress_bar
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.common.types import Arrays, PathLike
from data_pipelines.datasets.inference_inputs import (
    Videos,
    find_inputs,
    list_damaged_videos,
    report_skipped_videos,
    skip_unreadable_video,
    to_video_list,
)
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.discovery.discover import find_files
from data_pipelines.metadata import SkippedVideo
from data_pipelines.records import tfrecord
from data_pipelines.records.detection import contains_features
from data_pipelines.storage.paths import to_absolute_path
from data_pipelines.youtube8m.record_table import RecordTable
from data_pipelines.youtube8m.schema import OFFICIAL_FEATURE_SPACE, encode_record
from data_pipelines.youtube8m.shard_collection import RecordRequirements, open_records
from data_pipelines.youtube8m.shard_discovery import find_shards
from data_pipelines.youtube8m.shard_index import build_shard_index
from data_pipelines.youtube8m.source import FeatureSource
from vidjax import distributed
from vidjax.distributed import devices
from vidjax.inference.batching import map_examples
from vidjax.inference.predictions import (
    Embeddings,
    check_prediction_options,
    get_ensemble_classes,
    get_top_labels,
    make_embeddings,
    mark_damaged,
)
from vidjax.models import FeatureNetwork, ModelSpec
from vidjax.models.backbones.inception import INCEPTION_INPUT_SIZE
from vidjax.models.youtube8m.network import get_feature_spec
from vidjax.numerics.types import Batch, ModelState, Params
from vidjax.runtime import backend
from vidjax.youtube8m.batches import (
    apply_network,
    check_feature_space,
    get_examples_per_device,
    get_record_requirements,
    make_feature_sampler,
)
from vidjax.youtube8m.feature_extractor import FeatureExtractor, compute_codes

_RECORDS_PER_BLOCK = 256
"""The unit of work that is distributed across processes."""


class ReadErrors(NamedTuple):
    """The raw videos that were not read completely, each with the reason.

    Attributes:
        skipped: The files that have no features.
        damaged: The videos that were only partly decoded.
    """

    skipped: list[SkippedVideo]
    damaged: list[SkippedVideo]


class ReadOptions(NamedTuple):
    """Options for decoding raw videos. They do not apply to shards.

    Attributes:
        fps: The frame rate of inputs without timestamps, such as arrays.
        skip_explicit: If True, skips an unreadable video even if it was listed explicitly.
    """

    fps: float | None = None
    skip_explicit: bool = False


class FeatureModel:
    """A trained YouTube-8M classifier, with the same inference methods as `Model`.

    The methods accept feature shards, as files, directories or globs. A model that was trained on
    the output of `extract` also accepts raw videos and arrays of frames.

    Attributes:
        spec: The model's spec.
        params: The network's parameters.
        state: The network's non-trainable state.
        features: The spec of the input features.
        pca: The PCA that produced the training features, or an empty dict.
        network: The Flax module.
    """

    def __init__(
        self,
        spec: ModelSpec,
        params: Params,
        state: ModelState,
        pca: Arrays,
        precision: str = "auto",
        weights: PathLike | None = None,
    ) -> None:
        """Initializes the model. Use `vidjax.load` to load one from a run.

        Args:
            spec: The model's spec.
            params: The network's parameters.
            state: The network's non-trainable state.
            pca: The PCA that produced the training features, or an empty dict.
            precision: The compute precision, as in `config.precision`.
            weights: The path of the Inception weights for raw video, if they have moved.
        """
        self.spec = spec
        self.params = params
        self.state = state
        self.features = get_feature_spec(spec)
        self.pca = pca
        self.network = FeatureNetwork(spec, backend.get_compute_dtype(precision))
        self._inception_weights = weights
        self._compute_output = jax.jit(
            functools.partial(_compute_output, self.network),
            out_shardings=devices.get_replicated_sharding(),
            static_argnums=0,
        )

    def embed(self, videos: Videos, fps: float | None = None) -> np.ndarray:
        """Returns the input of the class head for each video, as float32 of shape [N, E].

        Args:
            videos: Feature shards, or raw videos.
            fps: The frame rate of inputs without timestamps, such as arrays.
        """
        return self.embed_with_ids(videos, fps, skip_explicit=False).embeddings

    def embed_with_ids(
        self, videos: Videos, fps: float | None = None, skip_explicit: bool = True
    ) -> Embeddings:
        """Returns the video ids, their embeddings of shape [N, E], and the skipped videos.

        Args:
            videos: Feature shards, or raw videos.
            fps: The frame rate of inputs without timestamps, such as arrays.
            skip_explicit: If True, skips an unreadable video even if it was listed explicitly.
        """
        options = ReadOptions(fps, skip_explicit)
        with open_feature_source([self], videos, options) as (source, (skipped, damaged)):
            block_starts = range(_RECORDS_PER_BLOCK, len(source), _RECORDS_PER_BLOCK)
            blocks = np.split(np.arange(len(source)), block_starts)
            embed_blocks = functools.partial(self._embed_blocks, source)
            embeddings: list[Any] = [*distributed.map_across_processes(embed_blocks, blocks)]
            return make_embeddings(source.get_ids(), np.concatenate(embeddings), skipped, damaged)

    def _embed_blocks(
        self, source: FeatureSource, blocks: Sequence[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Returns an iterator of the embeddings of each block of example indices."""
        batches = self.iter_outputs("embedding", source.take(np.concatenate(blocks)))
        embeddings = itertools.chain.from_iterable(batches)
        return (np.array([*itertools.islice(embeddings, len(block))]) for block in blocks)

    def predict(
        self,
        videos: Videos,
        fps: float | None = None,
        top: int = 5,
        window: float | None = None,
        stride: float | None = None,
    ) -> list[dict[str, Any]]:
        """Predicts the most probable labels of each video, or of each sliding window.

        Args:
            videos: Feature shards, or raw videos.
            fps: The frame rate of inputs without timestamps, such as arrays.
            top: The number of labels per prediction.
            window: The window length, a whole number of seconds. If None, predicts per video.
            stride: The whole number of seconds between window starts. Defaults to `window`.

        Returns:
            A dict per prediction with "video" and "labels", and "start" and "end" for a window.
        """
        return predict_from_features(
            [self], videos, fps=fps, top=top, window=window, stride=stride, skip_explicit=False
        )

    def iter_outputs(
        self, name: str, source: FeatureSource, examples_per_device: int = 0
    ) -> Iterator[np.ndarray]:
        """Returns an iterator of batches of one network output, each of shape [B, ...].

        Args:
            name: An output of `FeatureNetwork`, such as "probabilities" or "embedding".
            source: The examples.
            examples_per_device: The per-device batch size, which is rounded up to a power of 2.
                If 0, the backend's default is used.
        """
        examples_per_device = examples_per_device or get_examples_per_device(self.features)
        examples_per_device = 2 ** math.ceil(math.log2(min(examples_per_device, len(source))))
        batch_size = examples_per_device * jax.local_device_count()
        compute_output = functools.partial(self._compute_output, name, self.params, self.state)
        sampler = make_feature_sampler(self.features)
        return map_examples(compute_output, source, sampler, range(len(source)), batch_size)

    @functools.cached_property
    def extractor(self) -> FeatureExtractor:
        """The feature extractor for raw video, which is loaded on first use."""
        return FeatureExtractor(self._inception_weights, self.pca)


def predict_from_features(
    models: Sequence[FeatureModel],
    videos: Videos,
    *,
    fps: float | None,
    top: int,
    window: float | None,
    stride: float | None,
    skip_explicit: bool,
) -> list[dict[str, Any]]:
    """Returns predictions as `FeatureModel.predict` does, from an ensemble's mean probabilities.

    Args:
        models: Models with the same classes and feature space.
        videos: Feature shards, or raw videos.
        fps: The frame rate of inputs without timestamps, such as arrays.
        top: The number of labels per prediction.
        window: The window length, a whole number of seconds. If None, predicts per video.
        stride: The whole number of seconds between window starts. If None, equals `window`.
        skip_explicit: If True, skips an unreadable video even if it was listed explicitly.
    """
    classes = get_ensemble_classes([model.spec for model in models])
    check_prediction_options(top, window, stride)
    if window is not None and (window % 1 or (stride or 0) % 1):
        raise InputError(
            f"{format_parameter('window')} and {format_parameter('stride')} must be whole seconds, "
            f"since the features have one frame per second. Got {window} and {stride or window}."
        )
    options = ReadOptions(fps, skip_explicit)
    requires_frames = window is not None
    with open_feature_source(models, videos, options, requires_frames=requires_frames) as (
        source,
        read_errors,
    ):
        if window:
            source = source.to_windows(int(window), int(stride or window))
        predictions: list[dict[str, Any]] = [{"video": video_id} for video_id in source.get_ids()]
        all_scores = itertools.chain.from_iterable(iter_mean_probabilities(models, source))
        for prediction, start, length, scores in zip(
            predictions, source.starts, source.lengths, all_scores, strict=True
        ):
            if window:
                prediction |= {"start": float(start), "end": float(start + length)}
            prediction["labels"] = get_top_labels(scores, classes, top)
        return mark_damaged(predictions, read_errors.damaged)


def iter_mean_probabilities(
    models: Sequence[FeatureModel], source: FeatureSource
) -> Iterator[np.ndarray]:
    """Yields batches of class probabilities of shape [B, C], averaged over `models`.

    Args:
        models: Models with the same classes.
        source: The examples.
    """
    examples_per_device = min(get_examples_per_device(model.features) for model in models)
    streams = [model.iter_outputs("probabilities", source, examples_per_device) for model in models]
    with make_progress_bar("Predicting", len(source), "example", delay=1) as progress:
        for batches in zip(*streams, strict=True):
            yield np.mean(batches, axis=0)
            progress.update(len(batches[0]))


@contextlib.contextmanager
def open_feature_source(
    models: Sequence[FeatureModel],
    videos: Videos,
    options: ReadOptions,
    requires_frames: bool = False,
) -> Iterator[tuple[FeatureSource, ReadErrors]]:
    """Opens shards, or extracts raw videos into a temporary shard.

    Args:
        models: The models that will read the source.
        videos: Either only feature shards, or only raw videos.
        options: Options for decoding raw videos.
        requires_frames: If True, requires frame-level records even if no model does.

    Yields:
        The source, which is valid until the context exits, and the skipped and the damaged videos.

    Raises:
        InputError: If `videos` mixes shards and raw videos, or does not match a model's features.
    """
    inputs = to_video_list(videos)
    shards_by_input = [
        find_shards(item) if isinstance(item, str | os.PathLike) else [] for item in inputs
    ]
    is_shard_input = [
        contains_features(shards) and not _contains_videos(item)
        for item, shards in zip(inputs, shards_by_input, strict=True)
    ]
    if any(is_shard_input) and not all(is_shard_input):
        raise InputError(
            f"{inputs[is_shard_input.index(False)]} contains no shards, but other inputs do."
        )
    with tempfile.TemporaryDirectory(prefix="vidjax-") as temporary_directory:
        read_errors = ReadErrors([], [])
        if any(is_shard_input):
            requirements = _merge_requirements(models, requires_frames)
            source = _open_shard_inputs(inputs, shards_by_input, requirements)
            data_name = source.records.paths[0]
        else:
            shard_path = f"{temporary_directory}/videos.tfrecord"
            source, read_errors = _extract_to_shard(models[0], inputs, options, shard_path)
            data_name = "the first run"
        for model in models:
            check_feature_space(model.features, source.records.schema, "The run", data_name)
        yield source, read_errors


def _merge_requirements(
    models: Sequence[FeatureModel], requires_frames: bool
) -> RecordRequirements:
    requirements = [get_record_requirements(model.features) for model in models]
    return RecordRequirements(
        requires_frames=requires_frames or any(item.requires_frames for item in requirements),
        uses_audio=any(item.uses_audio for item in requirements),
    )


def _open_shard_inputs(
    inputs: Sequence[object],
    shards_by_input: Sequence[Sequence[str]],
    requirements: RecordRequirements,
) -> FeatureSource:
    """Opens the shards of all inputs, and raises InputError if an input contributes none."""
    unique_shards = list(dict.fromkeys(itertools.chain.from_iterable(shards_by_input)))
    source = open_records(unique_shards, requirements).deduplicate()
    opened_shards = set(source.records.paths)
    for item, shards in zip(inputs, shards_by_input, strict=True):
        if opened_shards.isdisjoint(shards):
            raise InputError(
                f"{item} is empty, or its record level differs from the other shards'."
            )
    return source


def _contains_videos(path: PathLike) -> bool:
    """Detects a directory of videos, which may also contain the shards extracted from them."""
    absolute_path = to_absolute_path(path)
    return absolute_path.is_dir() and bool(find_files(str(absolute_path)).videos)


def _extract_to_shard(
    model: FeatureModel, videos: list[Any], options: ReadOptions, shard_path: str
) -> tuple[FeatureSource, ReadErrors]:
    """Writes raw videos to a shard, so that they are processed exactly as in evaluation."""
    if model.features.space == OFFICIAL_FEATURE_SPACE:
        raise InputError(
            "The run was trained on YouTube-8M's released features, which vidjax cannot compute "
            "from raw video: it has other Inception weights and no audio model. Pass shards, or "
            "train on the output of `vidjax extract` for your videos."
        )
    if not model.pca:
        raise InputError(
            "The run has no PCA, since its shards had been moved out of the output directory of "
            f"`extract`. Extract these videos with {format_parameter('pca', 'THAT_DIRECTORY')}, "
            "and pass the resulting shards."
        )
    inputs, skipped_videos = find_inputs(videos, INCEPTION_INPUT_SIZE, options.fps)
    with open(shard_path, "wb") as file:
        for video, features in model.extractor.extract_features(inputs):
            if isinstance(features, UnreadableVideoError):
                skipped_videos.append(skip_unreadable_video(video, features, options.skip_explicit))
                continue
            payload = encode_record(
                video.id,
                labels=[],
                rgb=compute_codes(model.pca, features),
                has_frames=True,
                provenance=(model.features.space, ""),
            )
            tfrecord.write_record(file, payload)
    index = build_shard_index(shard_path)
    report_skipped_videos(skipped_videos, len(index.rows))
    assert index.schema
    records = RecordTable.from_indexes(index.schema, [shard_path], [index])
    return FeatureSource.from_records(records), ReadErrors(
        skipped_videos, list_damaged_videos(inputs)
    )


def _compute_output(
    network: FeatureNetwork, name: str, params: Params, state: ModelState, batch: Batch
) -> jax.Array:
    return apply_network(network, params, state, batch)[name]
