"""The `Method` type, whose functions tell the trainer what to train."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from jax import Array

from data_pipelines.loader import BatchSampler, bind_sampler_keywords
from vidjax.interfaces.evaluator import Evaluator, HostEvaluator
from vidjax.models import ModelSpec
from vidjax.numerics.types import ArrayTree, ModelState, Params, PyTree


class Aux(NamedTuple):
    """The auxiliary outputs of `Method.loss`.

    Attributes:
        state: The updated non-trainable state, such as BatchNorm statistics or a momentum encoder.
        metrics: Scalars to log, by name.
        extras: A pytree of arrays of shape [B, ...] to pass to `Method.update`.
    """

    state: ModelState
    metrics: Mapping[str, Array] = MappingProxyType({})
    extras: PyTree = None


@dataclasses.dataclass(frozen=True)
class Method:
    """A training method, as a set of functions. `params` and `state` are nested dicts of arrays.

    Attributes:
        model: The spec from which `vidjax.load` rebuilds the model.
        sample: Maps `(source, index, rng)` to one example: a pytree of arrays of fixed shapes. It
            runs on the host.
        init: Maps `(key, batch)` to the initial `(params, state)`. The encoder's parameters belong
            at `params["backbone"]`.
        loss: Maps `(params, state, batch, key)` to the batch's scalar mean loss and an `Aux`. It
            also applies any augmentation.
        update: Maps `(params, state, extras)` to `(params, state)` after each optimizer step.
        trainable: Maps `params` to a tree of booleans, for leaves or whole subtrees. Parameters
            that are marked False get no gradient, weight decay or optimizer state.
        setup: Maps the training source to named arrays, once per run, on the host. The arrays are
            stored, and passed to `sample`, `init` and `start` as the keyword argument `assets`.
        start: Maps `(params, state)` to the values to start from, such as published weights. It
            runs on the host before the first step, unless `vidjax.train` is given `init`.
        finish: Maps `(params, state, source)` to named arrays to store with the run. It runs on the
            host after training.
        evaluators: The protocols that evaluate the model.
        uses_labels: Whether training reads labels. If so, its training videos are never accepted
            for evaluation.
        views: The name of each clip per video that `loss` passes to its networks, in order. The
            report uses them as captions.
    """

    model: ModelSpec
    sample: Callable[..., PyTree] | BatchSampler
    init: Callable[..., tuple[Params, ModelState]]
    loss: Callable[[Params, ModelState, PyTree, Array], tuple[Array, Aux]]
    update: Callable[[Params, ModelState, PyTree], tuple[Params, ModelState]] | None = None
    trainable: Callable[[Params], PyTree] | None = None
    setup: Callable[[Any], ArrayTree] | None = None
    start: Callable[..., tuple[Params, ModelState]] | None = None
    finish: Callable[[Params, ModelState, Any], ArrayTree] | None = None
    evaluators: Sequence[Evaluator | HostEvaluator] = ()
    uses_labels: bool = True
    views: Sequence[str] = ()

    def with_assets(self, assets: ArrayTree) -> "Method":
        """Returns a copy whose `sample`, `init` and `start` have `assets` bound as a keyword.

        Args:
            assets: The result of `setup`.
        """
        return dataclasses.replace(
            self,
            sample=bind_sampler_keywords(self.sample, assets=assets),
            init=functools.partial(self.init, assets=assets),
            start=self.start and functools.partial(self.start, assets=assets),
        )
