"""Extracts YouTube-8M-style features from raw video: Inception, PCA whitening and quantization."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import make_progress_bar
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.common.types import Arrays, PathLike
from data_pipelines.datasets.inference_inputs import VideoInput
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.sampling.fixed_rate import iter_frames_per_second
from data_pipelines.storage.paths import to_absolute_path
from data_pipelines.youtube8m.quantization import quantize
from vidjax.distributed import devices
from vidjax.inference.frame_batching import iter_frame_features
from vidjax.models.backbones.inception import INCEPTION_INPUT_SIZE, InceptionV3
from vidjax.numerics.types import Variables
from vidjax.numerics.whitening import Whitening, fit_whitening
from vidjax.pretrained.hub import load_image_weights
from vidjax.runtime import backend

DEFAULT_WEIGHTS = "timm/inception_v3.tv_in1k"
_PCA_COMPONENT_COUNT = 1024
_FEATURE_SPACE_ID_LENGTH = 16
_FRAME_SIZE = (INCEPTION_INPUT_SIZE, INCEPTION_INPUT_SIZE)

_cached_jit = functools.cache(backend.jit)


class FeatureExtractor:
    """Computes Inception-v3 features at one frame per second.

    Attributes:
        weights: The network's variables, with their source and digest.
    """

    def __init__(self, weights: PathLike | None = None, pca: Arrays | None = None) -> None:
        """Loads the Inception weights.

        Args:
            weights: A weights file or a model hub name. Defaults to the weights that `pca` was
                fitted with, else to `DEFAULT_WEIGHTS`.
            pca: The PCA that will be applied to the features, in the format of `read_pca`.

        Raises:
            InputError: If `pca` was fitted with other weights.
        """
        if pca and "space" not in pca:
            raise InputError(
                "This PCA belongs to the released features, whose Inception weights differ from "
                f"vidjax's. Omit {format_parameter('pca')} to fit a PCA to your videos."
            )
        if weights is None and pca:
            source = str(pca["weights"])
            is_missing = source.startswith("/") and not to_absolute_path(source).exists()
            weights = None if is_missing else source
        backend.enable_compilation_cache()
        self.weights = load_image_weights(
            weights or DEFAULT_WEIGHTS, InceptionV3(), (1, *_FRAME_SIZE, 3)
        )
        if pca and self.weights.digest != pca["weights_digest"]:
            raise InputError(
                f"The PCA was fitted on features from {pca['weights']}, but {self.weights.source} "
                f"contains other weights. Pass the matching file as {format_parameter('weights')}."
            )
        self._variables = jax.device_put(self.weights.variables, devices.get_replicated_sharding())

    def extract_features(
        self, videos: Sequence[VideoInput]
    ) -> Iterator[tuple[VideoInput, np.ndarray | UnreadableVideoError]]:
        """Yields each video with its float16 features of shape [T, 2048], or its decoding error.

        Args:
            videos: The videos to decode. T is a video's length in seconds, rounded up.
        """

        def iter_frames(video: VideoInput) -> Iterator[np.ndarray]:
            return iter_frames_per_second(video.iter_frames(1.0), _FRAME_SIZE)

        embed_frames = functools.partial(_cached_jit(_apply_inception), self._variables)
        with make_progress_bar("Extracting", len(videos), "video") as progress:
            for result in iter_frame_features(embed_frames, videos, iter_frames):
                yield result
                progress.update()

    def fit_pca(self, features: np.ndarray) -> Arrays:
        """Fits a whitening PCA, and returns it in the format of `shard_writer.read_pca`.

        Args:
            features: Inception features of shape [N, 2048].
        """
        return self.make_pca_arrays(fit_whitening(features, _PCA_COMPONENT_COUNT))

    def make_pca_arrays(self, whitening: Whitening) -> Arrays:
        """Returns `whitening` in the format of `shard_writer.read_pca`.

        Args:
            whitening: A whitening of this extractor's features. It is hashed together with the
                weights' digest to identify the feature space.
        """
        content = b"".join(
            [self.weights.digest.encode(), *(array.tobytes() for array in whitening)]
        )
        return {
            "mean": whitening.mean,
            "components": whitening.components,
            "variances": whitening.variances,
            "space": np.array(hashlib.sha256(content).hexdigest()[:_FEATURE_SPACE_ID_LENGTH]),
            "weights": np.array(self.weights.source),
            "weights_digest": np.array(self.weights.digest),
        }


def pca_to_whitening(pca: Arrays) -> Whitening:
    """Converts `pca` to a float32 `Whitening`.

    Args:
        pca: A PCA in the format of `shard_writer.read_pca`.
    """
    return Whitening(
        mean=pca["mean"].astype(np.float32, copy=False),
        components=pca["components"].astype(np.float32, copy=False),
        variances=pca["variances"].astype(np.float32, copy=False),
    )


def compute_codes(pca: Arrays, features: np.ndarray) -> np.ndarray:
    """Whitens and quantizes features into a record's uint8 codes, of shape [T, D].

    Args:
        pca: A PCA with D components, in the format of `shard_writer.read_pca`.
        features: Inception features of shape [T, 2048].
    """
    return quantize(pca_to_whitening(pca).apply(features.astype(np.float32)))


def _apply_inception(variables: Variables, frames: jax.Array) -> jax.Array:
    """Maps uint8 frames of shape [B, H, W, 3] to float16 features of shape [B, 2048]."""
    images = (frames / 127.5 - 1).astype(backend.get_compute_dtype())
    features: Any = InceptionV3().apply(variables, images)
    return features.astype("float16")
