"""A TensorFlow 2 port of the YouTube-8M starter code: its readers, two models and training step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from data_pipelines.youtube8m.quantization import dequantize

FEATURE_DIMS = {"rgb": 1024, "audio": 128}
CLASS_COUNT = 3862
MAX_FRAME_COUNT = 300
_EPSILON = 1e-5


def make_dataset(
    shards: list[str],
    has_frames: bool,
    batch_size: int,
    reader_count: int | None,
    is_multi_hot: bool = True,
) -> tf.data.Dataset:
    """Returns unshuffled batches of float features [B, T, D], frame counts [B] and labels."""
    records = tf.data.TFRecordDataset(shards, num_parallel_reads=reader_count)
    autotune = tf.data.AUTOTUNE
    context_specs = {
        "id": tf.io.FixedLenFeature([], tf.string),
        "labels": tf.io.VarLenFeature(tf.int64),
    }

    def parse_video_level(payloads: tf.Tensor) -> tuple[tf.Tensor, ...]:
        float_specs = {
            f"mean_{key}": tf.io.FixedLenFeature([dim], tf.float32)
            for key, dim in FEATURE_DIMS.items()
        }
        parsed = tf.io.parse_example(payloads, context_specs | float_specs)
        features = tf.concat([parsed[key] for key in float_specs], axis=1)[:, None]
        labels = parsed["labels"]
        labels = (
            tf.sparse.to_indicator(labels, CLASS_COUNT)
            if is_multi_hot
            else tf.sparse.to_dense(labels, -1)
        )
        return features, tf.ones([batch_size], tf.int32), labels

    def parse_frame_level(payload: tf.Tensor) -> tuple[tf.Tensor, ...]:
        sequence_specs = {key: tf.io.FixedLenSequenceFeature([], tf.string) for key in FEATURE_DIMS}
        parsed_context, parsed = tf.io.parse_single_sequence_example(
            payload, context_specs, sequence_specs
        )
        modalities = [
            tf.cast(tf.io.decode_raw(parsed[key], tf.uint8), tf.float32) for key in FEATURE_DIMS
        ]
        features = dequantize(tf.concat(modalities, axis=1))
        labels = parsed_context["labels"].values
        if is_multi_hot:
            labels = tf.scatter_nd(labels[:, None], tf.ones_like(labels), [CLASS_COUNT]) > 0
        frame_count = tf.shape(features)[0]
        return tf.pad(features, [[0, MAX_FRAME_COUNT - frame_count], [0, 0]]), frame_count, labels

    if has_frames:
        return (
            records.repeat().map(parse_frame_level, autotune).batch(batch_size).prefetch(autotune)
        )
    return records.repeat().batch(batch_size).map(parse_video_level, autotune).prefetch(autotune)


class StarterModel(tf.Module):
    """A mixture of experts, preceded by DBoF's layers if vidjax's `params` contain them."""

    def __init__(self, params: Any, config: Any, dtype: str) -> None:
        def stack_class_major(name: str) -> tf.Variable:
            arrays = [x for key, x in sorted(params["classes_head"].items()) if name in key]
            return tf.Variable(np.stack(arrays, -1).reshape(*arrays[0].shape[:-1], -1))

        self._gates, self._experts, self._biases = map(
            stack_class_major, ("gate", "expert", "bias")
        )
        self._dbof = {
            layer: {name: tf.Variable(np.array(x)) for name, x in layer_params.items()}
            for layer, layer_params in params.get("backbone", {}).get("dbof", {}).items()
        }
        self._running_moments = {
            layer: [tf.Variable(layer_params["bias"], trainable=False) for _ in range(2)]
            for layer, layer_params in self._dbof.items()
            if "scale" in layer_params
        }
        self._frame_count = config.input.frames
        self._l2 = config.classifier.l2
        self._dtype = dtype

    def compute_loss(
        self, features: tf.Tensor, frame_counts: tf.Tensor, multi_hot: tf.Tensor
    ) -> tf.Tensor:
        """Returns the cross-entropy loss with L2 regularization."""
        x = (
            self._apply_dbof(features, frame_counts)
            if self._dbof
            else tf.nn.l2_normalize(features[:, 0], 1)
        )
        expert_count = self._biases.shape[0] // CLASS_COUNT
        gates = tf.nn.softmax(tf.reshape(self._matmul(x, self._gates), [-1, expert_count + 1]))
        experts = tf.sigmoid(
            tf.reshape(self._matmul(x, self._experts) + self._biases, [-1, expert_count])
        )
        probabilities = tf.reshape(
            tf.reduce_sum(gates[:, :expert_count] * experts, 1), [-1, CLASS_COUNT]
        )
        class_losses = -tf.math.log(
            tf.where(multi_hot, probabilities, 1 - probabilities) + _EPSILON
        )
        penalty = tf.nn.l2_loss(self._gates) + tf.nn.l2_loss(self._experts)
        return tf.reduce_mean(tf.reduce_sum(class_losses, 1)) + self._l2 * penalty

    def _apply_dbof(self, features: tf.Tensor, frame_counts: tf.Tensor) -> tf.Tensor:
        """Samples frames before normalizing them. The starter code normalizes first."""
        draws = tf.random.uniform([tf.shape(frame_counts)[0], self._frame_count])
        frame_indices = tf.cast(draws * tf.cast(frame_counts, tf.float32)[:, None], tf.int32)
        x = tf.nn.l2_normalize(tf.gather(features, frame_indices, batch_dims=1), 2)
        x = self._apply_batch_norm(tf.reshape(x, [-1, sum(FEATURE_DIMS.values())]), "input_norm")
        x = self._apply_layer(x, "projection")
        return self._apply_layer(
            tf.reduce_max(tf.reshape(x, [-1, self._frame_count, x.shape[1]]), 1), "hidden"
        )

    def _apply_layer(self, x: tf.Tensor, name: str) -> tf.Tensor:
        return tf.nn.relu6(
            self._apply_batch_norm(self._matmul(x, self._dbof[name]["kernel"]), f"{name}_norm")
        )

    def _apply_batch_norm(self, x: tf.Tensor, name: str) -> tf.Tensor:
        layer_params = self._dbof[name]
        y, *moments = tf.compat.v1.nn.fused_batch_norm(
            x[:, None, None], layer_params["scale"], layer_params["bias"], epsilon=_EPSILON
        )
        for running, moment in zip(self._running_moments[name], moments, strict=True):
            running.assign_add(0.1 * (moment - running))
        return tf.squeeze(y, [1, 2])

    def _matmul(self, x: tf.Tensor, kernel: tf.Variable) -> tf.Tensor:
        return tf.cast(tf.cast(x, self._dtype) @ tf.cast(kernel, self._dtype), tf.float32)


def make_training_step(model: StarterModel, config: Any, use_xla: bool) -> Callable[..., tf.Tensor]:
    """Returns an Adam step that clips each gradient separately and returns the loss."""
    optimizer_config = config.optimizer
    variables = model.trainable_variables
    learning_rate = (
        optimizer_config.learning_rate
        * (config.batch_size / optimizer_config.reference_batch) ** 0.5
    )
    # Unlike Keras's Adam, this one uses a single fused kernel per variable.
    adam = tf.compat.v1.train.AdamOptimizer(learning_rate)

    @tf.function(jit_compile=use_xla)
    def run_step(*batch: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = model.compute_loss(*batch)
        clipped = [
            tf.clip_by_norm(x, optimizer_config.clip_norm) for x in tape.gradient(loss, variables)
        ]
        adam.apply_gradients(zip(clipped, variables, strict=True))
        return loss

    return run_step
