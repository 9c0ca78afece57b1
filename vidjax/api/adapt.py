"""Implements `vidjax.adapt`."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_config_key, format_parameter
from data_pipelines.common.types import PathLike
from data_pipelines.datasets.dataset import Dataset, open_collection
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.metadata import TEST, VALIDATION
from data_pipelines.preparation import manifest
from data_pipelines.storage import cache
from data_pipelines.storage.paths import to_absolute_path
from data_pipelines.storage.serialization import encode_record
from vidjax import distributed
from vidjax.adaptation.adapter import Adapter, load_classifier
from vidjax.adaptation.config import (
    METHOD_OVERRIDES,
    get_method_name,
    list_corruptions,
    make_adaptation_config,
)
from vidjax.adaptation.output_directory import AdaptationDirectory
from vidjax.adaptation.report import write_adaptation_outputs, write_adaptation_report
from vidjax.adaptation.runner import read_corrupted_clip, run_stream, summarize_streams
from vidjax.adaptation.state_file import check_adapter_file
from vidjax.adaptation.stream import CORRUPTION_SHORT_SIDE
from vidjax.evaluation.labels import has_known_labels
from vidjax.inference import Model
from vidjax.inference.video_forward import get_input_spec
from vidjax.reporting.html import check_report_path
from vidjax.runs.run_directory import RunDirectory, RunRecord

_FINGERPRINT_LENGTH = 6


def adapt(
    run: PathLike,
    data: PathLike | None = None,
    corruption: str | None = None,
    method: str = "vitta",
    settings: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    split: int | None = None,
    fps: float | None = None,
    subset: PathLike | None = None,
    save: PathLike | None = None,
    restore: PathLike | None = None,
    report: PathLike | None = None,
    video_feature: str | None = None,
) -> dict[str, Any]:
    """Adapts a classifier to a stream of videos at test time, without labels.

    The stream is the test split of `data`, or else its validation split, or else all of it. Videos
    whose labels the run trained on are excluded. The run directory is never modified.

    Args:
        run: The run directory of a video classifier.
        data: The videos, raw or prepared. If None, uses the run's own data.
        corruption: The corruption to apply, such as "gauss" or "random". With a comma-separated
            list or "all", each corruption is a separate stream. If None, videos are unmodified.
        method: The adaptation method: "vitta", "official", "official_swin", "norm", "tent", "dua",
            "shot" or "t3a". A comma-separated list, or "all", compares several.
        settings: Adaptation config overrides by dotted key, such as `{"stream.severity": 3}`.
        out: The output directory for the per-video predictions and a plot. If None, uses
            `runs/RUN-adapted-HASH`.
        split: The number of the official split. If None, uses the run's value on its own data, and
            otherwise 1.
        fps: The frame rate, in frames per second, of inputs without timestamps. If None, uses the
            run's value.
        subset: A file with the ids of the videos to keep. If None, uses the run's value on its own
            data, and otherwise all videos.
        save: An .npz file to write the adapter's final state to. Requires one method and one
            stream.
        restore: A file from `save` to resume adaptation from. Requires one method and one stream.
        report: An .html file to write, with the metrics and sample videos.
        video_feature: The video feature to read from a TFDS dataset that has several.

    Returns:
        Metrics by name, averaged over the streams. With labels, "top_1" is the accuracy of the
        first method, "top_1_METHOD" that of each other method, and "top_1_unadapted" that of the
        source model. With several streams, "per_corruption" lists the metrics of each.
        "damaged" counts the truncated or corrupt videos, whose readable frames were used.

    Raises:
        InputError: If an argument is invalid, or an output path is inside the run directory.
    """
    if distributed.get_process_count() == 1:
        # With several hosts, `publish_host_usage` is a collective that all would have to call.
        distributed.publish_host_usage()
    report_path = None if report is None else check_report_path(report)
    overrides: dict[str, Any] = {"stream.corruption": corruption} if corruption else {}
    overrides.update(settings or {})
    run_directory = RunDirectory.open(run)
    model = load_classifier(run_directory.path)
    record = run_directory.read_record()
    configs = [make_adaptation_config(name, overrides) for name in _parse_methods(method, model)]
    primary_config = configs[0]
    corruptions = list_corruptions(primary_config)
    if (save or restore) and (len(configs) > 1 or len(corruptions) > 1):
        raise InputError(
            f"{format_parameter('save')} and {format_parameter('restore')} require one method and "
            f"one stream, got {len(configs)} and {len(corruptions)}."
        )
    adapters = [Adapter(model, config) for config in configs]
    origin = get_stream_origin(
        record, data, split=split, fps=fps, subset=subset, video_feature=video_feature
    )
    flat_configs = [config.to_flat_dict() for config in configs]
    identity = [str(run_directory.path), encode_record(origin), flat_configs]
    fingerprint = cache.compute_fingerprint([identity, str(restore)])[:_FINGERPRINT_LENGTH]
    default_output = f"runs/{run_directory.path.name}-adapted-{fingerprint}"
    output_directory = AdaptationDirectory(to_absolute_path(out or default_output))
    output_paths = [output_directory.path, save and check_adapter_file(save), report_path]
    for path in filter(None, output_paths):
        if epath.Path(os.path.realpath(path)).is_relative_to(os.path.realpath(run_directory.path)):
            raise InputError(
                f"The output path {path} is inside the run directory, which adaptation never "
                "modifies."
            )
    output_directory.check_writable()
    if restore:
        adapters[0].restore(restore)

    short_side = get_input_spec(model.network).short_side
    source = _open_stream_source(record, origin, short_side, is_clean=corruptions == ["none"])
    is_labeled = has_known_labels(Dataset((), source), model.spec.classes)
    if primary_config.stream.order == "class" and not source.has_labels.any():
        raise InputError(
            f"{format_config_key('stream.order', 'class', flag='order')} needs labels. "
            f"Use {format_config_key('stream.order', 'name', flag='order')}, or omit it."
        )
    streams = {}
    for stream_index, corruption_name in enumerate(corruptions):
        if stream_index > 0:
            for adapter in adapters:
                adapter.reset()
        streams[corruption_name] = run_stream(adapters, source, corruption_name, is_labeled)
    results = summarize_streams(streams, [get_method_name(config) for config in configs])
    streamed_ids = {result.video_id for stream in streams.values() for result in stream}
    results["damaged"] = sum(bool(x.decode_error) for x in source.videos if x.id in streamed_ids)
    with output_directory.acquire_lock():
        write_adaptation_outputs(output_directory.path, streams)
        output_directory.write(primary_config, run_directory, origin, results)
    if save:
        adapters[0].save(save)
    log.info("Wrote the per-video predictions and a plot in %s", output_directory.path)
    if report_path:
        read_clip = functools.partial(read_corrupted_clip, adapters[0], source)
        write_adaptation_report(report_path, run_directory.path.name, streams, results, read_clip)
    return results


def get_stream_origin(
    record: RunRecord,
    data: PathLike | None,
    split: int | None,
    fps: float | None,
    subset: PathLike | None,
    video_feature: str | None = None,
) -> manifest.Origin:
    """Returns the origin of a stream's videos, with unset arguments taken from the run.

    Args:
        record: The record of the run to adapt.
        data: The path of the videos, or None for the run's own data.
        split: The number of the official split.
        fps: The frame rate of inputs without timestamps.
        subset: A file with the ids of the videos to keep.
        video_feature: The video feature of a TFDS dataset.
    """
    video_feature = record.data.get_video_feature(data, video_feature)
    data, split, subset = record.data.resolve_data_arguments(data, split, subset)
    fps = fps or record.config["data.fps"]
    return manifest.make_origin(data, split, fps, subset, video_feature)


def _parse_methods(text: str, model: Model) -> list[str]:
    """Parses a comma-separated list of methods. "all" expands to those that apply to `model`."""
    if text.strip().lower() != "all":
        return list(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    has_batch_norm = "backbone" in model.state["batch_stats"]
    excluded = ["official_swin"] if has_batch_norm else ["official", "norm", "tent", "dua"]
    return [name for name in METHOD_OVERRIDES if name not in excluded]


def _open_stream_source(
    record: RunRecord, origin: manifest.Origin, model_short_side: int, is_clean: bool
) -> VideoSource:
    """Opens the videos to stream, without those whose labels the run trained on."""
    short_side = model_short_side if is_clean else max(model_short_side, CORRUPTION_SHORT_SIDE)
    if manifest.is_prepared(data_directory := epath.Path(origin.path)):
        stored_short_side = manifest.read_manifest(data_directory).short_side
        short_side = max(model_short_side, min(short_side, stored_short_side))

    def select_split(videos: Sequence[Any]) -> Sequence[Any]:
        """Returns the split to stream. A corrupted stream is scored, so it prefers labels."""
        splits = [[video for video in videos if video.split == name] for name in (TEST, VALIDATION)]
        preferred_splits = [
            split for split in splits if not is_clean and any(video.labels for video in split)
        ]
        return next(filter(None, [*preferred_splits, *splits]), videos)

    filter_entries = None if short_side == model_short_side else select_split
    collection = open_collection(
        origin,
        short_side,
        filter_entries=filter_entries,
        infer_annotations=record.infers_annotations(origin.path),
    )
    source = VideoSource(collection, select_split(collection.videos), short_side)
    if leaked_ids := set(record.training_digests.find_leaked_ids(source)):
        if len(leaked_ids) == len(source):
            raise InputError(
                f"The run trained on every video of {origin.path}. Pass other videos as "
                f"{format_parameter('data')}."
            )
        log.warning(
            "Excluding %d of the %d videos: the run trained on them.", len(leaked_ids), len(source)
        )
    return source.replace_videos([video for video in source.videos if video.id not in leaked_ids])
