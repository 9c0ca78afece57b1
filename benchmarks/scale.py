"""Measures startup time and memory on datasets that are a multiple of the typical size.

    python -m benchmarks.scale DIRECTORY {videos,shards,long} [TIMES]

Each row runs in its own process. TIMES defaults to 10. DIRECTORY holds temporary files, and must
not exist. The networks are tiny, so the work that grows with the dataset dominates.
"""

import dataclasses
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import av
import numpy as np
import psutil
from etils import epath

import vidjax
from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.discovery.discover import list_videos
from data_pipelines.preparation import manifest
from data_pipelines.preparation.pipeline import ShardPlan, prepare_videos
from data_pipelines.preparation.shard_writer import write_shard
from data_pipelines.records import tfrecord
from data_pipelines.storage import cache, serialization
from data_pipelines.synthetic.videos import write_video
from data_pipelines.youtube8m.schema import encode_record

_CLASS_COUNT = 400
_SHORT_SIDE = 20
_FPS = 25
_VIDEOS_PER_SHARD = 1000


def measure_in_subprocess(name: str, function: Callable[..., Any], *arguments: Any) -> None:
    """Runs `function` in a subprocess and prints its wall time, CPU time and peak memory."""
    start = time.perf_counter()
    child = multiprocessing.get_context("spawn").Process(
        target=_run_and_print_usage, args=(name, start, function, arguments)
    )
    child.start()
    child.join()
    if child.exitcode:
        sys.exit(f"{name} failed.")


def _run_and_print_usage(
    name: str, start: float, function: Callable[..., Any], arguments: Any
) -> None:
    function(*arguments)
    wall_seconds = time.perf_counter() - start
    cpu_seconds = sum(os.times()[:4]) + sum(
        sum(child.cpu_times()[:2]) for child in psutil.Process().children()
    )
    # getrusage returns the parent's peak if that is higher.
    peak_kilobytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    peak_gigabytes = int(peak_kilobytes) * 1024 / 1e9
    print(f"{name:<44}{wall_seconds:>8.1f}{cpu_seconds:>8.1f}{peak_gigabytes:>8.2f}", flush=True)


def make_frames(frame_count: int) -> np.ndarray:
    """Returns uint8 frames [frame_count, 48, 64, 3] with a moving pattern."""
    rows, columns, frame_indices = np.ogrid[:48, :64, :frame_count]
    gray = 127 + 100 * np.sin((columns + frame_indices) / 5) * np.cos(rows / 7)
    return np.repeat(gray.transpose(2, 0, 1)[..., None], 3, 3).astype(np.uint8)


def train_one_step(recipe: str, data: Path, workdir: Path) -> None:
    """Trains a tiny model for one step."""
    from tests.helpers.recipes import make_tiny_config

    config = vidjax.load_config(recipe) if "yt8m" in recipe else make_tiny_config(recipe)
    config.steps = 1
    config.report = False
    config.eval.final = False
    vidjax.train(config, data, workdir)


def write_shards_without_decoding(
    directory: epath.Path, plan: ShardPlan, short_side: int
) -> Generator[Any]:
    """Decodes one video per shard, and points all of the shard's index entries to its frames."""
    for name, tasks in plan.items():
        (template,) = write_shard(directory / name, tasks[:1], short_side, 1)[1].videos.values()
        index = manifest.ShardIndex({}, [])
        for task in tasks:
            entry_fields = {
                field: getattr(task.entry, field) for field in ("id", "labels", "split")
            }
            digest = cache.compute_fingerprint(task.entry.id)
            index.videos[task.key] = dataclasses.replace(
                template, **entry_fields, digest=digest, source_fingerprint=task.source_fingerprint
            )
        manifest.write_index(directory / name, (directory / name).stat().length, index)
        yield name, index


def prepare_without_decoding(videos: Path, output_directory: Path) -> None:
    """Runs preparation with almost no decoding."""
    origin = manifest.make_origin(videos, None, _FPS, None)
    prepare_videos(
        list_videos(origin.path),
        origin,
        epath.Path(output_directory),
        _SHORT_SIDE,
        write_shards_without_decoding,
    )


def measure_many_videos(directory: Path, scale_factor: int) -> None:
    """Measures on hard links to one clip per class. One video in 12 is for validation."""
    root = directory / "videos"
    rows = []
    for label in range(_CLASS_COUNT):
        write_video(clip_path := directory / f"{label}.mp4", make_frames(8), _FPS)
        for file_index in range(label, 25_000 * scale_factor, _CLASS_COUNT):
            split = "train" if file_index // _CLASS_COUNT % 12 else "val"
            path = root / split / f"class {label}" / f"{file_index:011d}_000010_000020.mp4"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.hardlink_to(clip_path)
            rows.append((path.relative_to(directory), label, split))
    serialization.write_csv(epath.Path(directory / "table.csv"), ("path", "label", "split"), rows)
    measure_in_subprocess("list class directories", list_videos, str(root))
    measure_in_subprocess("list a table", list_videos, str(directory / "table.csv"))
    measure_in_subprocess(
        "prepare, without decoding", prepare_without_decoding, root, directory / "prepared"
    )
    measure_in_subprocess(
        "open the prepared directory", open_dataset, directory / "prepared", _SHORT_SIDE
    )
    measure_in_subprocess(
        "train one step on it",
        train_one_step,
        "finetune:small",
        directory / "prepared",
        directory / "a",
    )
    measure_in_subprocess(
        "(fill the cache)",
        open_dataset,
        root,
        _SHORT_SIDE,
        None,
        _FPS,
        None,
        write_shards_without_decoding,
    )
    measure_in_subprocess(
        "train one step on raw, cached videos",
        train_one_step,
        "finetune:small",
        root,
        directory / "b",
    )


def measure_many_shards(directory: Path, scale_factor: int) -> None:
    """Measures on hard links to one training shard, plus a validation shard, at full dimension."""
    rng = np.random.default_rng(0)
    root = directory / "shards"
    root.mkdir()
    for split in "train", "validate":
        with open(root / f"{split}0000.tfrecord", "wb") as file:
            for file_index in range(_VIDEOS_PER_SHARD):
                labels = rng.choice(3862, 3, replace=False).tolist()
                rgb, audio = (rng.integers(256, size=(1, size)) for size in (1024, 128))
                name = f"{split[0]}{file_index:03d}"
                tfrecord.write_record(
                    file, encode_record(name, labels, rgb, audio, has_frames=False)
                )
    for file_index in range(1, round(384.4 * scale_factor)):
        (root / f"train{file_index:04d}.tfrecord").hardlink_to(root / "train0000.tfrecord")
    measure_in_subprocess("open the first time, which indexes", open_shards, root)
    measure_in_subprocess("open again", open_shards, root)
    measure_in_subprocess(
        "train one step", train_one_step, "yt8m_logistic", root, directory / "run"
    )


def open_shards(root: Path) -> None:
    """Opens a YouTube-8M dataset."""
    from vidjax.api.datasets import open_config_dataset

    open_config_dataset(vidjax.load_config("yt8m_logistic"), root)


def measure_long_video(directory: Path, scale_factor: int) -> None:
    """Measures on a looped ten-second 64x48 clip, plus short videos of two classes."""
    root = directory / "videos"
    clip_path = directory / "clip.mp4"
    long_path = directory / "videos/a/long.mp4"
    write_video(clip_path, make_frames(10 * _FPS), _FPS)
    for file_index in range(4):
        (root / "ab"[file_index % 2]).mkdir(parents=True, exist_ok=True)
        write_video(
            root / "ab"[file_index % 2] / f"{file_index}.mp4", make_frames(20 + file_index), _FPS
        )
    with av.open(long_path, "w") as output:
        for repeat_index in range(72 * scale_factor):
            with av.open(clip_path) as source:
                stream = (
                    output.streams[0]
                    if repeat_index
                    else output.add_stream_from_template(source.streams[0])
                )
                for packet in filter(lambda packet: packet.size, source.demux()):
                    pts_offset = round(10 * repeat_index / packet.time_base)
                    packet.pts, packet.dts = packet.pts + pts_offset, packet.dts + pts_offset
                    packet.stream = stream
                    output.mux(packet)
    run = directory / "run"
    measure_in_subprocess("prepare", vidjax.prepare, root, directory / "prepared", _SHORT_SIDE)
    measure_in_subprocess(
        "train one step", train_one_step, "finetune:small", directory / "prepared", run
    )
    measure_in_subprocess("predict", vidjax.predict, run, long_path)
    measure_in_subprocess("predict --window 10", vidjax.predict, run, long_path, None, 5, 10)
    measure_in_subprocess("embed", vidjax.embed, run, long_path)
    measure_in_subprocess("index", index_video, long_path, directory)


def index_video(video: Path, directory: Path) -> None:
    """Adds one video to a new search index."""
    from tests.helpers.visil import make_small_model, write_resnet_weights

    model = make_small_model(write_resnet_weights(directory / "weights.safetensors"))
    vidjax.Index(directory / "index", model).add(video)


def main(temporary_directory: str, scenario: str, scale_factor: str = "10") -> None:
    """Runs one scenario, and prints its table."""
    (directory := Path(temporary_directory).resolve()).mkdir(parents=True)
    os.environ["VIDJAX_CACHE"] = str(directory / "cache")
    print(
        f"{f'{scenario}, {scale_factor} times typical':<44}{'wall s':>8}{'CPU s':>8}{'GB':>8}",
        flush=True,
    )
    {"videos": measure_many_videos, "shards": measure_many_shards, "long": measure_long_video}[
        scenario
    ](directory, int(scale_factor))


if __name__ == "__main__":
    main(*sys.argv[1:])
