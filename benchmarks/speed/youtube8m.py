"""Compares vidjax's YouTube-8M training throughput with the starter code's tf.data pipeline.

The pipeline feeds the same network twice: in TensorFlow, as it is normally run, and in vidjax's JAX
step, so that only the input differs. The shards are generated at the official sizes. vidjax
shuffles them globally, and tf.data reads them in file order.
"""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

import vidjax
from benchmarks.peers import youtube8m as starter
from benchmarks.shards import write_shards
from benchmarks.speed.trainer import TrainerBenchmark
from benchmarks.timing import (
    BenchmarkOptions,
    ComparisonRow,
    MeasureFn,
    TableRow,
    compare_with_fastest_peer,
    format_number,
    make_rate_measure,
    measure_interleaved,
)
from data_pipelines.loader import BatchSampler, training_batches
from data_pipelines.youtube8m.frame_sampling import load_feature_batch
from data_pipelines.youtube8m.quantization import dequantize
from data_pipelines.youtube8m.shard_collection import RecordRequirements, open_records
from vidjax.api.datasets import open_config_dataset
from vidjax.distributed import devices
from vidjax.runtime import backend
from vidjax.training.memory import initialize_state
from vidjax.training.optimizer import make_optimizer, make_schedule
from vidjax.training.train_step import Learner

_READER_COUNT = 8  # The starter code's default.


def measure_rows(options: BenchmarkOptions) -> Iterator[ComparisonRow | TableRow]:
    """Yields the reading and training comparisons for the mixture of experts and DBoF."""
    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)
    base_count = options.select_size(64, 1024, 8192)
    # DBoF's default batch size of 1,024 would be too slow in TensorFlow on a small CPU.
    for name, recipe, has_frames, video_count, batch_size in [
        ("MoE", "yt8m_moe:starter", False, 32 * base_count, options.select_size(8, 1024, 1024)),
        ("DBoF", "yt8m_dbof", True, base_count, options.select_size(8, 256, 1024)),
    ]:
        data_directory = options.temporary_directory / name
        shards = write_shards(data_directory, video_count, has_frames)
        yield _compare_reading(shards, has_frames, video_count, options)
        overrides = {
            "batch_size": batch_size,
            "steps": options.select_size(1, 24, 200),
        }
        if options.is_smoke_test:
            overrides |= {"model.width": 32, "model.hidden": 32, "precision": "bfloat16"}
        workload = f"YouTube-8M {name}, {batch_size:,} per step, shards to weights"
        trainer = TrainerBenchmark(recipe, data_directory, overrides, options)
        yield from _compare_training(workload, trainer, data_directory, shards, has_frames, options)


def _compare_reading(
    shards: list[str], has_frames: bool, video_count: int, options: BenchmarkOptions
) -> ComparisonRow:
    """Measures only the input. For DBoF, vidjax loads 30 frames as uint8, tf.data 300 as float."""
    source = open_records(shards, RecordRequirements(has_frames))
    batch_size = min(128 if has_frames else 1024, video_count)
    load_batch = functools.partial(load_feature_batch, audio=True, frames=starter.MAX_FRAME_COUNT)
    peer_dataset = starter.make_dataset(shards, has_frames, batch_size, reader_count=None).take(
        video_count // batch_size
    )

    batch = load_batch(
        source, np.arange(batch_size), None, sampling="all" if has_frames else "mean"
    )
    features, _, multi_hot = next(peer_dataset.as_numpy_iterator())
    actual = dequantize(batch["frames"]) if has_frames else batch["frames"]
    actual = actual * batch["mask"][..., None]
    np.testing.assert_allclose(actual, features[:, : actual.shape[1]], atol=1e-6)
    np.testing.assert_array_equal(batch["labels"].ravel(), np.nonzero(multi_hot)[1])

    def make_measure(make_batches: Callable[[], Iterable[Any]]) -> MeasureFn:
        return make_rate_measure(
            lambda: sum(1 for _ in make_batches()),
            video_count,
            clock=time.process_time,
            round_seconds=0.4,
        )

    sampling = "sample" if has_frames else "mean"
    sampler = BatchSampler(functools.partial(load_batch, sampling=sampling, frames=30))
    return compare_with_fastest_peer(
        f"reading YouTube-8M, {'frame' if has_frames else 'video'} level",
        "records per CPU-second",
        make_measure(
            lambda: training_batches(source, sampler, batch_size, range(video_count // batch_size))
        ),
        {"tf.data": make_measure(peer_dataset.__iter__)},
        None,
        options,
    )


def _compare_training(
    workload: str,
    trainer: TrainerBenchmark,
    data_directory: Path,
    shards: list[str],
    has_frames: bool,
    options: BenchmarkOptions,
) -> Iterator[ComparisonRow | TableRow]:
    """Measures the throughput from shards to updated weights."""
    config = trainer.config
    multi_hot_batches, index_batches = (
        starter.make_dataset(shards, has_frames, config.batch_size, _READER_COUNT, is_multi_hot)
        for is_multi_hot in (True, False)
    )
    jax_step = _JaxStep(config, data_directory, next(index_batches.as_numpy_iterator()))
    flops_per_video = _count_flops_per_video(jax_step.state.params, config.input.frames)
    tensorflow_steps = _make_tensorflow_steps(
        jax_step, config, multi_hot_batches, index_batches, options
    )
    step_count = options.select_size(1, 6, 200)
    measures = {
        name: _make_step_measure(step, multi_hot_batches, step_count, config.batch_size)
        for name, step in tensorflow_steps.items()
    }
    measures["JAX"] = _make_step_measure(jax_step, index_batches, 2 * step_count, config.batch_size)
    rates = measure_interleaved({"": trainer, **measures}, options)

    make_row = functools.partial(ComparisonRow, workload, "videos per second", rates[""])
    target = options.select_target(cpu=1.5, gpu=3)
    if tensorflow_steps:
        fastest_name, *other_names = sorted(
            tensorflow_steps, key=lambda name: -statistics.median(rates[name])
        )
        note = "; ".join(
            f"{name}: {format_number(statistics.median(rates[name]))}" for name in other_names
        )
        yield make_row(f"tf.data and {fastest_name}", rates[fastest_name], target, note)
    note = (
        ""
        if tensorflow_steps
        else "This TensorFlow build detects no GPU, so its step is not measured."
    )
    yield make_row("tf.data and our JAX step", rates["JAX"], target, note)
    yield trainer.make_summary_line(workload, flops_per_video * statistics.median(rates[""]))


class _JaxStep:
    """vidjax's training step on the tf.data batches, from which it samples its frames."""

    def __init__(self, config: vidjax.Config, data_directory: Path, batch: Any) -> None:
        dataset = open_config_dataset(config, data_directory)
        schedule = make_schedule(config, config.steps)
        method = config.method(config, dataset.info)
        method = method.with_assets(method.setup(dataset.train))
        learner = Learner(method, make_optimizer(config, schedule), schedule, config.seed)

        def sample_frames(
            step: Any, features: Any, frame_counts: Any, labels: Any
        ) -> dict[str, Any]:
            if config.input.sampling == "sample":
                draws = jax.random.uniform(
                    jax.random.key(step), (len(frame_counts), config.input.frames)
                )
                frame_indices = (draws * frame_counts[:, None]).astype(int)
                features = jax.vmap(lambda video, indices: video[indices])(features, frame_indices)
            return {
                "frames": features,
                "mask": jnp.ones(features.shape[:2], bool),
                "labels": labels,
            }

        self.state = initialize_state(
            learner, jax.jit(sample_frames)(0, *devices.shard_batch(batch))
        )
        self._step = backend.jit(
            lambda state, batch: learner.step(state, sample_frames(state.step, *batch)),
            donate_argnums=0,
        )

    def __call__(self, *batch: Any) -> Any:
        self.state, metrics = self._step(self.state, devices.shard_batch([*map(np.asarray, batch)]))
        return metrics["loss"]


def _make_tensorflow_steps(
    jax_step: _JaxStep,
    config: vidjax.Config,
    multi_hot_batches: Any,
    index_batches: Any,
    options: BenchmarkOptions,
) -> dict[str, Callable[..., Any]]:
    """Returns TensorFlow steps, checked to match vidjax's loss before and after an update."""
    if options.has_gpu and not tf.config.list_physical_devices("GPU"):
        return {}
    params = jax.device_get(jax_step.state.params)
    dtype = backend.get_compute_dtype(config.precision).name
    use_xla_by_name = {"TensorFlow": False}
    if options.has_gpu_rows or "backbone" not in params:  # XLA slows DBoF down on a CPU.
        use_xla_by_name["TensorFlow with XLA"] = True
    steps = {
        name: starter.make_training_step(
            starter.StarterModel(params, config, dtype), config, use_xla
        )
        for name, use_xla in use_xla_by_name.items()
    }

    def compute_losses(step: Callable[..., Any], batches: Any) -> list[float]:
        features, frame_counts, labels = next(iter(batches))
        # With one frame to sample from, the different random generators have no effect.
        return [float(step(features, tf.ones_like(frame_counts), labels)) for _ in range(2)]

    expected = compute_losses(jax_step, index_batches)
    for step in steps.values():
        loss_before, loss_after = compute_losses(step, multi_hot_batches)
        np.testing.assert_allclose(
            loss_before, expected[0], rtol=1e-3 if dtype == "float32" else 1e-2
        )
        np.testing.assert_allclose(loss_after, expected[1], rtol=2e-2)
    return steps


def _make_step_measure(
    step: Callable[..., Any], batches: Any, step_count: int, batch_size: int
) -> MeasureFn:
    """Returns a function that runs `step` on `batches` and returns videos per second."""

    def measure_rate() -> float:
        stream = iter(batches)
        first_batch = next(stream)  # As in vidjax's trainer, this is loaded before timing starts.
        start_time = time.perf_counter()
        for batch in itertools.chain([first_batch], itertools.islice(stream, step_count - 1)):
            loss = step(*batch)
        float(loss)
        return step_count * batch_size / (time.perf_counter() - start_time)

    return measure_rate


def _count_flops_per_video(params: Any, frame_count: int) -> float:
    """Counts the matmul FLOPs of the forward and backward passes, with unfused layers."""
    weight_count = sum(x.size for x in jax.tree.leaves(params) if x.ndim > 1)
    if "backbone" not in params:
        return 4 * weight_count
    return 6 * (
        weight_count + (frame_count - 1) * params["backbone"]["dbof"]["projection"]["kernel"].size
    )
