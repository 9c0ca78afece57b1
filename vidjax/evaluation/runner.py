"""Runs evaluators over a dataset."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from data_pipelines.common.logging import make_progress_bar
from data_pipelines.common.parameter_names import format_config_key
from data_pipelines.common.types import HostBatch
from data_pipelines.datasets.dataset import Dataset
from data_pipelines.loader import Workers, evaluation_batches
from data_pipelines.splits.holdout import warn_about_shared_scenes
from vidjax import distributed
from vidjax.configuration import Config
from vidjax.distributed import devices
from vidjax.distributed.transfer import gather_to_process
from vidjax.inference.batching import group_indices, map_examples
from vidjax.interfaces.evaluator import Evaluator, HostEvaluator, Table
from vidjax.numerics.types import AnyArray, Batch, ModelState, Params, PyTree, ScalarMetrics
from vidjax.runtime import backend, exit_status

_PROGRESS_BAR_DELAY_SECONDS = 2
_BATCH_SIZE_DIVISOR = 4
"""The training batch size divided by the default evaluation batch size.

Evaluation reads several times as many clips per video as training, but stores no activations.
"""

_IndicesBySplit = dict[str, Sequence[int]]


class EvaluationResults(NamedTuple):
    """The results of an evaluation.

    Attributes:
        metrics: Scalar metrics and protocol parameters by name.
        tables: Tabular results by name, such as the confusion matrix.
    """

    metrics: dict[str, Any]
    tables: dict[str, Table]


class EvaluationRunner:
    """Runs evaluators on one dataset, and reuses their compiled functions across calls.

    Each process reads its shard of every batch. The metrics cover all shards.
    """

    def __init__(
        self, evaluators: Sequence[Evaluator | HostEvaluator], dataset: Dataset, config: Config
    ) -> None:
        """Selects the evaluators that apply. All processes must construct the runner.

        Args:
            evaluators: The candidates. Those that read an empty split are skipped, as are the
                "thorough" ones unless `config.eval.thorough` is set.
            dataset: The training and evaluation splits.
            config: The run's config.
        """
        self._sources = {"train": dataset.train, "eval": dataset.eval}
        self._device_evaluators = [
            evaluator
            for evaluator in evaluators
            if isinstance(evaluator, Evaluator)
            and all(len(self._sources[split]) for split in evaluator.splits)
            and (config.eval.thorough or evaluator.when != "thorough")
        ]
        self._host_evaluators = [
            evaluator
            for evaluator in evaluators
            if isinstance(evaluator, HostEvaluator) and len(dataset.eval)
        ]
        self._jitted_functions = {
            evaluator.apply: backend.jit(
                functools.partial(_apply_with_gathered_weights, evaluator.apply),
                out_shardings=devices.get_replicated_sharding(all_hosts=True),
            )
            for evaluator in self._device_evaluators
        }
        self._workers = Workers(config.loader.threads)
        self._config = config
        if distributed.get_process_count() > 1:
            distributed.barrier()
            devices.warm_up_collectives()
        devices.check_batch_size_divisible("eval.batch_size", config.eval.batch_size or 0)
        self._protocol = {"eval_videos": len(dataset.eval), "eval_split": dataset.eval_split}
        if shared_count := dataset.count_shared_scene_videos():
            self._protocol["eval_videos_sharing_scene"] = shared_count
            warn_about_shared_scenes(shared_count, len(dataset.eval), dataset.eval_split)
        for evaluator in self._device_evaluators:
            self._protocol.update(evaluator.protocol)
        for host_evaluator in self._host_evaluators:
            self._protocol.update(host_evaluator.protocol)

    @property
    def is_empty(self) -> bool:
        """Whether no evaluator applies to the dataset."""
        return not self._device_evaluators and not self._host_evaluators

    def evaluate_all(self, params: Params, state: ModelState) -> EvaluationResults:
        """Evaluates every video of the evaluation split exactly once.

        Args:
            params: The model's parameters.
            state: The model's state.

        Returns:
            The metrics, together with the parameters of their protocols, and the tables.
        """
        metrics, tables = self._evaluate(params, state, max_videos=None)
        return EvaluationResults(metrics | self._protocol, tables)

    def evaluate_subset(self, params: Params, state: ModelState, max_videos: int) -> ScalarMetrics:
        """Computes the periodic metrics of training, on the same sample of videos in every call.

        Args:
            params: The model's parameters.
            state: The model's state.
            max_videos: The maximum number of videos per split.
        """
        return self._evaluate(params, state, max_videos).metrics

    def count_flops(
        self, params: Params, state: ModelState, max_videos: int | None = None
    ) -> float:
        """Returns XLA's estimate of an evaluation's FLOPs, without compiling.

        Args:
            params: The model's parameters.
            state: The model's state.
            max_videos: The argument of `evaluate_subset`, or None to count `evaluate_all`.
        """
        total_flops = 0.0
        for evaluator, indices_by_split in self._make_plan(max_videos):
            source = self._sources[evaluator.splits[0]]
            (batch,) = evaluation_batches(
                source, evaluator.sample, indices=[0], batch_size=1, workers=Workers(1)
            )
            lowered = self._jitted_functions[evaluator.apply].lower(params, state, batch)
            cost = lowered.cost_analysis() or {}
            (first_crop_count,) = _group_by_crop_count(evaluator, source, [0])
            total_crop_count = sum(
                crop_count * len(group)
                for split, indices in indices_by_split.items()
                for crop_count, group in _group_by_crop_count(
                    evaluator, self._sources[split], indices
                ).items()
            )
            total_flops += cost.get("flops", 0.0) * total_crop_count / first_crop_count
        return total_flops

    def _make_plan(self, max_videos: int | None) -> list[tuple[Evaluator, _IndicesBySplit]]:
        """Returns the device evaluators to run, each with the video indices that it reads."""

        def select_indices(evaluator: Evaluator, split: str) -> Sequence[int]:
            max_count = max_videos or (evaluator.most_train if split == "train" else None)
            return _subsample_indices(len(self._sources[split]), max_count)

        return [
            (evaluator, {split: select_indices(evaluator, split) for split in evaluator.splits})
            for evaluator in self._device_evaluators
            if max_videos is None or evaluator.when == "always"
        ]

    def _evaluate(
        self, params: Params, state: ModelState, max_videos: int | None
    ) -> EvaluationResults:
        memory_advice = (
            f"Set {format_config_key('eval.batch_size', jax.device_count())}, or use fewer clips "
            "and crops."
        )
        if max_videos is not None and not backend.get_backend().is_cpu:
            memory_advice += (
                f" {format_config_key('loader.cache', 'off')} frees the training set's device "
                "memory."
            )
        with exit_status.translate_out_of_memory("evaluating", memory_advice):
            results = self._run_device_evaluators(params, state, max_videos)
            results |= self._run_host_evaluators(params, state, max_videos)
        tables = {name: value for name, value in results.items() if isinstance(value, Table)}
        metrics = {name: value for name, value in results.items() if name not in tables}
        return EvaluationResults(metrics, tables)

    def _run_device_evaluators(
        self, params: Params, state: ModelState, max_videos: int | None
    ) -> dict[str, Any]:
        plan = self._make_plan(max_videos)
        results: dict[str, Any] = {}
        weights = jax.tree.map(_put_on_all_hosts, (params, state)) if plan else ()
        video_count = sum(_count_videos(indices_by_split) for _, indices_by_split in plan)
        with make_progress_bar(
            "Evaluating",
            video_count,
            "video",
            leave=max_videos is None and video_count > 0,
            delay=_PROGRESS_BAR_DELAY_SECONDS,
        ) as progress_bar:
            for evaluator, indices_by_split in plan:
                reducer = evaluator.reducer()
                while True:
                    for split, indices in indices_by_split.items():
                        for outputs in self._iter_outputs(evaluator, weights, split, indices):
                            reducer.add(split, outputs)
                            progress_bar.update(len(jax.tree.leaves(outputs)[0]))
                    if not (
                        hasattr(reducer, "wants_another_pass") and reducer.wants_another_pass()
                    ):
                        break
                    progress_bar.total = (progress_bar.total or 0) + _count_videos(indices_by_split)
                results |= reducer.result()
        return results

    def _iter_outputs(
        self, evaluator: Evaluator, weights: Sequence[PyTree], split: str, indices: Sequence[int]
    ) -> Iterator[HostBatch]:
        source = self._sources[split]
        apply_to_batch = functools.partial(self._jitted_functions[evaluator.apply], *weights)
        for crop_count, group in _group_by_crop_count(evaluator, source, indices).items():
            yield from map_examples(
                apply_to_batch,
                source,
                evaluator.sample,
                group,
                self._get_batch_size(evaluator, crop_count),
                self._workers,
                is_multi_host=True,
            )

    def _run_host_evaluators(
        self, params: Params, state: ModelState, max_videos: int | None
    ) -> dict[str, Any]:
        """Runs the host evaluators on the primary process. Other processes return no metrics."""
        results: dict[str, Any] = {}
        eval_source: Any = self._sources["eval"]
        if self._host_evaluators:
            params, state = gather_to_process((params, state))
        if distributed.is_primary_process():
            for evaluator in self._host_evaluators:
                indices = _subsample_indices(len(eval_source), max_videos or evaluator.most)
                results |= evaluator.score(params, state, eval_source.take(np.array(indices)))
        distributed.barrier()
        return results

    def _get_batch_size(self, evaluator: Evaluator, crop_count: int) -> int:
        """Returns `config.eval.batch_size`, or a default derived from the training batch size."""
        device_count = jax.device_count()
        videos_per_device = min(
            max(self._config.batch_size // device_count // _BATCH_SIZE_DIVISOR, 1),
            backend.get_backend().max_eval_videos_per_device,
        )
        videos_per_device = max(videos_per_device // crop_count, 1)
        default_batch_size = device_count * (evaluator.examples_a_device or videos_per_device)
        return self._config.eval.batch_size or default_batch_size


def _group_by_crop_count(
    evaluator: Evaluator, source: object, indices: Sequence[int]
) -> Mapping[int, Sequence[int]]:
    if evaluator.count_crops is None:
        return {1: indices}
    return group_indices(indices, functools.partial(evaluator.count_crops, source))


def _count_videos(indices_by_split: _IndicesBySplit) -> int:
    return sum(len(indices) for indices in indices_by_split.values())


def _put_on_all_hosts(array: AnyArray) -> jax.Array:
    """Replicates a loaded model's array. The trainer's global arrays keep their sharding."""
    if isinstance(array, jax.Array) and array.sharding.num_devices == jax.device_count() > 1:
        return array
    return devices.replicate(array, all_hosts=True)


def _apply_with_gathered_weights(
    apply: Callable[[Params, ModelState, Batch], PyTree],
    params: Params,
    state: ModelState,
    batch: Batch,
) -> PyTree:
    """Gathers the weights that `apply` uses, so that its activations stay sharded by example."""
    if jax.device_count() > 1:
        replicated = devices.get_replicated_sharding(all_hosts=True)
        params, state = jax.lax.with_sharding_constraint((params, state), replicated)
    return apply(params, state, batch)


def _subsample_indices(total_count: int, max_count: int | None) -> Sequence[int]:
    """Returns a sorted, deterministic sample of at most `max_count` indices."""
    if max_count is None or total_count <= max_count:
        return range(total_count)
    return sorted(np.random.default_rng(0).choice(total_count, max_count, replace=False).tolist())
