"""The frozen network that computes ViSiL's region vectors, at one frame per second."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jax.typing import DTypeLike
from PIL import Image

from data_pipelines.common.errors import InputError
from data_pipelines.common.types import PathLike
from data_pipelines.decoding.base import Frame, UnreadableVideoError
from data_pipelines.decoding.jpeg import resize_to_rgb
from data_pipelines.sampling.fixed_rate import iter_clips_per_second, resize_and_center_crop
from data_pipelines.storage import cache
from data_pipelines.storage.paths import to_absolute_path
from data_pipelines.storage.serialization import decode_record, encode_record
from vidjax.distributed import devices
from vidjax.inference.frame_batching import iter_frame_features
from vidjax.inference.view_protocol import CENTER_CROP, WHOLE_FRAME
from vidjax.models import ImageResNet, InputSpec, ModelSpec, VideoNetwork
from vidjax.models.visil import NORM_EPSILON, pool_region_vectors
from vidjax.numerics.types import AnyArray, PyTree, Variables
from vidjax.numerics.vectors import l2_normalize
from vidjax.pretrained.hub import format_weights_parameter, load_image_weights
from vidjax.runtime import backend

DEFAULT_RESNET_WEIGHTS = "timm/resnet50.tv_in1k"
FrameTransform = Callable[[np.ndarray], np.ndarray]

_ApplyNetwork = Callable[[Variables, AnyArray], jax.Array]
_BLANK_STD_GRAY_LEVELS = 1.5
_RESNET_CHANNELS_PER_WIDTH = 4 + 8 + 16 + 32
_ESTIMATED_EMBEDDING_DIM = 512
_CLIP_SECONDS = 2


def _to_float16(vectors: jax.Array) -> jax.Array:
    return vectors.astype(jnp.float16)


class ExtractorSpec(msgspec.Struct, frozen=True):
    """Describes an extractor: an image ResNet-50, or a vidjax video network.

    Attributes:
        weights: The Hugging Face repository or the file of the ResNet's weights.
        digest: The digest of the weights. Empty until the weights are loaded.
        grid: The ResNet's number of regions per side.
        width: The number of channels in the ResNet's stem.
        size: The side of the ResNet's square input, in pixels.
        short_side: The short side that frames are resized to before cropping or resizing to `size`.
        network: A video network's `ModelSpec` as JSON, or None for the ResNet.
        view: "whole_frame" resizes the whole frame to the network's square input, so that the
            regions cover it at any aspect ratio. "center_crop" crops that square, as published.
    """

    weights: str = msgspec.field(name="weights", default=DEFAULT_RESNET_WEIGHTS)
    digest: str = msgspec.field(name="digest", default="")
    grid: int = msgspec.field(name="grid", default=3)
    width: int = msgspec.field(name="width", default=64)
    size: int = msgspec.field(name="size", default=224)
    short_side: int = msgspec.field(name="short_side", default=256)
    network: Mapping[str, Any] | None = msgspec.field(name="network", default=None)
    view: str = msgspec.field(name="view", default=WHOLE_FRAME)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "ExtractorSpec":
        """Decodes a stored spec.

        Args:
            fields: The stored fields. Format version 1 has no "view", and used the center crop.
        """
        return decode_record({"view": CENTER_CROP, **fields}, cls)

    @property
    def input(self) -> InputSpec:
        """The network's input format."""
        network_input = self.network and ModelSpec.from_json(self.network).input
        return network_input or InputSpec(
            frames=1, interval=1.0, size=self.size, short_side=self.short_side, modality="rgb"
        )

    @property
    def region_shape(self) -> tuple[int, int]:
        """The shape [R, D] of a frame's vectors. For a video network, D is an estimate."""
        if self.network:
            return 1, _ESTIMATED_EMBEDDING_DIM
        return self.grid**2, _RESNET_CHANNELS_PER_WIDTH * self.width

    @property
    def identity(self) -> str:
        """A fingerprint of the extractor's function, independent of the weights' location."""
        fields = encode_record(self) | {"weights": ""}
        if self.view == CENTER_CROP:
            del fields["view"]  # Indexes of format version 1 store this fingerprint.
        return cache.compute_fingerprint(fields)


class RegionExtractor:
    """Computes region vectors with a frozen network.

    Attributes:
        input: The network's input format.
        view: The `ExtractorSpec.view`.
    """

    def __init__(
        self,
        spec: ExtractorSpec | None = None,
        variables: Variables | None = None,
        weights: PathLike | None = None,
        config_key: str | None = None,
    ) -> None:
        """Creates an extractor. A ResNet's weights are loaded on first use.

        Args:
            spec: The network. The default is the ImageNet ResNet-50.
            variables: The variables of a video network.
            weights: A local file of the ResNet's weights, which overrides `spec.weights`.
            config_key: The config key that sets the weights, for error messages.
        """
        self._spec = spec or ExtractorSpec()
        self._variables = variables
        self._weights = weights
        self._config_key = config_key
        self.input = self._spec.input
        self.view = self._spec.view

    @property
    def spec(self) -> ExtractorSpec:
        """The spec, including its `digest`. Loads the weights if the digest is not yet known."""
        if not self._spec.digest:
            self._load_variables()
        return self._spec

    @property
    def interval(self) -> float:
        """The seconds between a clip's frames.

        A TANet's clips span a whole video, so they are shortened here to localize matches.
        """
        if self.input.interval <= 1:
            return self.input.interval
        return _CLIP_SECONDS / self.input.sampled_frame_count

    def iter_clips(
        self, frames: Iterable[Frame], transform: FrameTransform | None = None
    ) -> Iterator[np.ndarray]:
        """Yields the network's input for each second, as uint8 of shape [T, H, W, 3].

        Args:
            frames: A video's frames, in display order.
            transform: An augmentation to apply to each frame before resizing.
        """
        spec = self.input

        # Frames recur, since clips overlap and a frame may span several sample times.
        @functools.lru_cache(2 * spec.sampled_frame_count)
        def preprocess_frame(render: Callable[[], np.ndarray]) -> np.ndarray:
            rgb = transform(render()) if transform else render()
            if self.view == CENTER_CROP:
                return resize_and_center_crop(rgb, spec.short_side, spec.size)
            return resize_to_rgb(Image.fromarray(rgb), (spec.size, spec.size))

        for clip in iter_clips_per_second(frames, spec.sampled_frame_count, self.interval):
            yield np.stack([preprocess_frame(frame.render) for frame in clip])

    def extract_regions[Video](
        self,
        videos: Sequence[Video],
        read_clips: Callable[[Video], Iterable[np.ndarray]],
        postprocess: Callable[[jax.Array], jax.Array] = _to_float16,
    ) -> Iterator[tuple[Video, np.ndarray | UnreadableVideoError]]:
        """Yields each video with its vectors of shape [T, R, D], or with its decoding error.

        Args:
            videos: The videos, as values that `read_clips` accepts.
            read_clips: Returns a video's clips, in the format of `iter_clips`.
            postprocess: Transforms each batch of unit vectors, of shape [B, R, D], on the device.
                The vectors of a blank frame are zero.
        """
        if not videos:
            return iter(())
        apply_network = self._jitted_network
        return iter_frame_features(
            lambda clips: postprocess(apply_network(clips)),
            videos,
            read_clips,
            frames_per_example=self.input.sampled_frame_count,
        )

    def build_network(self, dtype: DTypeLike) -> tuple[_ApplyNetwork, PyTree]:
        """Returns the network as a pure function, and its variables.

        Args:
            dtype: The dtype to compute in.

        Returns:
            A function from variables and clips of shape [B, T, H, W, 3], with values in [0, 255],
            to vectors of shape [B, R, D]; and the variables to call it with.
        """
        if self._spec.network:
            network = VideoNetwork(ModelSpec.from_json(self._spec.network), dtype)
            return jax.jit(functools.partial(_apply_video_network, network)), self._variables
        function = _make_resnet_function(self._spec.width, self._spec.grid, jnp.dtype(dtype))
        variables = self._load_variables()
        return function, jax.tree.map(lambda x: x.astype(dtype) if x.ndim > 1 else x, variables)

    @functools.cached_property
    def _jitted_network(self) -> Callable[[AnyArray], jax.Array]:
        backend.enable_compilation_cache()
        if self._spec.network:
            dtype = backend.get_compute_dtype()
        else:
            dtype = backend.get_frozen_network_dtype()
        function, variables = self.build_network(dtype)
        variables = jax.device_put(variables, devices.get_replicated_sharding())
        return functools.partial(_cached_jit(function), variables)

    def _load_variables(self) -> PyTree:
        if self._variables is None:
            spec = self._spec
            has_moved = spec.weights.startswith("/") and not to_absolute_path(spec.weights).exists()
            default_source = DEFAULT_RESNET_WEIGHTS if has_moved and spec.digest else spec.weights
            network = ImageResNet(width=spec.width)
            loaded = load_image_weights(
                self._weights or default_source, network, (1, 1, 32, 32, 3), self._config_key
            )
            if spec.digest not in ("", loaded.digest):
                raise InputError(
                    f"Weights mismatch: the model was created with {spec.weights}, but "
                    f"{loaded.source} contains different weights. Specify the original file with "
                    f"{format_weights_parameter(self._config_key)}."
                )
            self._spec = msgspec.structs.replace(spec, weights=loaded.source, digest=loaded.digest)
            self._variables = loaded.variables
        return self._variables


_cached_jit = functools.lru_cache(2)(backend.jit)


@functools.cache
def _make_resnet_function(width: int, grid: int, dtype: DTypeLike) -> _ApplyNetwork:
    """Returns a cached function, so that a second model reuses the first one's compilation."""

    @jax.jit
    def apply_resnet(variables: Variables, clips: jax.Array) -> jax.Array:
        network = ImageResNet(width=width)
        images = (clips / 255 - network.pixel_statistics.mean) / network.pixel_statistics.std
        features: Any = network.apply(variables, images.astype(dtype))
        return _zero_blank_clips(clips, pool_region_vectors(features.stages, grid)[:, 0])

    return apply_resnet


def _apply_video_network(
    network: VideoNetwork, variables: Variables, clips: jax.Array
) -> jax.Array:
    outputs: Any = network.apply(variables, clips / 255)
    return _zero_blank_clips(clips, l2_normalize(outputs["embedding"], NORM_EPSILON)[:, None])


def _zero_blank_clips(clips: jax.Array, vectors: jax.Array) -> jax.Array:
    """Zeroes the [B, R, D] `vectors` of the [B, T, H, W, 3] `clips` whose frames are uniform."""
    spatial_std = clips[:, :, ::2, ::2].astype(jnp.float32).std((2, 3)).max((1, 2))
    return jnp.where(spatial_std[:, None, None] < _BLANK_STD_GRAY_LEVELS, 0, vectors)
