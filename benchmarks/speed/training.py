"""Measures end-to-end TransRank, DSM and fine-tuning against typical and tuned PyTorch."""

import functools
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import flax.linen as nn
import jax
import numpy as np
import torch

import vidjax
from benchmarks.peers import training as peer
from benchmarks.peers.backbones import Network
from benchmarks.peers.clips import DECODERS, find_fastest_decoder
from benchmarks.peers.loaders import TorchVideoDataset, read_jpeg_frames
from benchmarks.speed.trainer import TrainerBenchmark
from benchmarks.synthetic_videos import ensure_synthetic_videos
from benchmarks.timing import (
    TUNED_GPU_TARGET,
    USUAL_GPU_TARGET,
    BenchmarkOptions,
    ComparisonRow,
    MeasureFn,
    TableRow,
    measure_interleaved,
)
from benchmarks.weights import make_random_variables
from data_pipelines.common.resources import get_core_count
from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.discovery.discover import list_videos
from data_pipelines.loader import training_batches
from vidjax.models import VideoNetwork
from vidjax.runtime import backend

_CLIPS_PER_VIDEO = {"transrank": 3, "dsm": 3, "finetune": 1}
TINY_OVERRIDES = {"model.width": 4, "input.frames": 4, "input.size": 32, "input.short_side": 40}


def measure_rows(options: BenchmarkOptions) -> Iterator[ComparisonRow | TableRow]:
    """Yields each recipe's comparisons with PyTorch, and its summary row."""
    backend.enable_compilation_cache()
    directory = ensure_synthetic_videos(options.select_size(8, 64, 256))
    variants = options.select_size([":small"], [":small", ""], [""])
    for variant, (recipe_name, clip_count) in itertools.product(variants, _CLIPS_PER_VIDEO.items()):
        if variant:
            batch_size, step_count = (2, 2) if options.is_smoke_test else (16, 75 // clip_count)
        else:
            batch_size, step_count = (
                (32, 300 // clip_count) if options.has_gpu else (3 // clip_count, 2)
            )
        overrides = {"batch_size": batch_size, "steps": step_count} | (
            TINY_OVERRIDES if options.is_smoke_test else {}
        )
        yield from _measure_recipe(
            recipe_name,
            TrainerBenchmark(recipe_name + variant, directory, overrides, options),
            directory,
            options,
        )


def _measure_recipe(
    recipe_name: str, benchmark: TrainerBenchmark, directory: Path, options: BenchmarkOptions
) -> Iterator[ComparisonRow | TableRow]:
    config = benchmark.config
    data = open_dataset(directory, config.input.short_side)
    flops_per_video = _check_same_loss(recipe_name, config, data, _make_weights(config, data)[1])
    tunings = [
        peer.make_default_tuning(options),
        *([peer.make_optimized_tuning(options)] if options.has_gpu_rows else []),
    ]
    peer_measures = dict(
        make_peer_measure(recipe_name, config, directory, tuning, options) for tuning in tunings
    )
    rates = measure_interleaved({"": benchmark, **peer_measures}, options)
    workload = f"`{config.recipe}`, batches of {config.batch_size}"
    targets = (
        options.select_target(1, USUAL_GPU_TARGET),
        options.select_target(None, TUNED_GPU_TARGET),
    )
    for title, target in zip(peer_measures, targets, strict=False):
        yield ComparisonRow(
            f"Training {workload}", "videos/s", rates[""], title, rates[title], target
        )
    yield benchmark.make_summary_line(workload, flops_per_video * statistics.median(rates[""]))


def make_peer_measure(
    recipe_name: str,
    config: vidjax.Config,
    directory: Path,
    tuning: peer.Tuning,
    options: BenchmarkOptions,
) -> tuple[str, MeasureFn]:
    """Returns the title and the measure of PyTorch's training on the videos in `directory`."""
    cv2.setNumThreads(0)  # Each worker has one core.
    warnings.filterwarnings("ignore", ".*fork")  # The workers never use JAX.
    data = open_dataset(directory, config.input.short_side)
    spec, variables = _make_weights(config, data)
    videos = list(data.train.videos)
    labels = [data.info.classes.index(video.labels[0]) for video in videos]
    if tuning.is_tuned:
        title, decode = "tuned PyTorch, on JPEG frames", read_jpeg_frames
        paths = _write_jpeg_frames(
            data.train, options.temporary_directory / str(config.input.short_side)
        )
    else:
        paths_by_id = {entry.id: entry.path for entry in list_videos(directory).entries}
        paths = [paths_by_id[video.id] for video in videos]
        decoder = find_fastest_decoder(paths[0], list(range(60, 120, 2)), None)
        title, decode = f"usual PyTorch with {decoder}", DECODERS[decoder]
    examples = TorchVideoDataset(
        recipe_name,
        spec.input,
        decode,
        paths,
        [video.get_frame_times() for video in videos],
        labels,
    )
    method = _make_peer_method(recipe_name, config, data, Network(spec, variables))
    return title, _make_torch_measure(config, method, examples, tuning)


def _make_weights(config: vidjax.Config, data: Any) -> tuple[vidjax.ModelSpec, Any]:
    spec = config.method(config, data.info).model
    example_clip = np.zeros(
        (1, spec.input.sampled_frame_count, spec.input.size, spec.input.size, 3), "f"
    )
    return spec, make_random_variables(VideoNetwork(spec), example_clip)


def _make_peer_method(
    recipe_name: str, config: vidjax.Config, data: Any, network: Network
) -> torch.nn.Module:
    if recipe_name == "dsm":
        queue_size = min(config.contrast.queue, len(data.train) // 2)
        return peer.Dsm(network, queue_size, config.contrast.temperature, config.contrast.momentum)
    if recipe_name == "finetune":
        return peer.Classifier(network, config.classifier.smoothing)
    return peer.TransRank(network)


def _make_torch_measure(
    config: vidjax.Config, method: torch.nn.Module, examples: TorchVideoDataset, tuning: peer.Tuning
) -> MeasureFn:
    """Returns a measure of PyTorch's videos per second, timed from its first batch, like vidjax's.

    With a GPU, the workers deliver batches in bursts, so timing starts at the first burst's end.
    """
    optimizer_config = config.optimizer
    worker_count = get_core_count()
    warmup_count, step_count = (
        (worker_count, 2 * worker_count) if tuning.device == "cuda" else (0, config.steps)
    )
    optimizer_type = functools.partial(torch.optim.SGD, momentum=optimizer_config.momentum)
    optimizer_type = torch.optim.AdamW if optimizer_config.name == "adamw" else optimizer_type
    make_optimizer = functools.partial(
        optimizer_type, lr=1e-4, weight_decay=optimizer_config.weight_decay
    )
    step = peer.TrainStep(method, make_optimizer, tuning, optimizer_config.clip_norm)
    loader = torch.utils.data.DataLoader(
        examples,
        config.batch_size,
        sampler=range((warmup_count + step_count) * config.batch_size),
        num_workers=worker_count,
        pin_memory=tuning.device == "cuda",
        multiprocessing_context="fork",
        persistent_workers=True,
    )

    def measure() -> float:
        for batch_index, batch in enumerate(loader):
            if batch_index == max(warmup_count - 1, 0):
                tuning.synchronize()
                start_time = time.perf_counter()
                batch_count = len(loader) - batch_index
            tensors = (x.to(tuning.device, non_blocking=True) for x in batch)
            step(*(x.flatten(0, 1) if x.ndim == 6 else x for x in tensors))
        tuning.synchronize()
        return batch_count * config.batch_size / (time.perf_counter() - start_time)

    return measure


def _check_same_loss(recipe_name: str, config: vidjax.Config, data: Any, variables: Any) -> float:
    """Checks both losses on vidjax's views, without dropout or mixup. Returns FLOPs per video."""
    config = vidjax.Config(config)
    config.update_from_flattened_dict({"precision": "float32", "model.dropout_rate": 0.0})
    if recipe_name == "finetune":
        config.classifier.mixup = 0.0
    method = config.method(config, data.info)
    method = method.with_assets(method.setup(data.train)) if method.setup else method
    (batch,) = training_batches(data.train, method.sample, 2, range(1))
    state = {"batch_stats": variables["batch_stats"]}
    if recipe_name == "dsm":
        queue = {"keys": np.zeros((1, config.contrast.dimensions), "f"), "videos": np.int32([-1])}
        state |= {"teacher": variables["params"], "queue": queue}

    with jax.default_matmul_precision("highest"):
        loss = backend.jit(functools.partial(_compute_metrics_and_views, method.loss))
        metrics, views = jax.device_get(loss(variables["params"], state, batch))
    network = Network(method.model, variables)
    inputs = [network.normalize_clips(torch.tensor(x).flatten(0, -5)) for x in views]
    peer_method = _make_peer_method(recipe_name, config, data, network)
    if recipe_name == "transrank":
        # The method does not expose its rotation labels, so only the ranking loss is compared.
        peer_method.rotation_weight = 0.0
        vidjax_loss = metrics["temporal_loss"]
        targets = np.zeros((2, 3))
    else:
        vidjax_loss = metrics["loss"]
        targets = batch["index"] if recipe_name == "dsm" else batch["labels"].argmax(1)
    inputs.append(torch.tensor(targets).long())
    with torch.no_grad():
        np.testing.assert_allclose(vidjax_loss, peer_method(*inputs), 1e-3)
    return peer.count_flops(peer_method, *inputs) / 2


def _compute_metrics_and_views(
    loss: Callable[..., Any], params: Any, state: Any, batch: Any
) -> Any:
    views = []

    def record_views(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, VideoNetwork):
            views.append(args[0])
        return call(*args, **kwargs)

    with nn.intercept_methods(record_views):
        value, aux = loss(params, state, batch, jax.random.key(0))
    return {**aux.metrics, "loss": value}, views


def _write_jpeg_frames(source: VideoSource, root: Path) -> list[str]:
    """Writes each video's frames at vidjax's stored size, and returns one directory per video."""

    def write_frames(index: int) -> str:
        if not (directory := root / str(index)).exists():
            directory.mkdir(parents=True)
            frame_indices = np.arange(source[index].frame_count)[None]
            clips = source.clips(index, frame_indices, np.random.default_rng(0))
            height, width = clips["size"]
            for frame_index, frame in enumerate(clips["frames"][0, :, :height, :width, ::-1]):
                cv2.imwrite(
                    str(directory / f"{frame_index}.jpg"), frame, [cv2.IMWRITE_JPEG_QUALITY, 90]
                )
        return str(directory)

    with ThreadPoolExecutor(get_core_count()) as pool:
        return list(pool.map(write_frames, range(len(source))))
