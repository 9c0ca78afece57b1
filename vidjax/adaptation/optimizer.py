"""The optimizer and helpers of the gradient-based adaptation methods."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from vidjax.configuration import Config
from vidjax.numerics.trees import partition_tree
from vidjax.numerics.types import Params, PyTree

_SGD_MOMENTUM = 0.9
_SGD_WEIGHT_DECAY = 5e-4


class PartialOptimizer:
    """An optimizer over a subset of the parameters, which skips non-finite steps."""

    def __init__(self, config: Config, train_head: bool = True) -> None:
        """Initializes the optimizer.

        Args:
            config: An adaptation config. Uses `optimizer`, `learning_rate` and `trains`.
            train_head: If False, only the backbone's parameters are trainable.
        """
        self._train_only_norms = config.trains == "norms"
        self._train_head = train_head
        self._optimizer = optax.adam(config.learning_rate)
        if config.optimizer == "sgd":
            self._optimizer = optax.chain(
                optax.add_decayed_weights(_SGD_WEIGHT_DECAY),
                optax.sgd(config.learning_rate, _SGD_MOMENTUM),
            )

    def init(self, params: Params) -> optax.OptState:
        """Returns the initial optimizer state.

        Args:
            params: All of the model's parameters.
        """
        trainable, _ = self._partition(params)
        return self._optimizer.init(trainable)

    def step(
        self,
        compute_loss: Callable[[Params], tuple[Array, PyTree]],
        params: Params,
        optimizer_state: optax.OptState,
        aux: PyTree,
    ) -> tuple[Params, PyTree, PyTree]:
        """Takes one gradient step.

        Args:
            compute_loss: Maps parameters to a scalar loss and a new `aux`.
            params: All of the model's parameters.
            optimizer_state: The current optimizer state.
            aux: The current auxiliary state.

        Returns:
            The new `params`, `optimizer_state` and `aux`. All three are unchanged if the gradient
            or the new `aux` is not finite.
        """
        trainable, merge = self._partition(params)
        grads, new_aux = jax.grad(lambda tree: compute_loss(merge(tree)), has_aux=True)(trainable)
        updates, new_optimizer_state = self._optimizer.update(grads, optimizer_state, trainable)
        new_params = merge(optax.apply_updates(trainable, updates))
        return select_if_finite(
            (grads, new_aux),
            (new_params, new_optimizer_state, new_aux),
            (params, optimizer_state, aux),
        )

    def _partition(self, params: Params) -> tuple[Params, Callable[[Params], Params]]:
        """Returns the trainable parameters, and a function that merges them with the rest."""
        flat_params = flatten_dict(params)

        def is_trainable(path: tuple[str, ...]) -> bool:
            is_norm = (*path[:-1], "scale") in flat_params
            is_backbone = path[0] == "backbone"
            return (is_norm or not self._train_only_norms) and (self._train_head or is_backbone)

        mask = unflatten_dict({path: is_trainable(path) for path in flat_params})
        return partition_tree(params, mask)


def select_if_finite(checked_tree: PyTree, new_tree: PyTree, old_tree: PyTree) -> PyTree:
    """Returns `new_tree` if the norm of `checked_tree` is finite, and otherwise `old_tree`.

    Args:
        checked_tree: The arrays to check.
        new_tree: The updated values.
        old_tree: The fallback, with the structure of `new_tree`.
    """
    return optax.tree.where(jnp.isfinite(optax.tree.norm(checked_tree)), new_tree, old_tree)


def entropy(probabilities: Array) -> Array:
    """Computes the entropy in nats, of shape [...].

    Args:
        probabilities: Distributions of shape [..., K].
    """
    return -(probabilities * jnp.log(probabilities + 1e-12)).sum(-1)
