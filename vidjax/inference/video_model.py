"""The inference API of a trained video network."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from data_pipelines.common.errors import InputError
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.datasets.inference_inputs import Videos, to_video_list
from vidjax.configuration.defaults import MAX_CROP_COUNT
from vidjax.distributed import devices
from vidjax.inference.frame_batching import get_inference_batch_size
from vidjax.inference.predictions import (
    Embeddings,
    check_prediction_options,
    get_ensemble_classes,
    get_top_labels,
    make_embeddings,
    mark_damaged,
)
from vidjax.inference.text_embedding import TextEmbedder, parse_candidate_labels
from vidjax.inference.video_forward import (
    compute_view_outputs,
    get_input_spec,
)
from vidjax.inference.video_views import VideoOutputs, VideoProcessor
from vidjax.inference.view_protocol import WHOLE_FRAME, ViewProtocol
from vidjax.models import HeadSpec, ModelSpec, VideoNetwork
from vidjax.numerics.types import ClipBatch, ModelState, Params
from vidjax.runs.activation_statistics import SourceMoments
from vidjax.runtime import backend


class Model:
    """A video network with its weights, as `vidjax.load` returns it.

    A directory in `videos` expands to its readable videos, sorted by name. An unreadable file that
    is listed explicitly raises `InputError`.

    Attributes:
        spec: The architecture, input format and class names.
        params: The parameters. The encoder's parameters are at `params["backbone"]`.
        state: The non-trainable state, such as BatchNorm statistics.
        network: The Flax module, with its heads.
        encoder: The Flax module without its heads.
        clip_count: The number of evenly spaced clips per video.
        crop_count: If set, `predict` averages this many center crops per clip, and `embed` uses
            one. If None, the views cover the whole frame.
        source_moments: The activation statistics of the training data, if the run has them.
        squeeze: Whether wide frames are squeezed toward a square before they are cropped.
        text_embedder: The text encoder of an image-text model, or None.
    """

    def __init__(
        self,
        spec: ModelSpec,
        params: Params,
        state: ModelState,
        clip_count: int = 10,
        crop_count: int | None = None,
        precision: str = "auto",
        source_moments: SourceMoments | None = None,
        squeeze: bool = False,
        text_embedder: TextEmbedder | None = None,
    ) -> None:
        """Creates a model from a spec and its arrays.

        Args:
            spec: The architecture, input format and class names.
            params: The parameters.
            state: The non-trainable state.
            clip_count: The number of evenly spaced clips per video.
            crop_count: The number of center crops per clip in `predict`, or None to cover the
                whole frame.
            precision: The compute dtype: "bfloat16", "float32", or "auto" to choose by device.
            source_moments: The activation statistics that test-time adaptation aligns to.
            squeeze: Whether wide frames are squeezed toward a square before they are cropped.
            text_embedder: The text encoder of an image-text model.
        """
        self.spec = spec
        self.params = params
        self.state = state
        self.clip_count = clip_count
        self.crop_count = crop_count
        self.source_moments = source_moments
        self.squeeze = squeeze
        self.text_embedder = text_embedder
        self.network = VideoNetwork(spec, backend.get_compute_dtype(precision))
        self.encoder = self.network.without_heads()
        self._compute_outputs = backend.jit(
            functools.partial(compute_view_outputs, self.network if spec.classes else self.encoder),
            static_argnums=0,
            out_shardings=devices.get_replicated_sharding(),
        )

    @property
    def view_protocol(self) -> ViewProtocol:
        """The views of `predict`, which `clip_count` and `crop_count` select."""
        return ViewProtocol.create(WHOLE_FRAME, self.clip_count, self.crop_count, self.squeeze)

    def trace_network(self) -> None:
        """Traces the network, which fails if the arrays do not match the spec.

        `embed` and `predict` reuse the trace.
        """
        spec = get_input_spec(self.network)
        clip_shape = (spec.sampled_frame_count, spec.short_side, spec.short_side, 3)
        batch_size = get_inference_batch_size(self.clip_count * spec.sampled_frame_count)
        make_struct = functools.partial(jax.ShapeDtypeStruct, sharding=devices.get_batch_sharding())
        batch = {
            "frames": make_struct((batch_size, self.clip_count, *clip_shape), "uint8"),
            "size": make_struct((batch_size, 2), "int32"),
        }
        protocol = self.view_protocol.with_single_center_crop()
        self._compute_outputs.trace(protocol, self.params, self.state, batch)

    def embed(self, videos: Videos, fps: float | None = None) -> np.ndarray:
        """Computes each video's embedding, as evaluation does.

        Args:
            videos: Video files, directories, tables, or uint8 arrays of shape [T, H, W, 3].
            fps: The frame rate, in frames per second, of inputs without timestamps. Required for
                arrays. For frame directories, None means 25.

        Returns:
            A float32 array of shape [video_count, D]. Compare its rows by cosine similarity.
        """
        return self.embed_with_ids(videos, fps, skip_explicit=False).embeddings

    def embed_with_ids(
        self, videos: Videos, fps: float | None = None, skip_explicit: bool = True
    ) -> Embeddings:
        """Computes embeddings as `embed` does, and also returns the id of each row.

        Args:
            videos: Video files, directories, tables, or uint8 arrays of shape [T, H, W, 3].
            fps: The frame rate, in frames per second, of inputs without timestamps. Required for
                arrays. For frame directories, None means 25.
            skip_explicit: Whether to skip an unreadable file that is listed explicitly. If False,
                it raises `InputError`.

        Returns:
            A named tuple of `videos` (the N ids), `embeddings` (a float32 array of shape [N, D])
            and `skipped` (the id and reason of each unreadable video).
        """
        protocol = self.view_protocol.with_single_center_crop()
        processor = self._make_processor("embedding", protocol, skip_explicit)
        outputs = processor.compute_outputs(videos, fps)
        video_ids = [metadata["video"] for metadata in outputs.row_metadata]
        return make_embeddings(video_ids, outputs.values, outputs.skipped, outputs.damaged)

    def embed_text(self, texts: str | Sequence[str]) -> np.ndarray:
        """Embeds phrases in the space of `embed`, with the text encoder of an X-CLIP model.

        Args:
            texts: One phrase, or N phrases.

        Returns:
            A float32 array of shape [N, D]. Compare it with video embeddings by cosine similarity.

        Raises:
            InputError: If the model has no text encoder, or a phrase is too long.
        """
        return get_text_embedder(self).embed([texts] if isinstance(texts, str) else list(texts))

    def with_candidate_labels(self, candidate_labels: str | Sequence[str]) -> "Model":
        """Returns a zero-shot classifier, whose classes are defined by their names alone.

        Args:
            candidate_labels: At least two class names, as a list or a comma-separated string.

        Raises:
            InputError: If the model has no text encoder, or the names are not distinct.
        """
        classes = parse_candidate_labels(candidate_labels)
        head_params = get_text_embedder(self).make_head_params(classes)
        head = HeadSpec(len(classes), norms=("l2",))
        return Model(
            dataclasses.replace(self.spec, heads={"classes": head}, classes=classes),
            {**self.params, "classes_head": devices.replicate(head_params)},
            self.state,
            clip_count=self.clip_count,
            crop_count=self.crop_count,
            precision=np.dtype(self.network.dtype).name,
            squeeze=self.squeeze,
            text_embedder=self.text_embedder,
        )

    def predict(
        self,
        videos: Videos,
        fps: float | None = None,
        top: int = 5,
        window: float | None = None,
        stride: float | None = None,
        candidate_labels: str | Sequence[str] | None = None,
    ) -> list[dict[str, Any]]:
        """Predicts the classes of videos, or of sliding windows over them.

        Args:
            videos: Video files, directories, tables, or uint8 arrays of shape [T, H, W, 3].
            fps: The frame rate, in frames per second, of inputs without timestamps. Required for
                arrays. For frame directories, None means 25.
            top: The number of classes to return per video or window.
            window: The length of a sliding window, in seconds. If None, predicts once per video.
            stride: The time between the starts of consecutive windows, in seconds. If None, equals
                `window`.
            candidate_labels: Zero-shot class names, as for `with_candidate_labels`.

        Returns:
            One dict per video or window, with "video" (the id) and "labels" (a list of
            `{"label", "score"}` by descending score). A window also has "start" and "end", in
            seconds.

        Raises:
            InputError: If the model has no classes.
        """
        model = self if candidate_labels is None else self.with_candidate_labels(candidate_labels)
        return predict_ensemble(
            [model], videos, fps=fps, top=top, window=window, stride=stride, skip_explicit=False
        )

    def predict_probabilities(
        self,
        videos: Videos,
        fps: float | None,
        window: float | None,
        stride: float | None,
        skip_explicit: bool,
    ) -> VideoOutputs:
        """Computes the probability of every class for each video or window.

        Args:
            videos: Video files, directories, tables, or uint8 arrays of shape [T, H, W, 3].
            fps: The frame rate, in frames per second, of inputs without timestamps. Required for
                arrays. For frame directories, None means 25.
            window: The length of a sliding window, in seconds. If None, predicts once per video.
            stride: The time between the starts of consecutive windows, in seconds. If None, equals
                `window`.
            skip_explicit: Whether to skip an unreadable file that is listed explicitly. If False,
                it raises `InputError`.

        Returns:
            Outputs whose `values` have shape [row_count, C], in the order of `spec.classes`.
        """
        processor = self._make_processor("probabilities", self.view_protocol, skip_explicit)
        return processor.compute_outputs(videos, fps, window=window, stride=stride)

    def _make_processor(
        self, output_name: str, protocol: ViewProtocol, skip_explicit: bool
    ) -> VideoProcessor:
        # An example has one crop per clip, so the program does not depend on the crop count.
        compute_outputs = functools.partial(
            self._compute_outputs, protocol.with_single_center_crop(), self.params, self.state
        )

        def compute_output(batch: ClipBatch) -> tuple[jax.Array, jax.Array]:
            outputs = compute_outputs(batch)
            return outputs[output_name], outputs["activity"]

        return VideoProcessor(
            function=compute_output,
            spec=get_input_spec(self.network),
            protocol=protocol,
            is_multi_label=self.spec.multi_label and output_name == "probabilities",
            skip_explicit=skip_explicit,
        )


def get_text_embedder(model: object) -> TextEmbedder:
    """Returns a model's text encoder.

    Args:
        model: A loaded model of any family.

    Raises:
        InputError: If the model has none.
    """
    if not (isinstance(model, Model) and model.text_embedder):
        raise InputError(
            f"This model has no text encoder, which {format_parameter('candidate_labels')} and "
            "text embeddings require. Use an X-CLIP model by its Hub name, such as "
            "microsoft/xclip-base-patch32."
        )
    return model.text_embedder


def select_center_crops(model: object, crop_count: int | None) -> None:
    """Makes a loaded model use center crops instead of its own views.

    Args:
        model: A result of `vidjax.load`, which is modified in place.
        crop_count: The number of center crops per clip. If None, the model keeps its views.

    Raises:
        InputError: If `crop_count` is out of range, or `model` is not a video network.
    """
    if crop_count is None:
        return
    if not isinstance(model, Model):
        raise InputError("Center crops apply only to a video classifier or encoder.")
    if not 1 <= crop_count <= MAX_CROP_COUNT:
        raise InputError(
            f"{format_parameter('crops')} must be from 1 to {MAX_CROP_COUNT}, not {crop_count}."
        )
    model.crop_count = crop_count


def predict_ensemble(
    models: Sequence[Model],
    videos: Videos,
    fps: float | None,
    top: int,
    window: float | None,
    stride: float | None,
    skip_explicit: bool,
) -> list[dict[str, Any]]:
    """Predicts classes from the mean probabilities of several models.

    Args:
        models: Classifiers with the same classes.
        videos: Video files, directories, tables, or uint8 arrays of shape [T, H, W, 3].
        fps: The frame rate, in frames per second, of inputs without timestamps. Required for
            arrays. For frame directories, None means 25.
        top: The number of classes to return per video or window.
        window: The length of a sliding window, in seconds. If None, predicts once per video.
        stride: The time between the starts of consecutive windows, in seconds. If None, equals
            `window`.
        skip_explicit: Whether to skip an unreadable file that is listed explicitly. If False,
            it raises `InputError`.

    Returns:
        One dict per video or window, as from `Model.predict`.
    """
    if any(model.text_embedder and not model.spec.classes for model in models):
        raise InputError(
            "An image-text model has no classes of its own. Name them with "
            f"{format_parameter('candidate_labels')}."
        )
    classes = get_ensemble_classes([model.spec for model in models])
    check_prediction_options(top, window, stride)
    videos = to_video_list(videos)  # An iterator would be exhausted by the first model.
    model_outputs = [
        model.predict_probabilities(
            videos, fps=fps, window=window, stride=stride, skip_explicit=skip_explicit
        )
        for model in models
    ]
    row_metadata = model_outputs[0].row_metadata
    if any(outputs.row_metadata != row_metadata for outputs in model_outputs):
        raise InputError("The videos changed while they were being read. Try again.")
    mean_probabilities = np.mean([outputs.values for outputs in model_outputs], axis=0)
    predictions = [
        {**metadata, "labels": get_top_labels(probabilities, classes, top)}
        for metadata, probabilities in zip(row_metadata, mean_probabilities, strict=True)
    ]
    return mark_damaged(predictions, model_outputs[0].damaged)
