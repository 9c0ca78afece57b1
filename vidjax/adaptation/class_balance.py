"""Tests, without labels, whether a shifted stream spans the source's classes.

Moment matching assumes that it does. Otherwise, matching removes the class along with the shift.
The unadapted predictions cannot decide this, because a severe shift collapses them onto one class.

The test matches only the early layers, and measures the last ones, whose channels are selective for
classes. If the stream differs from the source only by a shift that matching corrects, those
channels regain their source variances, and the predictions are confident and diverse. A stream that
shows the classes one after another is rejected too, since its recent videos share a class.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_pipelines.common.types import Arrays, HostBatch
from vidjax.adaptation.moment_matching import (
    compute_variance_floor,
    list_early_layers,
    make_matching_hook,
)
from vidjax.adaptation.views import record_center_moments
from vidjax.inference import Model
from vidjax.numerics.types import ClipBatch, ModelState, Params, PyTree
from vidjax.numerics.vectors import l2_normalize
from vidjax.runs.activation_statistics import SourceMoments
from vidjax.runtime import backend

_TESTED_LAYER_FRACTION = 0.25
_MIN_VIDEO_COUNT = 8
_NEGLIGIBLE_DISCREPANCY = 0.03
"""A discrepancy after matching that is accepted however little of it matching has removed."""
_MAX_SERIAL_CORRELATION = 0.04
# The limits at which the variances are sufficient evidence.
_MAX_DISCREPANCY = 0.22
_MAX_REMAINING_FRACTION = 0.25
_MAX_DISCREPANCY_PER_INFORMATION = 0.9
# The limits at which the predictions are sufficient evidence.
_MIN_INFORMATION = 0.24
_MAX_IMBALANCE_PER_INFORMATION = 0.25
_MAX_DISCREPANCY_WITH_BALANCED_PREDICTIONS = 0.5


class ClassBalanceGuard:
    """Collects the evidence from which `is_stream_balanced` decides whether to adapt.

    A shift's memory has these entries, whose keys are stored in adapter files:
        "videos": The number of videos.
        "early": The memory of `make_matching_hook` for the early layers.
        "unmatched", "matched": The last layers' statistics, from `update_statistics`, without and
            with matching of the early layers.
        "predictions": The mean "probabilities" and "entropy" with that matching.
    """

    def __init__(self, model: Model, source_moments: SourceMoments, window_size: int) -> None:
        """Initializes the guard.

        Args:
            model: The source model. Gradient steps would hide a missing class from the test.
            source_moments: The model's activation statistics on the training set.
            window_size: The approximate number of recent videos that the statistics span.
        """
        self._model = model
        self._source_moments = source_moments
        self._window_size = window_size
        layer_count = math.ceil(_TESTED_LAYER_FRACTION * len(source_moments.layers))
        variances = [moments[1] for moments in source_moments.layers.values()][-layer_count:]
        self._floors = np.hstack([np.full(len(x), compute_variance_floor(x)) for x in variances])
        self._source_variances = np.hstack(variances) + self._floors
        measure = functools.partial(_measure_last_layers, model, source_moments, layer_count)
        self._measure = backend.jit(backend.use_precision(model.network.dtype)(measure))

    def init_memory(self) -> PyTree:
        """Returns the memory of a newly detected shift."""
        source = self._source_moments
        early_moments = {name: source.layers[name] for name in list_early_layers(source)}
        statistics = init_statistics(len(self._source_variances))
        return {
            "videos": np.zeros((), int),
            "early": {"stream": early_moments, "covariance": source.covariance},
            "unmatched": statistics,
            "matched": statistics,
            "predictions": {
                "probabilities": np.zeros(len(self._model.spec.classes)),
                "entropy": np.zeros(()),
            },
        }

    def update(self, memory: PyTree, example: HostBatch) -> PyTree:
        """Returns `memory` with one more video, or unchanged if its activations are not finite.

        Args:
            memory: The memory of the video's shift.
            example: A result of `read_example`.
        """
        video_count = memory["videos"] + 1
        weight = 1 / min(video_count, self._window_size)
        clips = {name: example[name] for name in ("center", "size")}
        early_memory, moments, probabilities = jax.device_get(
            self._measure(
                self._model.params, self._model.state, memory["early"], clips, np.float32(weight)
            )
        )
        if not all(np.isfinite(x).all() for x in moments.values()):
            return memory
        statistics = {
            name: update_statistics(
                memory[name],
                mean=mean / np.sqrt(self._source_variances),
                variance=(variance + self._floors) / self._source_variances,
                weight=weight,
            )
            for name, (mean, variance) in moments.items()
        }
        predictions = {
            name: (1 - weight) * memory["predictions"][name] + weight * value
            for name, value in (
                ("probabilities", probabilities),
                ("entropy", compute_normalized_entropy(probabilities)),
            )
        }
        return {
            "videos": video_count,
            "early": early_memory,
            "predictions": predictions,
            **statistics,
        }


def is_stream_balanced(memory: PyTree) -> bool:
    """Returns whether a stream is shuffled, and its variances or predictions show all classes.

    Args:
        memory: The memory of a shift. See `ClassBalanceGuard`.
    """
    is_shuffled = memory["matched"]["serial_correlation"] < _MAX_SERIAL_CORRELATION
    if memory["videos"] < _MIN_VIDEO_COUNT or not is_shuffled:
        return False
    before, after = (compute_discrepancy(memory[name]) for name in ("unmatched", "matched"))
    stream_entropy = compute_normalized_entropy(memory["predictions"]["probabilities"])
    # The mutual information of videos and predictions. It is low if matching has removed a class.
    information = stream_entropy - memory["predictions"]["entropy"]
    max_discrepancy = min(
        _MAX_DISCREPANCY,
        _MAX_REMAINING_FRACTION * before,
        _MAX_DISCREPANCY_PER_INFORMATION * information,
    )
    has_balanced_predictions = (
        information > _MIN_INFORMATION
        and 1 - stream_entropy < _MAX_IMBALANCE_PER_INFORMATION * information
    )
    if has_balanced_predictions:
        max_discrepancy = _MAX_DISCREPANCY_WITH_BALANCED_PREDICTIONS
    return bool(after < max(max_discrepancy, _NEGLIGIBLE_DISCREPANCY))


def compute_normalized_entropy(probabilities: np.ndarray) -> float:
    """Returns an entropy as a fraction of the uniform distribution's.

    Args:
        probabilities: A distribution, of shape [K].
    """
    return float(-probabilities @ np.log(probabilities.clip(1e-30)) / np.log(len(probabilities)))


def init_statistics(channel_count: int) -> Arrays:
    """Returns the statistics of no videos. See `update_statistics`.

    Args:
        channel_count: The number of channels, C.
    """
    zeros = np.zeros(channel_count)
    return {
        "mean": zeros,
        "variance": zeros,
        "scatter": np.zeros(()),
        "mean_profile": zeros,
        "last_profile": zeros,
        "serial_correlation": np.zeros(()),
    }


def update_statistics(
    statistics: Arrays, mean: np.ndarray, variance: np.ndarray, weight: float
) -> Arrays:
    """Adds a video to moving averages, by Welford's algorithm.

    Args:
        statistics: The channels' pooled "mean" and "variance", of shape [C], and "scatter": the
            mean distance of a video's variances from the pooled ones, relative to them and without
            the gain that all channels share. One outlier would dominate a mean square. A profile is
            a video's centered log variances, and "serial_correlation" is the mean cosine of
            consecutive profiles around "mean_profile".
        mean: The video's mean, in source standard deviations, of shape [C].
        variance: The video's positive variance, relative to the source's, of shape [C].
        weight: The video's weight in the averages. It is 1 for the first video.

    Returns:
        The new statistics.
    """
    mean_offset = mean - statistics["mean"]
    variance_offset = variance + (1 - weight) * mean_offset**2 - statistics["variance"]
    pooled_variance = statistics["variance"] + weight * variance_offset
    video_scatter = np.sqrt(1 - weight) * np.std(variance_offset / pooled_variance)
    profile = np.log(variance) - np.log(variance).mean()
    mean_profile = (1 - weight) * statistics["mean_profile"] + weight * profile
    directions = l2_normalize(np.stack([profile, statistics["last_profile"]]) - mean_profile, 1e-9)
    cosine = directions[0] @ directions[1]
    return {
        "mean": statistics["mean"] + weight * mean_offset,
        "variance": pooled_variance,
        "scatter": (1 - weight) * statistics["scatter"] + weight * video_scatter,
        "mean_profile": mean_profile,
        "last_profile": profile,
        "serial_correlation": (1 - weight) * statistics["serial_correlation"] + weight * cosine,
    }


def compute_discrepancy(statistics: Arrays) -> float:
    """Returns the squared distance of a stream from the source, relative to the stream's scatter.

    The distance compares the channels' log variances, and ignores a gain that all channels share.
    For N independent source videos the result is about 1 / N, so a short stream is no evidence. For
    near-identical videos it is large.

    Args:
        statistics: A result of `update_statistics`.
    """
    squared_scatter = max(float(statistics["scatter"]) ** 2, 1e-12)
    return float(np.log(statistics["variance"]).var()) / squared_scatter


def _measure_last_layers(
    model: Model,
    source_moments: SourceMoments,
    layer_count: int,
    params: Params,
    state: ModelState,
    early_memory: PyTree,
    clips: ClipBatch,
    weight: Array,
) -> tuple[PyTree, dict[str, Array], Array]:
    """Measures one video.

    Returns:
        The new early memory, the "unmatched" and "matched" moments, of shape [2, C], and the
        softmax of the matched logits, of shape [K].
    """
    hook, updates = make_matching_hook(
        source_moments, early_memory, jnp.full(2, weight), blend_weights=jnp.ones(2)
    )
    unmatched_moments, _ = record_center_moments(model, params, state, clips)
    matched_moments, logits = record_center_moments(model, params, state, clips, hook)
    moments = {"unmatched": unmatched_moments, "matched": matched_moments}
    last_moments = {name: jnp.hstack(x[-layer_count:]) for name, x in moments.items()}
    return early_memory | updates, last_moments, jax.nn.softmax(logits).mean(0)
