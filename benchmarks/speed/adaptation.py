"""ViTTA, from video files to predictions. The weights are random, which does not affect speed."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import av
import jax
import numpy as np
import torch

import vidjax
from benchmarks.peers.backbones import Network
from benchmarks.peers.clips import DECODERS, decode_peer_clips, find_fastest_decoder
from benchmarks.peers.vitta import Classifier, Vitta
from benchmarks.synthetic_videos import FPS, ensure_synthetic_videos, list_video_paths
from benchmarks.timing import (
    BenchmarkOptions,
    ComparisonRow,
    format_number,
    make_rate_measure,
    measure_interleaved,
)
from benchmarks.weights import make_random_variables
from data_pipelines.datasets.inference_inputs import find_inputs
from data_pipelines.decoding.jpeg import compute_scaled_size
from vidjax.adaptation.source_statistics import estimate_source_moments
from vidjax.adaptation.views import read_example, sample_view_indices
from vidjax.distributed import devices
from vidjax.inference import Model
from vidjax.inference.video_forward import (
    crop_clip_centers,
    get_input_spec,
    select_evenly_spaced_clips,
)
from vidjax.models import HeadSpec, ModelSpec, VideoNetwork
from vidjax.runtime import backend

_CLASS_COUNT = 101


def measure_rows(options: BenchmarkOptions) -> Iterator[ComparisonRow]:
    """Yields rows for the small and the full-size TANet."""
    backend.enable_compilation_cache()
    yield _measure_vitta("tanet:small", options.select_size(2, 8, 128), 2, options)
    yield _measure_vitta(
        "tanet", options.select_size(1, 1, 64), options.select_size(2, 1, 2), options
    )


def make_official_adapter(model: Model, **settings: Any) -> vidjax.Adapter:
    """Returns the official method without random draws, which PyTorch could not reproduce."""
    return vidjax.Adapter(model, "official", crop=False, dropout=False, **settings)


def compute_peer_errors(adapter: Any, video: Any, step_count: int) -> tuple[float, float]:
    """Returns the relative update error and the probability error against PyTorch's steps."""
    model = adapter.model
    spec = model.spec.input
    (video_input,), _ = find_inputs(video, spec.short_side, 25)
    example = read_example(
        model, adapter.config, video_input, stream_position=0, canvas_side=spec.short_side
    )
    batches = (
        {"frames": example[name][None], "size": example["size"][None]}
        for name in ("views", "frames")
    )
    inputs = [torch.tensor(np.array(crop_clip_centers(spec, batch)[0])) for batch in batches]
    peer = _make_peer_adapter(adapter, "cpu", use_bfloat16=False)
    for _ in range(step_count):
        (prediction,) = adapter.adapt_batch([example], adapter.predict_unadapted([example]))
        peer_probabilities = peer.step(*inputs)
    networks = (
        _make_torch_network(model, adapter.params),
        _make_torch_network(model),
        peer.model.network,
    )
    vidjax_weights, initial_weights, peer_weights = (
        torch.cat([x.detach().flatten() for x in network.parameters()]) for network in networks
    )
    error_norm, update_norm = (
        (weights - peer_weights).double().norm() for weights in (vidjax_weights, initial_weights)
    )
    return float(error_norm / update_norm), float(
        np.abs(prediction.probabilities - peer_probabilities.numpy()).max()
    )


def _measure_vitta(
    recipe: str, video_count: int, view_count: int, options: BenchmarkOptions
) -> ComparisonRow:
    paths = list_video_paths(ensure_synthetic_videos(video_count, scene_count=8))
    model = _make_random_model(recipe, options.is_smoke_test)
    adapter = make_official_adapter(model, views=view_count)
    default_adapter = vidjax.Adapter(model, gate=False)
    with jax.default_matmul_precision("highest" if options.has_gpu else None):
        float32_adapter = (
            make_official_adapter(_convert_to_float32(model), views=view_count)
            if options.has_gpu
            else adapter
        )
        update_error, probability_error = compute_peer_errors(
            float32_adapter, paths[0], step_count=1
        )
    print(f"{recipe}: update error {update_error:.1e}, probability error {probability_error:.1e}.")
    assert update_error < 0.02 and probability_error < 1e-4, (
        f"{update_error=}, {probability_error=}"
    )

    adapter.reset()
    peer_name, run_peer = _make_peer(adapter, paths[0], "cuda" if options.has_gpu else "cpu")
    for result, peer_outputs in zip(
        adapter.stream(paths[:2], top=1), run_peer(paths[:2]), strict=True
    ):
        for (top_label,), peer_probabilities in zip(
            (result["unadapted"], result["labels"]), peer_outputs, strict=True
        ):
            # The tolerance allows for the different resizing methods.
            np.testing.assert_allclose(
                top_label["score"], peer_probabilities[int(top_label["label"])], rtol=0.1
            )

    implementations = {
        "vidjax": adapter.stream,
        "peer": run_peer,
        "default": default_adapter.stream,
    }
    rates = measure_interleaved(
        {
            name: make_rate_measure(functools.partial(run, paths), video_count)
            for name, run in implementations.items()
        },
        options,
    )
    workload = f"ViTTA, `{recipe}`, {view_count} {'views' if view_count > 1 else 'view'}"
    note = f"`vitta` under a shift: {format_number(np.median(rates['default']))}"
    target_ratio = options.select_target(1, 2)
    return ComparisonRow(
        workload=workload,
        unit="videos/s",
        vidjax_rates=rates["vidjax"],
        peer_name=peer_name,
        peer_rates=rates["peer"],
        target_ratio=target_ratio,
        note=note,
    )


def _make_random_model(recipe: str, is_tiny: bool) -> Model:
    config = vidjax.load_config(recipe)
    if is_tiny:
        config.model.width = 8
        config.input.update(frames=4, size=32, short_side=36)
    spec = ModelSpec.from_config(config, classes=HeadSpec(_CLASS_COUNT))
    network = VideoNetwork(dataclasses.replace(spec, classes=tuple(map(str, range(_CLASS_COUNT)))))

    clip = np.zeros((1, get_input_spec(network).sampled_frame_count, 32, 32, 3), "f")
    state = devices.replicate(make_random_variables(network, clip))
    params = state.pop("params")
    moments = estimate_source_moments(network, params, state)
    moments = moments._replace(covariance=np.diag(next(iter(moments.layers.values()))[1]))
    return Model(
        network.spec, params, state, config.eval.clips, crop_count=1, source_moments=moments
    )


def _convert_to_float32(model: Model) -> Model:
    return Model(
        model.spec,
        model.params,
        model.state,
        clip_count=model.clip_count,
        crop_count=model.crop_count,
        precision="float32",
        source_moments=model.source_moments,
    )


def _make_torch_network(model: Model, params: Any = None) -> Network:
    return Network(model.spec, jax.device_get({"params": params or model.params, **model.state}))


def _make_peer_adapter(adapter: Any, device: str, use_bfloat16: bool) -> Vitta:
    model = Classifier(_make_torch_network(adapter.model), device, use_bfloat16)
    return Vitta(model, adapter.model.source_moments.layers, adapter.config.learning_rate)


def _make_peer(adapter: Any, first_path: str, device: str) -> tuple[str, Any]:
    """Returns the peer's name, and a function from paths to unadapted and adapted probabilities.

    Threads prefetch videos, and assume that all have the duration and size of `first_path`.
    """
    model = adapter.model
    config = adapter.config
    spec = model.spec.input
    use_bfloat16 = device == "cuda" and backend.get_compute_dtype() == "bfloat16"
    source_classifier = Classifier(
        _make_torch_network(model).fold_batch_norms(), device, use_bfloat16
    )
    pool = ThreadPoolExecutor(4)
    peer_adapter = _make_peer_adapter(adapter, device, use_bfloat16)
    torch.backends.cudnn.benchmark = True

    with av.open(first_path) as file:
        stream = file.streams.video[0]
        frame_times = np.arange(stream.frames) / FPS
        size = compute_scaled_size((stream.height, stream.width), spec.short_side)
    views = sample_view_indices(spec, frame_times, config.views, "even", np.random.default_rng(0))
    frame_indices = np.concatenate(
        [views, select_evenly_spaced_clips(spec, model.clip_count, frame_times)]
    )
    decoder = find_fastest_decoder(first_path, np.unique(frame_indices).tolist(), size)
    decode = functools.partial(DECODERS[decoder], size=size)
    rows, columns = (slice((side - spec.size) // 2, (side + spec.size) // 2) for side in size)

    def read_frames(path: str) -> torch.Tensor:
        clips = decode_peer_clips(decode, path, frame_indices)
        frames = torch.from_numpy(np.array([[x[rows, columns] for x in clip] for clip in clips]))
        return frames.pin_memory() if device == "cuda" else frames

    def predict_videos(paths: Sequence[str]) -> list[np.ndarray]:
        outputs = []
        for frames in pool.map(read_frames, paths):
            views, clips = (frames.to(device, non_blocking=True) / 255).tensor_split([config.views])
            outputs.append(
                torch.stack([source_classifier.predict(clips), peer_adapter.step(views, clips)])
            )
        return list(torch.stack(outputs).cpu().numpy())

    return f"PyTorch with {decoder}", predict_videos
