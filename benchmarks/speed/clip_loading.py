"""Compares clips per CPU-second of vidjax's loader and a conventional one, on identical frames.

The conventional loader decodes each clip from the video file, and augments it on the CPU. vidjax
decodes JPEG frames and augments on the device, which the training benchmarks include.
"""

import dataclasses
import functools
import os
import statistics
import time
from collections.abc import Iterator

import cv2
import numpy as np
import simplejpeg

import vidjax
from benchmarks.peers.clips import DECODERS, FrameDecoder, augment_on_cpu, decode_peer_clips
from benchmarks.synthetic_videos import ensure_synthetic_videos
from benchmarks.timing import (
    BenchmarkOptions,
    ComparisonRow,
    MeasureFn,
    compare_with_fastest_peer,
    format_number,
    make_rate_measure,
)
from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.discovery.discover import list_videos
from data_pipelines.loader import Sampler, training_batches
from data_pipelines.sampling.clips import Transform, parse_transform, sample_video_clips

_INPUT_CONFIG = vidjax.base_config().input
_TRANSFORMS_BY_WORKLOAD = {"one clip": ["1x"], "three clips": ["1x", "2x", "rev"]}
_JITTER = 0.2


def measure_rows(options: BenchmarkOptions) -> Iterator[ComparisonRow]:
    """Yields one comparison per dataset and clip count."""
    cv2.setNumThreads(1)
    directories = {
        "generated 320x240 video": str(ensure_synthetic_videos(options.select_size(4, 32, 32)))
    }
    if options.data_path:
        directories[os.path.basename(os.path.abspath(options.data_path))] = os.path.abspath(
            options.data_path
        )
    for name, directory in directories.items():
        source = open_dataset(directory, _INPUT_CONFIG.short_side).train
        paths = {entry.id: entry.path for entry in list_videos(directory).entries}
        _check_same_frames(source, paths)
        for clip_description, names in _TRANSFORMS_BY_WORKLOAD.items():
            transforms = list(map(parse_transform, names))
            make_measure = functools.partial(_make_loader_measure, source, len(transforms), options)
            peer_measures = {
                decoder_name: make_measure(_make_peer_sampler(decode, paths, transforms))
                for decoder_name, decode in DECODERS.items()
            }
            workload = f"loading {name}, {clip_description} per video"
            vidjax_measure = make_measure(_make_vidjax_sampler(transforms))
            row = compare_with_fastest_peer(
                workload, "clips per CPU-second", vidjax_measure, peer_measures, 5, options
            )
            decode_rate = format_number(_measure_jpeg_decoding(source, transforms))
            yield dataclasses.replace(
                row, note=f"{row.note}; vidjax's JPEG decoding alone: {decode_rate}"
            )


def _sample_frame_indices(
    source: VideoSource, index: int, transforms: list[Transform], rng: np.random.Generator
) -> np.ndarray:
    return sample_video_clips(
        source[index], transforms, _INPUT_CONFIG.frames, _INPUT_CONFIG.interval, _JITTER, rng
    )


def _make_vidjax_sampler(transforms: list[Transform]) -> Sampler:
    return lambda source, index, rng: source.clips(
        index, _sample_frame_indices(source, index, transforms, rng), rng
    )


def _make_peer_sampler(
    decode: FrameDecoder, paths: dict[str, str], transforms: list[Transform]
) -> Sampler:
    def sample(source: VideoSource, index: int, rng: np.random.Generator) -> np.ndarray:
        frame_indices = _sample_frame_indices(source, index, transforms, rng)
        clips = decode_peer_clips(decode, paths[source[index].id], frame_indices)
        return np.stack([augment_on_cpu(clip, _INPUT_CONFIG.size, rng) for clip in clips])

    return sample


def _make_loader_measure(
    source: VideoSource, clips_per_video: int, options: BenchmarkOptions, sample: Sampler
) -> MeasureFn:
    """Uses the same batching and seed for every loader, so that all load the same clips."""
    batch_size, step_count = options.select_size((2, 1), (8, 6), (8, 6))

    def load_batches() -> None:
        for _ in training_batches(source, sample, batch_size, range(step_count)):
            pass

    return make_rate_measure(
        load_batches,
        batch_size * step_count * clips_per_video,
        clock=time.process_time,
        round_seconds=0.5,
    )


def _measure_jpeg_decoding(source: VideoSource, transforms: list[Transform]) -> float:
    """Returns an upper bound on the loader's rate: decoding in-memory JPEGs, with no other work."""
    rng = np.random.default_rng(0)
    video_indices = rng.integers(len(source), size=48).tolist()
    jpegs = [
        jpeg
        for index in video_indices
        for jpeg in source.read_encoded_frames(
            index, _sample_frame_indices(source, index, transforms, rng)
        ).values()
    ]

    def decode() -> None:
        for jpeg in jpegs:
            simplejpeg.decode_jpeg(jpeg, fastupsample=True)

    measure = make_rate_measure(
        decode, len(video_indices) * len(transforms), clock=time.process_time, round_seconds=0
    )
    return statistics.median(measure() for _ in range(3))


def _check_same_frames(source: VideoSource, paths: dict[str, str]) -> None:
    """Asserts that three distant frames each match the peer's frame at the same index best."""
    frame_indices = np.array([[1, 2, 3]]) * source[0].frame_count // 4
    vidjax_frames = source.clips(0, frame_indices)["frames"][0]
    for name, decode in DECODERS.items():
        (frames,) = decode_peer_clips(decode, paths[source[0].id], frame_indices)
        peer_frames = np.stack(
            [_crop_center_square(frame, vidjax_frames.shape[1]) for frame in frames]
        )
        errors = np.abs(vidjax_frames[:, None] - peer_frames.astype(float)).mean((2, 3, 4))
        matching_errors = errors.diagonal()
        assert matching_errors.max() < 8 and (matching_errors <= errors.min(1) + 0.5).all(), (
            f"{name} differs: {errors}"
        )


def _crop_center_square(frame: np.ndarray, side: int) -> np.ndarray:
    length = min(frame.shape[:2])
    top, left = (np.array(frame.shape[:2]) - length) // 2
    square = frame[top : top + length, left : left + length]
    return cv2.resize(square, (side, side), interpolation=cv2.INTER_AREA)
