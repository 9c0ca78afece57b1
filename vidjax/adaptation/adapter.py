"""Online test-time adaptation of a video classifier."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.common.types import HostBatch, PathLike
from data_pipelines.datasets.inference_inputs import (
    Videos,
    find_inputs,
    report_skipped_videos,
    skip_unreadable_video,
)
from data_pipelines.decoding.base import UnreadableVideoError
from vidjax.adaptation.baselines import BASELINES, Norm
from vidjax.adaptation.class_balance import ClassBalanceGuard, is_stream_balanced
from vidjax.adaptation.config import get_method_name, is_guarded, make_adaptation_config
from vidjax.adaptation.shift_detector import ShiftDetector
from vidjax.adaptation.source_statistics import (
    SIGNATURE_LAYER_COUNT,
    compute_signatures,
    estimate_source_moments,
)
from vidjax.adaptation.state_file import AdapterHeader, read_adapter, write_adapter
from vidjax.adaptation.stream import iter_readable_batches
from vidjax.adaptation.views import (
    classify_batch,
    is_blank_example,
    read_example,
    record_center_moments,
)
from vidjax.adaptation.vitta import Vitta
from vidjax.configuration import Config
from vidjax.distributed import devices
from vidjax.inference import Model, load
from vidjax.inference.predictions import (
    check_prediction_options,
    get_ensemble_classes,
    get_top_labels,
)
from vidjax.inference.video_forward import get_input_spec
from vidjax.numerics.trees import compute_tree_digest, flatten_by_path
from vidjax.numerics.types import ClipBatch, ModelState, Params, PyTree, Variables
from vidjax.runs.activation_statistics import SourceMoments
from vidjax.runtime import backend

_DEFAULT_SHIFT_STRENGTH = 3.0
"""The strength of a large shift, which is assumed when the shift detector is disabled."""


class SourcePrediction(NamedTuple):
    """The unadapted model's outputs for one video.

    Attributes:
        probabilities: Class probabilities of shape [K].
        variances: The channel variances of each signature layer, each of shape [1, C].
    """

    probabilities: np.ndarray
    variances: list[np.ndarray]


class AdaptedPrediction(NamedTuple):
    """An adapter's output for one video.

    Attributes:
        probabilities: Class probabilities of shape [K].
        is_adapted: False if `probabilities` are the unadapted model's.
    """

    probabilities: np.ndarray
    is_adapted: bool


class Adapter:
    """Adapts a copy of a classifier's weights to a stream of unlabeled videos.

    Attributes:
        model: The source model, which is never modified.
        config: The adaptation config.
        video_count: The number of videos processed since the last `reset`.
    """

    def __init__(
        self, model: Model | PathLike, method: str | Config = "vitta", **settings: Any
    ) -> None:
        """Initializes the adapter.

        Args:
            model: A video classifier, or the path of its run.
            method: The name of an adaptation method, or a complete adaptation config.
            **settings: Config overrides for a named method. See docs/reference/config.md.

        Raises:
            InputError: If `model` is not a video classifier, or the config is invalid.
        """
        self.model = load_classifier(model)
        self.config = config = (
            method if isinstance(method, Config) else make_adaptation_config(method, settings)
        )
        network = self.model.network
        self._run_source_model = backend.jit(functools.partial(_run_source_model, self.model))
        self._source_moments: SourceMoments | None = None
        self._method: Norm | Vitta
        self._state: PyTree
        self._memories: dict[int, PyTree]
        self._detector: ShiftDetector
        self._guard: ClassBalanceGuard | None = None
        self._guard_memories: dict[int, PyTree]
        if baseline_class := BASELINES.get(get_method_name(config)):
            self._method = baseline_class(self.model, config)
        else:
            stored_moments = self.model.source_moments if config.statistics == "stored" else None
            if stored_moments is None and config.statistics == "stored":
                log.warning(
                    "The run has no stored activation statistics. "
                    "Using BatchNorm's running statistics instead."
                )
            self._source_moments = stored_moments or estimate_source_moments(
                network, self.model.params, self.model.state
            )
            self._method = Vitta(self.model, self._source_moments, config)
            if is_guarded(config):
                self._guard = ClassBalanceGuard(self.model, self._source_moments, config.memory)
        self._source_variables = {
            "params": self.model.params,
            "batch_stats": self.model.state["batch_stats"],
        }
        run_step = backend.use_precision(network.dtype)(functools.partial(_run_step, self._method))
        self._run_step = backend.jit(run_step, donate_argnums=(1, 2))
        self.reset()

    @property
    def params(self) -> Params:
        """A host copy of the current parameters."""
        return jax.tree.map(np.array, (self._source_variables | self._state)["params"])

    def reset(self) -> None:
        """Discards the adapted state and returns to the source model."""
        self.video_count = 0
        self._reset_state()

    def step(self, video: Videos, fps: float | None = None, top: int = 5) -> dict[str, Any]:
        """Adapts to one video and then classifies it.

        Args:
            video: A path, or a uint8 array of shape [T, H, W, 3].
            fps: The frame rate of an array or an image sequence.
            top: The number of classes to return.

        Returns:
            The "video" and "labels" of `Model.predict`, the source model's labels as
            "unadapted", and "adapted", which is False if the source model classified the video.
            A truncated or corrupt video also has "damaged", with the reason.

        Raises:
            InputError: If the video is unreadable. The adapter's state is then unchanged.
        """
        return self._adapt_and_predict(video, fps, top, is_single_video=True)[0]

    def stream(
        self, videos: Videos, fps: float | None = None, top: int = 5
    ) -> list[dict[str, Any]]:
        """Adapts to videos in order, `config.batch_size` at a time. Skips unreadable ones.

        Args:
            videos: Paths, directories, or uint8 arrays of shape [T, H, W, 3].
            fps: The frame rate of arrays and image sequences.
            top: The number of classes to return per video.

        Returns:
            One result per readable video, in the format of `step`.
        """
        return self._adapt_and_predict(videos, fps, top, is_single_video=False)

    def adapt_batch(
        self, examples: Sequence[HostBatch], source_predictions: Sequence[SourcePrediction]
    ) -> list[AdaptedPrediction]:
        """Adapts to one batch and returns a prediction per example.

        Args:
            examples: Results of `read_example`.
            source_predictions: The result of `predict_unadapted` for `examples`.
        """
        predictions = [
            AdaptedPrediction(source.probabilities, is_adapted=False)
            for source in source_predictions
        ]
        # Videos are stacked only if they have the same shift and the same number of views.
        groups: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, (example, source) in enumerate(zip(examples, source_predictions, strict=True)):
            is_finite = all(np.isfinite(x).all() for x in (source.probabilities, *source.variances))
            if not is_finite or is_blank_example(example, get_input_spec(self.model.network)):
                continue
            if (shift_index := self._detect_shift(source)) is not None:
                groups[shift_index, len(example["frames"])].append(index)
        for (shift_index, _), group_indices in groups.items():
            is_balanced = self._update_guard(shift_index, [examples[i] for i in group_indices])
            for indices in _split_into_batches(group_indices, self.config.batch_size):
                batch = jax.tree.map(lambda *x: np.stack(x), *(examples[i] for i in indices))
                batch_probabilities = self._adapt_to_shift(
                    shift_index, batch, stream_position=self.video_count + indices[0]
                )
                if not np.isfinite(batch_probabilities).all():
                    log.warning(
                        "Discarding an adaptation step with non-finite outputs. "
                        "Try a lower learning_rate."
                    )
                elif is_balanced:
                    for index, probabilities in zip(indices, batch_probabilities, strict=True):
                        predictions[index] = AdaptedPrediction(probabilities, is_adapted=True)
        self.video_count += len(examples)
        if self.config.episodic:
            self._reset_state()
        return predictions

    def predict_unadapted(self, examples: Sequence[HostBatch]) -> list[SourcePrediction]:
        """Runs the source model on each example.

        Args:
            examples: Results of `read_example`.
        """
        inputs = ({name: x[name] for name in ("frames", "center", "size")} for x in examples)
        outputs = jax.device_get(
            [self._run_source_model(self.model.params, self.model.state, x) for x in inputs]
        )
        return [SourcePrediction(*output) for output in outputs]

    def save(self, path: PathLike) -> None:
        """Writes the adapted state to a file, for `restore`.

        Args:
            path: The .npz file to write. Only a saved adapter is overwritten.
        """
        header = AdapterHeader(
            model_digest=compute_tree_digest(self.model.params),
            config=self._method_config,
            video_count=self.video_count,
            shift_indices=list(self._memories),
            guarded_shift_indices=list(self._guard_memories),
        )
        state = {
            "state": self._state,
            "memories": self._memories,
            "guards": self._guard_memories,
            "shifts": self._detector.to_arrays(),
        }
        write_adapter(path, header, state)

    def restore(self, path: PathLike) -> None:
        """Loads an adapted state, so that the stream continues where it was saved.

        Args:
            path: A file written by `save`.

        Raises:
            InputError: If the file is corrupt, or was saved with another model or config.
        """
        header, arrays = read_adapter(path)
        if header.model_digest != compute_tree_digest(self.model.params):
            raise InputError(f"{path} was adapted from another model's weights.")
        for key, value in self._method_config.items():
            if header.config.get(key, value) != value:
                raise InputError(
                    f"{path} was saved with {key}={header.config[key]}, "
                    f"but this adapter has {key}={value}."
                )
        memories = {shift_index: self._init_memory() for shift_index in header.shift_indices}
        guard_memories = {
            shift_index: self._guard.init_memory()
            for shift_index in header.guarded_shift_indices
            if self._guard
        }
        target_tree = {
            "state": self._method.init(),
            "memories": memories,
            "guards": guard_memories,
            "shifts": self._detector.to_arrays(),
        }
        leaves = [arrays[name] for name in flatten_by_path(target_tree)]
        restored = jax.tree.unflatten(jax.tree.structure(target_tree), leaves)
        self._state, self._memories = _copy_to_devices((restored["state"], restored["memories"]))
        self._guard_memories = restored["guards"]
        self._detector = ShiftDetector.from_arrays(restored["shifts"])
        self.video_count = header.video_count

    @property
    def _method_config(self) -> dict[str, Any]:
        """The flat config without the keys that describe the stream."""
        flat_config = self.config.to_flat_dict()
        return {key: value for key, value in flat_config.items() if not key.startswith("stream.")}

    def _reset_state(self) -> None:
        self._state = _copy_to_devices(self._method.init())
        self._memories = {}
        self._guard_memories = {}
        signature_dim = len(self._source_moments.signature_mean) if self._source_moments else 0
        self._detector = ShiftDetector.create_empty(signature_dim)

    def _detect_shift(self, prediction: SourcePrediction) -> int | None:
        """Returns the index of the video's shift, or None if the video appears clean."""
        moments = self._source_moments
        if not (moments and self.config.gate):
            return 0
        signature = compute_signatures(prediction.variances, moments.layers)[0]
        whitened = (signature - moments.signature_mean) @ moments.signature_scaling
        assignment = self._detector.assign_cluster(whitened, moments.clean_radius)
        if assignment and assignment.is_new:
            self._memories.pop(assignment.cluster_index, None)
            self._guard_memories.pop(assignment.cluster_index, None)
        return None if assignment is None else assignment.cluster_index

    def _update_guard(self, shift_index: int, examples: Sequence[HostBatch]) -> bool:
        """Adds videos to a shift's evidence, and returns whether to use its adapted predictions."""
        if self._guard is None:
            return True
        memory = self._guard_memories.get(shift_index) or self._guard.init_memory()
        for example in examples:
            memory = self._guard.update(memory, example)
        self._guard_memories[shift_index] = memory
        return is_stream_balanced(memory)

    def _adapt_to_shift(
        self, shift_index: int, batch: HostBatch, stream_position: int
    ) -> np.ndarray:
        """Runs the method's step on a batch, and returns probabilities of shape [B, K]."""
        batch = {**batch, "strength": self._get_shift_strength(shift_index)}
        key = np.array([self.config.seed, stream_position], np.uint32)
        memory = self._memories.pop(shift_index, None) or self._init_memory()
        self._state, self._memories[shift_index], probabilities = self._run_step(
            self._source_variables, self._state, memory, batch, key
        )
        return np.asarray(probabilities)

    def _get_shift_strength(self, shift_index: int) -> np.float32:
        if self._guard:  # The guard waits for enough videos, so matching needs no ramp-up.
            return np.float32(np.inf)
        if self._detector.counts[shift_index] > 0:
            return np.float32(np.linalg.norm(self._detector.centroids[shift_index]))
        return np.float32(_DEFAULT_SHIFT_STRENGTH)

    def _init_memory(self) -> PyTree:
        return _copy_to_devices(self._method.init_memory())

    def _adapt_and_predict(
        self, videos: Videos, fps: float | None, top: int, is_single_video: bool
    ) -> list[dict[str, Any]]:
        check_prediction_options(top, None, None)
        short_side = get_input_spec(self.model.network).short_side
        classes = self.model.spec.classes
        inputs, skipped_videos = find_inputs(videos, short_side, fps)
        if is_single_video and len(inputs) > 1:
            raise InputError(f"`step` accepts one video, got {len(inputs)}. Use `stream` instead.")
        canvas_side = max([short_side, *(video.short_side for video in inputs)])
        first_position = self.video_count

        def read_input(index: int) -> HostBatch:
            try:
                return read_example(
                    self.model,
                    self.config,
                    inputs[index],
                    stream_position=first_position + index,
                    canvas_side=canvas_side,
                )
            except UnreadableVideoError as error:
                return skip_unreadable_video(
                    inputs[index], error, skip_explicit=not is_single_video
                )

        results = []
        for indices, examples in iter_readable_batches(
            read_input, len(inputs), self.config.batch_size, skipped_videos=skipped_videos
        ):
            source_predictions = self.predict_unadapted(examples)
            predictions = self.adapt_batch(examples, source_predictions)
            for index, source, adapted in zip(
                indices, source_predictions, predictions, strict=True
            ):
                results.append(
                    {
                        "video": inputs[index].id,
                        "labels": get_top_labels(adapted.probabilities, classes, top),
                        "unadapted": get_top_labels(source.probabilities, classes, top),
                        "adapted": adapted.is_adapted,
                        **inputs[index].damage.to_result_fields(),
                    }
                )
        report_skipped_videos(skipped_videos, len(results))
        return results


def load_classifier(model: Any) -> Model:
    """Returns `model` as a video classifier, loading it if necessary.

    Args:
        model: A loaded model, or anything that `load` accepts.

    Raises:
        InputError: If the model has no classes, or its input is not video.
    """
    model = model if hasattr(model, "spec") else load(model)
    get_ensemble_classes([model.spec])  # Raises unless the model is a classifier.
    if not isinstance(model, Model):
        raise InputError(
            "Adaptation requires a video classifier, but this model accepts YouTube-8M features."
        )
    return model


def _split_into_batches(indices: list[int], batch_size: int) -> Iterator[list[int]]:
    """Splits a group of any size into powers of two, which limits recompilation."""
    while indices:
        size = batch_size if len(indices) == batch_size else 1 << (len(indices).bit_length() - 1)
        yield indices[:size]
        indices = indices[size:]


def _copy_to_devices(tree: PyTree) -> PyTree:
    """Returns a copy that the step may donate.

    The copy has the sharding of the step's outputs. Otherwise the step would compile twice.
    """
    return jax.tree.map(
        lambda x: jax.device_put(np.array(x), devices.get_replicated_sharding()), tree
    )


def _run_step(
    method: Norm | Vitta,
    source_variables: Variables,
    state: PyTree,
    memory: PyTree,
    batch: ClipBatch,
    key: Array,
) -> tuple[PyTree, PyTree, Array]:
    """Runs `method.step`. `state` overrides the updated collections of `source_variables`."""
    new_state, memory, probabilities = method.step(source_variables | state, memory, batch, key)
    return {name: new_state[name] for name in state}, memory, probabilities


def _run_source_model(
    model: Model, params: Params, state: ModelState, example: ClipBatch
) -> tuple[Array, list[Array]]:
    """Returns one video's probabilities and its signature layers' channel variances."""
    batch = {name: example[name][None] for name in ("frames", "size")}
    # The compiler removes the layers after the signature layers.
    moments = record_center_moments(model, params, state, example)[0][:SIGNATURE_LAYER_COUNT]
    return classify_batch(model, params, state, batch)[0], [x[1:] for x in moments]
