"""Writes shards directly with protobuf, so that reader tests do not depend on the writer."""

import numpy as np

import vidjax
from data_pipelines.preparation.manifest import make_origin
from data_pipelines.records import protos
from data_pipelines.youtube8m.dataset import ShardOptions, open_feature_dataset
from data_pipelines.youtube8m.shard_collection import RecordRequirements
from tests.helpers.videos import write_records as write

QUICK_OVERRIDES = {"steps": 80, "batch_size": 32, "eval.every": 0, "report": False}


def make_record(video_id, labels, rgb, audio=None, year=2018, ratings=()):
    """Serializes a frame-level record from codes [T, D], or a video-level one from floats [D]."""
    example = protos.parse_sequence_example()
    context = example.context.feature
    features_by_key = {"inc3" if year == 2016 else "rgb": rgb, "audio": audio}
    for key, values in features_by_key.items():
        if values is not None and values.ndim == 1:
            context[f"mean_{key}"].float_list.value.extend(values)
        elif values is not None:
            frames = example.feature_lists.feature_list[key].feature
            for row in values:
                frames.add().bytes_list.value.append(row.tobytes())
    context["id" if year == 2018 else "video_id"].bytes_list.value.append(video_id.encode())
    if labels is not None:
        context["labels"].int64_list.value.extend(labels)
    for start, label, score in ratings:
        context["segment_start_times"].int64_list.value.append(start)
        context["segment_labels"].int64_list.value.append(label)
        context["segment_scores"].float_list.value.append(score)
    return example.SerializeToString()


def write_video_level_shard(path, video_count, year=2018, has_labels=True, has_audio=True):
    """Writes `video_count` videos. Video n has label n % 5, RGB values n and audio values -n."""
    records = (
        make_record(
            f"{path.stem}-{index}",
            labels=[index % 5] if has_labels else None,
            rgb=np.full(4, index, float),
            audio=np.full(2, -index, float) if has_audio else None,
            year=year,
        )
        for index in range(video_count)
    )
    return write(path, records)


def make_random_codes(frame_count, feature_dim, seed=0):
    """Returns uint8 codes of shape [frame_count, feature_dim]."""
    return np.random.default_rng(seed).integers(0, 256, (frame_count, feature_dim), np.uint8)


def open_shard_dataset(path, frames=False, audio=True, segments=False, subset=None, **options):
    """Opens the shards at `path` as a dataset. `options` are the fields of `ShardOptions`."""
    origin = make_origin(path, None, 25, subset)
    return open_feature_dataset(
        origin, RecordRequirements(frames, audio), ShardOptions(**options), segments
    )


def make_quick_config(recipe, **overrides):
    """Loads `recipe` for a short run. In `overrides`, a double underscore stands for a dot."""
    config = vidjax.load_config(recipe)
    for key, value in (QUICK_OVERRIDES | overrides).items():
        config[key.replace("__", ".")] = value
    return config
