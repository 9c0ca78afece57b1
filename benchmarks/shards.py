"""Generates YouTube-8M shards whose records have the official sizes."""

from pathlib import Path

import numpy as np

from data_pipelines.records import tfrecord
from data_pipelines.youtube8m.frame_sampling import MAX_FRAME_COUNT
from data_pipelines.youtube8m.schema import CLASS_COUNT_BY_RELEASE, encode_record

_RGB_DIM = 1024
_AUDIO_DIM = 128
_TRAIN_SHARD_COUNT = 32


def write_shards(directory: Path, count: int, has_frames: bool) -> list[str]:
    """Writes `count` training videos and one validation shard, and returns the training shards."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    shards = [directory / f"train{index:04d}.tfrecord" for index in range(_TRAIN_SHARD_COUNT)]
    frame_pool = rng.integers(0, 256, (2 * MAX_FRAME_COUNT, _RGB_DIM + _AUDIO_DIM), np.uint8)
    for shard in [*shards, directory / "validate0000.tfrecord"]:
        with shard.open("wb") as file:
            for index in range(count // len(shards)):
                frame_count = rng.integers(120, MAX_FRAME_COUNT + 1) if has_frames else 2
                frames = frame_pool[rng.integers(len(frame_pool), size=frame_count)]
                labels = sorted(rng.choice(CLASS_COUNT_BY_RELEASE[2018], 3, replace=False).tolist())
                features = np.split(frames, [_RGB_DIM], axis=1)
                record = encode_record(
                    f"{shard.stem}-{index}", labels, *features, has_frames=has_frames
                )
                tfrecord.write_record(file, record)
    return list(map(str, shards))
