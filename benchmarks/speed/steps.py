"""Compares each backbone's training step with tuned PyTorch's, on clips already on the device."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import torch

import vidjax
from benchmarks.peers import training as peer
from benchmarks.peers.backbones import Network
from benchmarks.speed.trainer import measure_peak_flops
from benchmarks.timing import (
    STEP_GPU_TARGET,
    BenchmarkOptions,
    ComparisonRow,
    MeasureFn,
    compare_with_fastest_peer,
    make_rate_measure,
)
from benchmarks.weights import STEP_BACKBONES, make_random_variables
from vidjax.distributed import devices
from vidjax.models import HeadSpec, InputSpec, ModelSpec, VideoNetwork
from vidjax.numerics.types import ModelState, Params, Variables
from vidjax.runtime import backend
from vidjax.training.memory import compile_step
from vidjax.training.train_step import Learner, TrainState

_CLASS_COUNT = 101
_LEARNING_RATE = 1e-3
_MOMENTUM = 0.9
_FLOAT32_LOSS_RTOL = 1e-4
_BFLOAT16_LOSS_RTOL = 3e-2
# Batch shapes are (clip count, frame count, side in pixels).
_SMOKE_TEST_BATCH_SHAPE = (2, 4, 32)
_SMALL_BATCH_SHAPE = (48, 8, 48)


def measure_rows(options: BenchmarkOptions) -> Iterator[ComparisonRow]:
    """Yields a row for the small R3D-18, then one for each backbone at full size."""
    backend.enable_compilation_cache()
    batch_shape = options.select_size(
        _SMOKE_TEST_BATCH_SHAPE, cpu=_SMALL_BATCH_SHAPE, gpu=_SMALL_BATCH_SHAPE
    )
    small_case = make_case("r3d_18", {"width": 16, "stem": "pooled"}, batch_shape)
    yield _measure_row(small_case, options, size_label="`:small`")
    for backbone in STEP_BACKBONES:
        yield _measure_row(make_full_size_case(backbone, options), options)


class StepCase(NamedTuple):
    """A classifier with seeded weights, and one batch of clips and labels."""

    spec: ModelSpec
    variables: Variables
    batch: tuple[np.ndarray, np.ndarray]

    def describe(self, size_label: str = "") -> str:
        """Returns the title of the case's row."""
        clip_count, frame_count, side = self.batch[0].shape[:3]
        name = f"{self.spec.backbone} {size_label}".strip()
        return f"Step: {name}, {clip_count} clips of {frame_count} x {side}²"


def make_case(
    backbone: str, backbone_options: dict[str, Any], batch_shape: tuple[int, ...]
) -> StepCase:
    """Creates a case with a random batch of the given (clip count, frame count, side)."""
    clip_count, frame_count, side = batch_shape
    input_spec = InputSpec(frame_count, interval=0.08, size=side, short_side=side, modality="rgb")
    heads = {"classes": HeadSpec(_CLASS_COUNT)}
    spec = ModelSpec(backbone, backbone_options, input=input_spec, heads=heads)
    rng = np.random.default_rng(0)
    clips = rng.random((clip_count, frame_count, side, side, 3), np.float32)
    labels = rng.integers(_CLASS_COUNT, size=clip_count)
    with backend.use_backend(backend.REFERENCE):  # This backend traces fastest.
        return StepCase(spec, make_random_variables(VideoNetwork(spec), clips), (clips, labels))


def make_full_size_case(backbone: str, options: BenchmarkOptions) -> StepCase:
    """Creates a case with the backbone's standard width and clip size, except in a smoke test."""
    clip_shape = (8, 224) if backbone.startswith(("tanet", "swin")) else (16, 112)
    batch_shape = options.select_size(
        _SMOKE_TEST_BATCH_SHAPE, cpu=(2, *clip_shape), gpu=(32, *clip_shape)
    )
    return make_case(backbone, {"width": options.select_size(4, cpu=64, gpu=64)}, batch_shape)


def _measure_row(case: StepCase, options: BenchmarkOptions, size_label: str = "") -> ComparisonRow:
    vidjax_measure, vidjax_loss = make_vidjax_measure(case)
    tuning = peer.make_optimized_tuning(options)
    pytorch_measure, pytorch_loss = make_pytorch_measure(case, tuning)
    rtol = _BFLOAT16_LOSS_RTOL if tuning.use_bfloat16 else _FLOAT32_LOSS_RTOL
    np.testing.assert_allclose(vidjax_loss, pytorch_loss, rtol=rtol)
    peers = {"tuned PyTorch": pytorch_measure}
    target = options.select_target(cpu=1, gpu=STEP_GPU_TARGET)
    row = compare_with_fastest_peer(
        case.describe(size_label), "clips/s", vidjax_measure, peers, target, options
    )
    method, inputs = _make_pytorch_inputs(case, "cpu")
    flops_per_clip = peer.count_flops(method, *inputs) / len(case.batch[1])
    utilization = np.median(row.vidjax_rates) * flops_per_clip / measure_peak_flops()
    return row.with_note(f"{utilization:.0%} of the peak")


def make_vidjax_measure(
    case: StepCase, on_compiled: Callable[[], None] = lambda: None
) -> tuple[MeasureFn, float]:
    """Returns a function that times the trainer's compiled step, and the first step's loss."""
    spec, variables, batch = case
    network = VideoNetwork(spec, backend.get_compute_dtype())

    def compute_loss(
        params: Params, state: ModelState, batch: tuple[jax.Array, jax.Array], key: jax.Array
    ) -> tuple[jax.Array, vidjax.Aux]:
        clips, labels = batch
        outputs, state = network.apply(
            {"params": params, **state}, clips, use_batch_stats=True, mutable="batch_stats"
        )
        losses = optax.softmax_cross_entropy_with_integer_labels(outputs["classes"], labels)
        return losses.mean(), vidjax.Aux({"batch_stats": {}, **state})

    method = vidjax.Method(spec, sample=None, init=None, loss=compute_loss)
    optimizer = optax.sgd(_LEARNING_RATE, _MOMENTUM)
    learner = Learner(method, optimizer, optax.constant_schedule(_LEARNING_RATE), seed=0)
    params = variables["params"]
    model_state = {"batch_stats": variables.get("batch_stats", {})}
    state = TrainState(np.int32(0), params, model_state, jax.jit(optimizer.init)(params))
    state = devices.replicate(state)
    batch = devices.shard_batch(batch)
    compiled_step = compile_step(learner, state, batch, microbatch_count=1, use_remat=False).run
    on_compiled()

    def run_step() -> jax.Array:
        nonlocal state
        state, metrics = compiled_step(state, batch)
        return metrics["loss"]

    measure = make_rate_measure(run_step, len(batch[1]), lambda: jax.block_until_ready(state))
    return measure, float(run_step())


def make_pytorch_measure(case: StepCase, tuning: peer.Tuning) -> tuple[MeasureFn, float]:
    """Returns a function that times PyTorch's step, and the first step's loss."""
    method, inputs = _make_pytorch_inputs(case, tuning.device)
    make_optimizer = functools.partial(torch.optim.SGD, lr=_LEARNING_RATE, momentum=_MOMENTUM)
    run_step = peer.TrainStep(method, make_optimizer, tuning)
    first_loss = float(run_step(*inputs))
    measure = make_rate_measure(lambda: run_step(*inputs), len(case.batch[1]), tuning.synchronize)
    return measure, first_loss


def _make_pytorch_inputs(case: StepCase, device: str) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    network = Network(case.spec, case.variables)
    clips, labels = (torch.tensor(x, device=device) for x in case.batch)
    return peer.Classifier(network), [network.normalize_clips(clips), labels]
