"""`predict`, `embed`, `extract` and `index`, from files to outputs, against PyTorch.

Both implementations have the same preloaded weights, and process the same frames. The peer uses
one thread per core, each on whole videos, and the decoder that is fastest on the row's files. It
knows the videos' duration and size, and saves plain arrays where vidjax writes records or an index.
"""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import av
import jax
import numpy as np
import torch

import vidjax
from benchmarks.peers import images
from benchmarks.peers.backbones import Network
from benchmarks.peers.clips import DECODERS, find_fastest_decoder
from benchmarks.synthetic_videos import FPS, ensure_synthetic_videos, list_video_paths
from benchmarks.timing import (
    BenchmarkOptions,
    ComparisonRow,
    compare_with_fastest_peer,
    make_rate_measure,
)
from data_pipelines.common.resources import get_core_count
from data_pipelines.datasets.inference_inputs import decode_square_clips, find_inputs
from data_pipelines.youtube8m.quantization import dequantize
from data_pipelines.youtube8m.shard_collection import RecordRequirements, open_records
from vidjax.distributed import devices
from vidjax.inference.video_forward import get_input_spec, select_evenly_spaced_clips
from vidjax.models import ImageResNet, VideoNetwork
from vidjax.models.backbones.inception import INCEPTION_INPUT_SIZE
from vidjax.models.visil import NORM_EPSILON
from vidjax.numerics.vectors import l2_normalize
from vidjax.numerics.whitening import Whitening
from vidjax.pretrained.converters.torch import to_torch
from vidjax.pretrained.hub import load_image_weights
from vidjax.runtime import backend
from vidjax.visil.index.store import IndexStore
from vidjax.visil.model import make_sign_projection
from vidjax.visil.region_extractor import DEFAULT_RESNET_WEIGHTS
from vidjax.youtube8m.feature_extractor import FeatureExtractor, compute_codes

_CLASS_COUNT = 101


class SyntheticVideos(NamedTuple):
    """A set of synthetic videos with the same height and duration."""

    count: int
    height: int
    seconds: int

    @property
    def directory(self) -> Path:
        return ensure_synthetic_videos(*self, scene_count=4)

    @property
    def paths(self) -> list[str]:
        return list_video_paths(self.directory)

    def get_scaled_size(self, short_side: int) -> tuple[int, int]:
        with av.open(self.paths[0]) as video:
            return short_side, round(video.streams.video[0].width * short_side / self.height)

    def __str__(self) -> str:
        return f"{self.seconds} s at {self.height}p"


def measure_rows(options: BenchmarkOptions) -> Iterator[ComparisonRow]:
    """Yields one row per function, model size and resolution."""
    backend.enable_compilation_cache()

    def make_videos(height: int, cpu_count: int) -> SyntheticVideos:
        gpu_count = 256 if height == 240 else 32
        return SyntheticVideos(
            *options.select_size((2, 240, 2), (cpu_count, height, 7), (gpu_count, height, 7))
        )

    small_model = _make_random_classifier("finetune:small")
    full_model = small_model if options.is_smoke_test else _make_random_classifier("finetune")
    yield _measure_classifier("predict", "small", small_model, make_videos(240, 32), options)
    yield _measure_classifier("embed", "small", small_model, make_videos(240, 32), options)
    yield _measure_classifier("predict", "small", small_model, make_videos(1080, 4), options)
    yield _measure_classifier("predict", "full-size", full_model, make_videos(240, 1), options)
    yield _measure_classifier("embed", "full-size", full_model, make_videos(1080, 2), options)
    for measure_row, video_count in (_measure_extract, 8), (_measure_index, 16):
        yield measure_row(make_videos(240, video_count), options)
        yield measure_row(make_videos(1080, 4), options)


def _make_random_classifier(recipe: str) -> vidjax.Model:
    """Returns a random R3D-18, with its head scaled up so that the class scores differ."""
    config = vidjax.load_config(recipe)
    spec = vidjax.ModelSpec.from_config(config, classes=vidjax.HeadSpec(_CLASS_COUNT))
    spec = dataclasses.replace(spec, classes=tuple(map(str, range(_CLASS_COUNT))))
    variables = jax.jit(VideoNetwork(spec).init)(
        jax.random.key(0), np.zeros((1, 4, 16, 16, 3), "f")
    )
    params = dict(variables["params"])
    params["classes_head"] = jax.tree.map(lambda x: 10 * x, params["classes_head"])
    weights = devices.replicate((params, {"batch_stats": variables["batch_stats"]}))
    return vidjax.Model(spec, *weights, config.eval.clips, crop_count=1)


def _measure_classifier(
    method_name: str,
    size_name: str,
    model: vidjax.Model,
    videos: SyntheticVideos,
    options: BenchmarkOptions,
) -> ComparisonRow:
    spec = get_input_spec(model.network)
    paths = videos.paths
    device = _get_torch_device(options)
    dtype = _to_torch_dtype(model.network.dtype)
    variables = jax.device_get({"params": model.params, **model.state})
    network = Network(model.spec, variables).fold_batch_norms().to(device).to_channels_last()
    network.backbone.to(dtype)
    clip_indices = select_evenly_spaced_clips(
        spec, model.clip_count, np.arange(videos.seconds * FPS) / FPS
    )
    unique_indices, inverse_indices = np.unique(clip_indices, return_inverse=True)

    def process_frames(frames: torch.Tensor, _: int) -> np.ndarray:
        views = _crop_center(frames, spec.size)[torch.from_numpy(inverse_indices)] / 255
        outputs = network(network.normalize_clips(views).to(dtype))
        clip_outputs = (
            outputs["embedding"] if method_name == "embed" else outputs["classes"].softmax(-1)
        )
        return clip_outputs.mean(0).cpu().numpy()

    if method_name == "embed":
        vidjax_outputs = model.embed(paths)
    else:
        predictions = model.predict(paths, top=_CLASS_COUNT)
        sorted_labels = (
            sorted(prediction["labels"], key=lambda label: int(label["label"]))
            for prediction in predictions
        )
        vidjax_outputs = np.array(
            [[label["score"] for label in labels] for labels in sorted_labels]
        )
    peer_name, run_peer = _make_peer(
        videos, unique_indices, videos.get_scaled_size(spec.short_side), process_frames, options
    )
    np.testing.assert_array_less(0.99, _compute_cosines(vidjax_outputs, run_peer()).diagonal())
    # Random weights give similar outputs for all videos, so also compare on identical frames.
    (first_video,), _ = find_inputs(paths[0], spec.short_side)
    frames = decode_square_clips(
        first_video.read_frames(lambda _: unique_indices[None]), spec.short_side, spec.short_side
    )
    with torch.inference_mode():
        peer_output = process_frames(torch.tensor(frames["frames"][0], device=device), 0)
    np.testing.assert_allclose(
        vidjax_outputs[0],
        peer_output,
        atol=vidjax_outputs[0].max() * (0.05 if options.has_gpu else 2e-3),
    )
    run_vidjax = functools.partial(getattr(model, method_name), paths)
    return _compare_rates(
        f"`{method_name}`, {size_name} R3D-18",
        videos,
        run_vidjax,
        peer_name=peer_name,
        run_peer=run_peer,
        options=options,
    )


def _measure_extract(videos: SyntheticVideos, options: BenchmarkOptions) -> ComparisonRow:
    """Both implementations receive the same random PCA, so neither fits one."""
    extractor = FeatureExtractor()
    rng = np.random.default_rng(0)
    components = np.linalg.qr(rng.standard_normal((2048, 1024), "f"))[0]
    whitening = Whitening(np.full(2048, 0.3, "f"), components, np.full(1024, 0.2, "f"))
    pca = extractor.make_pca_arrays(whitening)
    pca_file = options.temporary_directory / "pca.npz"
    np.savez(pca_file, **pca)  # type: ignore[arg-type]
    dtype = _to_torch_dtype(backend.get_compute_dtype())
    weights = images.FoldedConvolutions(
        to_torch(extractor.weights.variables), 1e-3, _get_torch_device(options), dtype
    )

    def process_frames(frames: torch.Tensor, video_index: int) -> np.ndarray:
        features = _apply_in_batches(
            functools.partial(images.compute_inception_features, weights), frames, options
        )
        codes = compute_codes(pca, features)
        np.save(options.temporary_directory / f"{video_index}.npy", codes)
        return dequantize(codes)

    def run_vidjax() -> Path:
        with mock.patch.dict(os.environ, VIDJAX_CACHE=str(_make_output_directory(options))):
            vidjax.extract(directory, output_directory := _make_output_directory(options), pca_file)
        return output_directory

    directory = videos.directory
    peer_name, run_peer = _make_peer(
        videos,
        np.arange(videos.seconds) * FPS,
        (INCEPTION_INPUT_SIZE, INCEPTION_INPUT_SIZE),
        process_frames,
        options,
    )
    source = open_records(
        sorted(map(str, (run_vidjax() / "frame").iterdir())), RecordRequirements(True, False)
    )
    seconds = np.tile(np.arange(videos.seconds), (videos.count, 1))
    _assert_outputs_match(
        dequantize(source.read_frames(np.argsort(source.get_ids()), seconds, False)), run_peer()
    )
    return _compare_rates(
        "`extract`", videos, run_vidjax, peer_name=peer_name, run_peer=run_peer, options=options
    )


def _measure_index(videos: SyntheticVideos, options: BenchmarkOptions) -> ComparisonRow:
    """The peer computes no motion descriptors, and fits no whitening to the indexed videos."""
    variables = load_image_weights(
        DEFAULT_RESNET_WEIGHTS, ImageResNet(), (1, 1, 32, 32, 3)
    ).variables
    dtype = _to_torch_dtype(backend.get_frozen_network_dtype())
    weights = images.FoldedConvolutions(
        to_torch(variables), 1e-5, _get_torch_device(options), dtype
    )
    model = vidjax.SimilarityModel.create_untrained().with_view("center_crop")  # As the peer.
    paths = videos.paths
    projection = torch.tensor(make_sign_projection(3840), device=weights.device)

    def compute_region_codes(frames: torch.Tensor) -> torch.Tensor:
        vectors = images.compute_region_vectors(weights, _crop_center(frames, 224)) @ projection
        return (vectors * (127 / vectors.abs().amax(-1, keepdim=True))).round().to(torch.int8)

    def process_frames(frames: torch.Tensor, video_index: int) -> np.ndarray:
        codes = _apply_in_batches(compute_region_codes, frames, options)
        np.save(options.temporary_directory / f"{video_index}.npy", codes)
        return codes

    def run_vidjax() -> Path:
        vidjax.index(paths, output_directory := _make_output_directory(options), model)
        return output_directory

    frame_indices = np.arange(videos.seconds) * FPS
    peer_name, run_peer = _make_peer(
        videos, frame_indices, videos.get_scaled_size(256), process_frames, options
    )
    stored_codes = (
        IndexStore(run_vidjax()).get_array("codes").reshape(videos.count, videos.seconds, 9, -1)
    )
    _assert_outputs_match(stored_codes, run_peer())
    return _compare_rates(
        "`index`", videos, run_vidjax, peer_name=peer_name, run_peer=run_peer, options=options
    )


def _make_peer(
    videos: SyntheticVideos,
    frame_indices: np.ndarray,
    size: tuple[int, int],
    process_frames: Callable[[torch.Tensor, int], np.ndarray],
    options: BenchmarkOptions,
) -> tuple[str, Callable[[], list[np.ndarray]]]:
    """Returns the peer's name, and a function that applies `process_frames` to every video."""
    paths = videos.paths
    requested_indices = frame_indices.tolist()

    @torch.inference_mode()
    def process_video(video_index: int) -> np.ndarray:
        frames = np.asarray(DECODERS[decoder](paths[video_index], requested_indices, size))
        return process_frames(torch.from_numpy(frames).to(_get_torch_device(options)), video_index)

    decoder = find_fastest_decoder(paths[0], requested_indices, size)
    worker_count = min(get_core_count(), len(paths))
    threads_per_worker = get_core_count() // worker_count
    pool = ThreadPoolExecutor(
        worker_count, initializer=torch.set_num_threads, initargs=(threads_per_worker,)
    )
    return f"PyTorch with {decoder}", lambda: list(pool.map(process_video, range(len(paths))))


def _compare_rates(
    workload: str,
    videos: SyntheticVideos,
    run_vidjax: Callable,
    peer_name: str,
    run_peer: Callable,
    options: BenchmarkOptions,
) -> ComparisonRow:
    vidjax_measure, peer_measure = (
        make_rate_measure(run, videos.count) for run in (run_vidjax, run_peer)
    )
    target_ratio = options.select_target(cpu=1, gpu=2)
    return compare_with_fastest_peer(
        f"{workload}, {videos}",
        "videos/s",
        vidjax_measure,
        peer_measures={peer_name: peer_measure},
        target_ratio=target_ratio,
        options=options,
    )


def _compute_cosines(vidjax_outputs: np.ndarray, peer_outputs: Sequence[np.ndarray]) -> np.ndarray:
    vidjax_vectors, peer_vectors = (
        l2_normalize(np.reshape(outputs, (len(outputs), -1)).astype("f"), NORM_EPSILON)
        for outputs in (vidjax_outputs, peer_outputs)
    )
    return vidjax_vectors @ peer_vectors.T


def _assert_outputs_match(vidjax_outputs: np.ndarray, peer_outputs: Sequence[np.ndarray]) -> None:
    """Checks that each video's nearest peer output is its own. Decoders differ slightly."""
    cosines = _compute_cosines(vidjax_outputs, peer_outputs)
    np.testing.assert_array_less(np.maximum(cosines.max(1) - 1e-3, 0.9), cosines.diagonal())


def _apply_in_batches(
    function: Callable, frames: torch.Tensor, options: BenchmarkOptions
) -> np.ndarray:
    batches = frames.split(128 if options.has_gpu else 4)
    return torch.cat([function(batch) for batch in batches]).cpu().numpy()


def _crop_center(frames: torch.Tensor, side: int) -> torch.Tensor:
    top, left = ((length - side) // 2 for length in frames.shape[1:3])
    return frames[:, top : top + side, left : left + side]


def _make_output_directory(options: BenchmarkOptions) -> Path:
    """Returns a new directory, because vidjax would reuse the outputs in an existing one."""
    return Path(tempfile.mkdtemp(dir=options.temporary_directory))


def _get_torch_device(options: BenchmarkOptions) -> str:
    return "cuda" if options.has_gpu else "cpu"


def _to_torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)
