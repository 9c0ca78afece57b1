"""The training state, and the pure functions that initialize and update it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from data_pipelines.common.errors import InputError
from vidjax.distributed.sharding import ShardingPlan
from vidjax.interfaces.method import Aux, Method
from vidjax.numerics.trees import partition_tree
from vidjax.numerics.types import ModelState, Params, PyTree
from vidjax.runtime import backend
from vidjax.training.remat import rematerialize_blocks


class TrainState(NamedTuple):
    """The arrays that a training step updates.

    Attributes:
        step: The number of completed steps, as an int32 scalar.
        params: The model's parameters, including frozen ones.
        model_state: The method's non-trainable state.
        optimizer_state: The optimizer's state.
    """

    step: Array
    params: Params
    model_state: ModelState
    optimizer_state: optax.OptState


@dataclass(frozen=True)
class Learner:
    """A method with its optimizer. All randomness derives from the seed and the step.

    Attributes:
        method: Defines the model's initialization and loss.
        optimizer: Updates the trainable parameters.
        schedule: The optimizer's learning rate by step, for the metrics.
        seed: The seed of the initialization key and the per-step keys.
        use_remat: Whether the backward pass recomputes each block's activations.
        plan: The sharding plan. If None, `step` has no sharding constraints.
    """

    method: Method
    optimizer: optax.GradientTransformation
    schedule: optax.Schedule
    seed: int
    use_remat: bool = False
    plan: ShardingPlan | None = None

    def init(self, batch: PyTree) -> TrainState:
        """Returns the training state at step 0.

        Args:
            batch: An example batch, of shape [B, ...].
        """
        init_key, _ = self._split_seed()
        params, state = self.method.init(init_key, batch)
        trainable_params, _ = self._partition_trainable(params)
        return TrainState(
            jnp.zeros((), jnp.int32), params, state, self.optimizer.init(trainable_params)
        )

    def step(
        self, train_state: TrainState, batch: PyTree, microbatch_count: int = 1
    ) -> tuple[TrainState, dict[str, Array]]:
        """Applies one optimizer update.

        Args:
            train_state: The state before the update.
            batch: The global batch, of shape [B, ...].
            microbatch_count: The number of microbatches over which the gradient is accumulated.
                Batch statistics are computed per microbatch.

        Returns:
            The updated state, and scalar metrics by name.
        """
        trainable_params, merge_frozen_params = self._partition_trainable(train_state.params)

        def compute_gradients(state: ModelState, batch: PyTree, key: Array) -> tuple[PyTree, Aux]:
            def compute_loss(trainable_params: PyTree) -> tuple[Array, Aux]:
                with rematerialize_blocks() if self.use_remat else contextlib.nullcontext():
                    loss, aux = self._compute_loss(
                        merge_frozen_params(trainable_params), state, batch, key
                    )
                if jnp.ndim(loss):
                    raise InputError(
                        f"A method's loss must be a scalar, but has shape {loss.shape}. "
                        "Take its mean."
                    )
                metrics = {name: jnp.mean(x, dtype=jnp.float32) for name, x in aux.metrics.items()}
                return loss, aux._replace(metrics={"loss": loss, **metrics})

            with backend.assume_reverse_mode():
                return jax.grad(compute_loss, has_aux=True)(trainable_params)

        _, training_key = self._split_seed()
        key = jax.random.fold_in(training_key, train_state.step)
        if microbatch_count == 1:
            grads, aux = compute_gradients(train_state.model_state, batch, key)
        else:
            grads, aux = _accumulate_gradients(
                compute_gradients,
                trainable_params,
                train_state.model_state,
                batch,
                key,
                microbatch_count=microbatch_count,
                plan=self.plan,
            )

        updates, optimizer_state = self.optimizer.update(
            grads, train_state.optimizer_state, trainable_params
        )
        params = merge_frozen_params(optax.apply_updates(trainable_params, updates))
        state = aux.state
        if self.method.update:
            params, state = self.method.update(params, state, aux.extras)
        metrics = {
            **aux.metrics,
            "gradient_norm": optax.tree.norm(grads),
            "learning_rate": jnp.asarray(self.schedule(train_state.step)),
        }
        return TrainState(train_state.step + 1, params, state, optimizer_state), metrics

    def _compute_loss(
        self, params: Params, state: ModelState, batch: PyTree, key: Array
    ) -> tuple[Array, Aux]:
        """Calls the method's loss on gathered weights, and returns its state sharded."""
        if self.plan is None or self.plan.mode == "replicated":
            return self.method.loss(params, state, batch, key)
        gathered_params, gathered_state = self.plan.all_gather((params, state))
        gathered_arrays = jax.tree.leaves(gathered_state)
        shards_by_id = dict(zip(map(id, gathered_arrays), jax.tree.leaves(state), strict=True))
        loss, aux = self.method.loss(gathered_params, gathered_state, batch, key)
        # Reuses the shards of an unchanged array, such as a teacher, to free its gathered copy.
        next_state = jax.tree.map(lambda x: shards_by_id.get(id(x), x), aux.state)
        return loss, aux._replace(state=self.plan.constrain_to_shards(next_state))

    def _split_seed(self) -> tuple[Array, Array]:
        """Returns the PRNG keys for initialization and for training."""
        keys = jax.random.split(jax.random.key(self.seed))
        return keys[0], keys[1]

    def _partition_trainable(self, params: Params) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
        return partition_tree(
            params, self.method.trainable(params) if self.method.trainable else True
        )


def _accumulate_gradients(
    compute_gradients: Callable[[ModelState, PyTree, Array], tuple[PyTree, Aux]],
    params: Params,
    state: ModelState,
    batch: PyTree,
    key: Array,
    *,
    microbatch_count: int,
    plan: ShardingPlan | None,
) -> tuple[PyTree, Aux]:
    """Returns the mean gradient over `microbatch_count` microbatches.

    Each microbatch takes rows with a stride of `microbatch_count`, so no row moves between devices.
    """

    def add_microbatch(
        carry: tuple[PyTree, ModelState], inputs: tuple[PyTree, Array]
    ) -> tuple[tuple[PyTree, ModelState], PyTree]:
        mean_grads, state = carry
        microbatch, microbatch_key = inputs
        if plan:
            microbatch = lax.with_sharding_constraint(microbatch, plan.batch_sharding)
        grads, aux = compute_gradients(state, microbatch, microbatch_key)
        mean_grads = optax.tree.add_scale(mean_grads, 1 / microbatch_count, grads)
        if plan:
            mean_grads = plan.constrain_to_shards(mean_grads)
        return (mean_grads, aux.state), (aux.metrics, aux.extras)

    microbatches = jax.tree.map(
        lambda x: x.reshape(-1, microbatch_count, *x.shape[1:]).swapaxes(0, 1), batch
    )
    initial_carry = optax.tree.zeros_like(params), state
    (grads, state), (metrics, extras) = lax.scan(
        add_microbatch, initial_carry, (microbatches, jax.random.split(key, microbatch_count))
    )
    extras = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), extras)
    return grads, Aux(state, jax.tree.map(jnp.mean, metrics), extras)
