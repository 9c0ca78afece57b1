"""A ViSiL model: a region extractor, a whitening, and optional attention and comparator.

"Codes" are region vectors quantized to int8, of shape [T, R, D], as an index stores them.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from data_pipelines.common.arithmetic import ceil_divide
from data_pipelines.common.errors import InputError, check_choice
from data_pipelines.common.logging import make_progress_bar
from data_pipelines.common.types import ArrayMapping, Arrays, PathLike
from data_pipelines.datasets.inference_inputs import (
    VideoInput,
    Videos,
    find_inputs,
    list_damaged_videos,
    report_skipped_videos,
    skip_unreadable_video,
)
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.metadata import SkippedVideo
from data_pipelines.storage import cache
from data_pipelines.storage.serialization import encode_record
from vidjax.configuration.defaults import VIEW_PROTOCOL_NAMES
from vidjax.distributed import devices
from vidjax.inference.predictions import Embeddings, make_embeddings
from vidjax.inference.video_model import Model
from vidjax.models import ModelSpec
from vidjax.models.variables import make_variables
from vidjax.models.visil import BACKBONE_NAME, NORM_EPSILON, Regions, compute_attention_weights
from vidjax.numerics.trees import compute_tree_digest
from vidjax.numerics.types import AnyArray, ModelState, Params, PyTree
from vidjax.numerics.vectors import l2_normalize
from vidjax.numerics.whitening import fit_regularized_whitening_matrix
from vidjax.runtime import backend
from vidjax.visil import batched_similarity
from vidjax.visil.region_extractor import ExtractorSpec, RegionExtractor

_PROJECTION_DIM = 512
_WHITENING_SAMPLE_FRAMES = 8192
_MAX_WHITENING_FRAMES_PER_VIDEO = 256


def make_similarity_spec(
    extractor: ExtractorSpec, symmetric: bool, is_trained: bool, uses_library_whitening: bool
) -> ModelSpec:
    """Returns the spec of a `SimilarityModel`.

    Args:
        extractor: The region extractor.
        symmetric: Whether the Chamfer similarity is symmetric.
        is_trained: Whether the model comes from ViSiL training.
        uses_library_whitening: Whether an index fits an additional whitening to its videos.
    """
    options = {
        "extractor": encode_record(extractor),
        "symmetric": symmetric,
        "trained": is_trained,
        "by_library": uses_library_whitening,
    }
    return ModelSpec(BACKBONE_NAME, options)


def replace_view(spec: ModelSpec, view: str) -> ModelSpec:
    """Returns the spec of a `SimilarityModel` with another `ExtractorSpec.view`.

    Args:
        spec: The result of `make_similarity_spec`.
        view: The new view protocol.
    """
    check_choice("view protocol", view, VIEW_PROTOCOL_NAMES)
    extractor = {**spec.options["extractor"], "view": view}
    return dataclasses.replace(spec, options={**spec.options, "extractor": extractor})


class SimilarityModel:
    """Computes the ViSiL similarity of videos.

    Attributes:
        spec: The result of `make_similarity_spec`.
        params: Any of "attention" and "comparator".
        state: Any of "whitening", and a video network's variables as "extractor".
        extractor: The frozen network that computes region vectors.
        symmetric: Whether the Chamfer similarity is symmetric.
        is_trained: If False, vectors are only reduced by a fixed random projection.
        uses_library_whitening: Whether an index fits an additional whitening to its videos.
    """

    def __init__(
        self,
        spec: ModelSpec,
        params: Params,
        state: ModelState,
        weights: PathLike | None = None,
        config_key: str | None = None,
    ) -> None:
        """Creates a model. The extractor's weights are loaded on first use.

        Args:
            spec: The result of `make_similarity_spec`.
            params: The trained parameters.
            state: The frozen arrays.
            weights: A local file of ResNet-50 weights, to use instead of downloading them.
            config_key: The config key that sets those weights, for error messages.
        """
        self.spec = spec
        self.params = jax.device_get(params)
        self.state = jax.device_get(state)
        self.symmetric = spec.options["symmetric"]
        self.is_trained = spec.options["trained"]
        self.uses_library_whitening = spec.options["by_library"]
        self._weights = weights
        self._config_key = config_key
        extractor_spec = ExtractorSpec.from_json(spec.options["extractor"])
        self.extractor = RegionExtractor(
            extractor_spec, self.state.get("extractor"), weights=weights, config_key=config_key
        )

    @classmethod
    def create_untrained(
        cls,
        backbone: Model | ExtractorSpec | None = None,
        *,
        weights: PathLike | None = None,
        config_key: str | None = None,
    ) -> "SimilarityModel":
        """Returns ViSiL_f, which has neither attention nor a comparator.

        Args:
            backbone: A trained video network, or the spec of a ResNet. The default is ResNet-50.
            weights: A local file of ResNet-50 weights, to use instead of downloading them.
            config_key: The config key that sets those weights, for error messages.
        """
        state = {}
        if isinstance(backbone, Model):
            variables = make_variables(backbone.params, backbone.state)
            state["extractor"] = {
                name: {"backbone": collection["backbone"]}
                for name, collection in variables.items()
                if "backbone" in collection
            }
            network = json.loads(json.dumps(backbone.encoder.spec.to_json()))
            backbone = ExtractorSpec(weights="", digest=compute_tree_digest(state), network=network)
        spec = make_similarity_spec(
            backbone or ExtractorSpec(),
            symmetric=False,
            is_trained=False,
            uses_library_whitening=True,
        )
        return cls(spec, {}, state, weights=weights, config_key=config_key)

    def with_view(self, view: str) -> "SimilarityModel":
        """Returns the same model under another view protocol.

        Args:
            view: "whole_frame", or "center_crop" for the published preprocessing.
        """
        if view == self.extractor.view:
            return self
        spec = replace_view(self.spec, view)
        return SimilarityModel(spec, self.params, self.state, self._weights, self._config_key)

    @functools.cached_property
    def identity(self) -> str:
        """A fingerprint that is equal for models that compute the same scores."""
        options = (
            self.extractor.spec.identity,
            self.symmetric,
            self.is_trained,
            self.uses_library_whitening,
        )
        return cache.compute_fingerprint([*options, compute_tree_digest((self.params, self.state))])

    def to_arrays(self) -> Arrays:
        """Serializes the model, except for ResNet-50's weights."""
        spec = make_similarity_spec(
            self.extractor.spec,
            symmetric=self.symmetric,
            is_trained=self.is_trained,
            uses_library_whitening=self.uses_library_whitening,
        )
        arrays = flatten_dict({"params": self.params, "state": self.state}, sep="/")
        return {"spec": np.array(json.dumps(spec.to_json())), **arrays}

    @classmethod
    def from_arrays(cls, arrays: Arrays, weights: PathLike | None = None) -> "SimilarityModel":
        """Deserializes a model.

        Args:
            arrays: The result of `to_arrays`.
            weights: A local file of ResNet-50 weights, to use instead of downloading them.
        """
        tree = unflatten_dict(arrays, sep="/")
        spec = ModelSpec.from_json(json.loads(str(tree["spec"])))
        return cls(spec, tree.get("params", {}), tree.get("state", {}), weights=weights)

    def compare(self, query: Videos, videos: Videos, fps: float | None = None) -> np.ndarray:
        """Scores every query against every video. Use an `Index` to avoid re-reading videos.

        Args:
            query: One or more paths, or uint8 arrays of shape [T, H, W, 3].
            videos: The videos to compare with, in the same formats.
            fps: The frame rate of arrays and frame directories.

        Returns:
            Scores of shape [queries, videos].
        """
        query_codes, video_codes = (
            [codes for _, codes in self._iter_codes(inputs, fps, [], skip_explicit=False)]
            for inputs in (query, videos)
        )
        targets = [self.prepare_target(codes) for codes in video_codes]
        return np.array(
            [self.compute_scores(self.prepare_query(codes), targets) for codes in query_codes]
        )

    def embed(self, videos: Videos, fps: float | None = None) -> np.ndarray:
        """Computes each video's mean region vector, which is much less precise than `compare`.

        Args:
            videos: One or more paths, or uint8 arrays of shape [T, H, W, 3].
            fps: The frame rate of arrays and frame directories.

        Returns:
            Unit vectors of shape [videos, D].
        """
        return self.embed_with_ids(videos, fps, skip_explicit=False).embeddings

    def embed_with_ids(
        self, videos: Videos, fps: float | None = None, skip_explicit: bool = True
    ) -> Embeddings:
        """Returns the embeddings of `embed`, with their video ids and the skipped videos.

        Args:
            videos: One or more paths, or uint8 arrays of shape [T, H, W, 3].
            fps: The frame rate of arrays and frame directories.
            skip_explicit: If False, an unreadable, explicitly listed video raises InputError.
        """
        skipped_videos: list[SkippedVideo] = []
        inputs = []
        embeddings = []
        for video, codes in self._iter_codes(
            videos, fps, skipped_videos, skip_explicit=skip_explicit
        ):
            inputs.append(video)
            embeddings.append(self.compute_mean_vector(codes))
        ids = [video.id for video in inputs]
        return make_embeddings(
            ids, np.array(embeddings), skipped_videos, list_damaged_videos(inputs)
        )

    def encode(self, vectors: AnyArray) -> jax.Array:
        """Whitens or projects vectors, and returns int8 codes of shape [T, R, D].

        Args:
            vectors: The extractor's output, of shape [T, R, C].
        """
        return _jitted_quantize_vectors(vectors, self._device_whitening, not self.is_trained)

    def decode_regions(self, codes: np.ndarray, whitening: np.ndarray | None = None) -> Regions:
        """Returns float32 vectors, and weights that normalize them and apply the attention.

        Args:
            codes: An int8 array of shape [T, R, D].
            whitening: The library whitening to apply, of shape [D, D], or None.
        """
        raw_vectors = codes.astype(np.float32)
        vectors = raw_vectors if whitening is None else _project_vectors(raw_vectors, whitening)
        norms = np.sqrt(np.einsum("trd,trd->tr", vectors, vectors))
        weights = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)
        if "attention" in self.params:
            unit_vectors = l2_normalize(raw_vectors, NORM_EPSILON)
            weights *= compute_attention_weights(unit_vectors, self.params["attention"])
        return Regions(vectors, weights)

    def prepare_query(self, codes: np.ndarray, whitening: np.ndarray | None = None) -> Regions:
        """Returns a query for `compute_scores`.

        The symmetric `whitening` is applied twice to the query, so that targets can remain int8.

        Args:
            codes: An int8 array of shape [T, R, D].
            whitening: The library whitening, of shape [D, D], or None.
        """
        vectors, weights = self.decode_regions(codes, whitening)
        if whitening is not None:
            vectors = _project_vectors(vectors, whitening)
        return Regions(vectors, weights)

    def prepare_target(self, codes: np.ndarray, whitening: np.ndarray | None = None) -> Regions:
        """Returns a target for `compute_scores`, whose vectors are the unchanged `codes`.

        Args:
            codes: An int8 array of shape [T, R, D].
            whitening: The library whitening, of shape [D, D], or None.
        """
        return Regions(codes, self.decode_regions(codes, whitening).weights)

    def compute_mean_vector(
        self, codes: np.ndarray, whitening: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns the normalized mean of a video's weighted region vectors, of shape [D].

        Args:
            codes: An int8 array of shape [T, R, D].
            whitening: The library whitening, of shape [D, D], or None.
        """
        frame_vectors = compute_frame_vectors(self.decode_regions(codes, whitening))
        return l2_normalize(frame_vectors.sum(0), NORM_EPSILON)

    def fit_library_whitening(self, videos: Sequence[np.ndarray]) -> np.ndarray | None:
        """Fits a whitening to evenly spaced frames, limiting the weight of long videos.

        Args:
            videos: Each video's codes, of shape [T, R, D].

        Returns:
            A symmetric matrix of shape [D, D]. None if `uses_library_whitening` is False, or if
            all frames are blank.
        """
        if not self.uses_library_whitening:
            return None
        subsampled_videos = [
            codes[:: ceil_divide(len(codes), _MAX_WHITENING_FRAMES_PER_VIDEO)] for codes in videos
        ]
        stride = sum(map(len, subsampled_videos)) // _WHITENING_SAMPLE_FRAMES + 1
        frame_offset = 0
        samples = []
        for codes in subsampled_videos:
            sampled_codes = codes[-frame_offset % stride :: stride]
            samples.append(sampled_codes[sampled_codes.any(-1)])
            frame_offset += len(codes)
        if not sum(map(len, samples)):
            return None
        scene_count = sum(len(codes) ** 0.5 for codes in subsampled_videos)
        matrix = fit_regularized_whitening_matrix(np.concatenate(samples), scene_count)
        return matrix.astype(np.float16).astype(np.float32)  # An index stores it as float16.

    def compute_scores(self, query: Regions, targets: Iterable[Regions]) -> np.ndarray:
        """Returns the query's score with each of N targets, as float32 of shape [N].

        Args:
            query: The result of `prepare_query`.
            targets: Results of `prepare_target`, under the same whitening.
        """
        return batched_similarity.compute_scores(
            query, targets, comparator=self.params.get("comparator"), symmetric=self.symmetric
        )

    @functools.cached_property
    def _device_whitening(self) -> PyTree:
        return jax.device_put(self.state.get("whitening"), devices.get_replicated_sharding())

    def _iter_codes(
        self,
        videos: Videos,
        fps: float | None,
        skipped_videos: list[SkippedVideo],
        *,
        skip_explicit: bool,
    ) -> Iterator[tuple[VideoInput, np.ndarray]]:
        """Yields each readable video with its codes, and appends the others to `skipped_videos`."""
        extractor = self.extractor
        inputs, unlisted_videos = find_inputs(videos, extractor.input.short_side, fps)
        skipped_videos += unlisted_videos

        def read_clips(video: VideoInput) -> Iterator[np.ndarray]:
            return extractor.iter_clips(video.iter_frames(extractor.interval))

        results = extractor.extract_regions(inputs, read_clips, self.encode)
        with make_progress_bar("Reading", len(inputs), "video") as bar:
            for video, codes in results:
                if isinstance(codes, UnreadableVideoError):
                    skipped_videos.append(skip_unreadable_video(video, codes, skip_explicit))
                else:
                    yield video, codes
                bar.update()
        readable_count = len(inputs) + len(unlisted_videos) - len(skipped_videos)
        report_skipped_videos(skipped_videos, readable_count)


def to_similarity_model(model: object) -> SimilarityModel:
    """Returns `model` if it is a ViSiL model, and otherwise ViSiL_f on its backbone.

    Args:
        model: The model of a run or an export.

    Raises:
        InputError: If `model` is a YouTube-8M model.
    """
    if not isinstance(model, SimilarityModel | Model):
        raise InputError(
            "A YouTube-8M run cannot compare videos. Use a ViSiL run or the run of a video network."
        )
    return SimilarityModel.create_untrained(model) if isinstance(model, Model) else model


def compute_frame_vectors(regions: Regions) -> np.ndarray:
    """Returns each frame's weighted sum of regions, of shape [T, D].

    The sum is nearly invariant to mirroring and translation.

    Args:
        regions: `vectors` of shape [T, R, D] and `weights` of shape [T, R].
    """
    return np.einsum("trd,tr->td", regions.vectors, regions.weights)


def whiten_vectors[ArrayT: (np.ndarray, jax.Array)](
    vectors: ArrayT, whitening: ArrayMapping | None
) -> ArrayT:
    """Applies a model's whitening, and returns unit vectors of shape [..., D].

    Args:
        vectors: An array of shape [..., C]. Zero vectors, which mark blank frames, stay zero.
        whitening: "mean" of shape [C] and "projection" of shape [C, D]. If None, `vectors` is
            returned unchanged.
    """
    if whitening is None:
        return vectors
    projected = _project_vectors(vectors - whitening["mean"], whitening["projection"])
    return l2_normalize(projected, NORM_EPSILON) * (vectors != 0).any(-1, keepdims=True)


def quantize_vectors[ArrayT: (np.ndarray, jax.Array)](
    vectors: ArrayT, whitening: ArrayMapping | None, use_random_projection: bool = False
) -> ArrayT:
    """Whitens vectors, and returns int8 codes of shape [..., D].

    Args:
        vectors: An array of shape [..., C].
        whitening: The argument of `whiten_vectors`.
        use_random_projection: If True, reduces vectors of more than 512 dimensions to 512.
    """
    vectors = whiten_vectors(vectors.astype("float32"), whitening)
    if use_random_projection and vectors.shape[-1] > _PROJECTION_DIM:
        vectors = _project_vectors(vectors, make_sign_projection(vectors.shape[-1]))
    # Only the direction matters, so each vector is scaled to the full range of int8.
    scales = 127 / (abs(vectors).max(-1, keepdims=True) + 1e-30)
    return (vectors * scales).round().astype("int8")


_jitted_quantize_vectors = jax.jit(
    backend.use_precision("float32")(quantize_vectors), static_argnums=2
)


def make_sign_projection(input_dim: int) -> np.ndarray:
    """Returns a fixed random matrix of -1 and 1, of shape [input_dim, 512].

    The matrix is derived from a hash, because generator outputs may change between NumPy versions.

    Args:
        input_dim: The dimension of the vectors to project.
    """
    digest = hashlib.shake_256(b"vidjax").digest(input_dim * _PROJECTION_DIM // 8)
    bits = np.unpackbits(np.frombuffer(digest, np.uint8))
    return bits.reshape(input_dim, _PROJECTION_DIM).astype(np.float32) * 2 - 1


def _project_vectors(vectors: AnyArray, matrix: np.ndarray) -> Any:
    """Computes `vectors @ matrix` as one 2-D product. NumPy would run one product per frame."""
    return (vectors.reshape(-1, len(matrix)) @ matrix).reshape(*vectors.shape[:-1], -1)
