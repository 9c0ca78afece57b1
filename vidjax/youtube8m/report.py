"""The report sections of a YouTube-8M model."""

import functools
from typing import cast

from etils import epath
from jax import Array

from data_pipelines.datasets.dataset import Dataset
from data_pipelines.youtube8m.ragged import PADDING_LABEL
from data_pipelines.youtube8m.source import FeatureSource
from vidjax.distributed import devices
from vidjax.inference.predictions import get_top_labels
from vidjax.numerics.types import PyTree
from vidjax.reporting.run_report import RunReport, TemplateValues
from vidjax.reporting.sections.classification import read_per_class_table
from vidjax.reporting.sections.sample_predictions import (
    MAX_SAMPLE_SIZE,
    PREDICTIONS_PER_EXAMPLE,
    SamplePredictions,
    SampleVideo,
    compute_example_outputs,
    sample_split_indices,
)
from vidjax.runtime import backend
from vidjax.youtube8m.batches import apply_network, get_examples_per_device, make_feature_sampler
from vidjax.youtube8m.model import FeatureModel

_SAMPLE_BATCH_COUNT = 6


def add_sections(report: RunReport) -> None:
    """Adds the per-category results and the sample predictions.

    Args:
        report: The report of a YouTube-8M run.
    """
    report.add_section("classes", _make_categories_section, report.run_directory.path)
    with report.record_failure("examples"):
        if isinstance(report.dataset.train, FeatureSource):
            report.add_sample_sections(_predict_sample(report.model, report.dataset))


def _make_categories_section(run_path: epath.Path) -> TemplateValues | None:
    table = read_per_class_table(run_path / "per_category.csv")
    return table and {"confusion": None, "table": table}


def _predict_sample(model: FeatureModel, dataset: Dataset) -> SamplePredictions:
    classes = model.spec.classes
    examples_per_device = get_examples_per_device(model.features)
    batch_size = examples_per_device * devices.get_mesh().size

    @functools.partial(backend.jit, out_shardings=devices.get_replicated_sharding())
    def compute_outputs(params: PyTree, state: PyTree, batch: PyTree) -> dict[str, Array]:
        outputs = apply_network(model.network, params, state, batch)
        targets = {name: batch[name] for name in ("labels", "rejected") if name in batch}
        return {name: outputs[name] for name in ("embedding", "probabilities")} | targets

    function = functools.partial(compute_outputs, model.params, model.state)
    sampler = make_feature_sampler(model.features)
    eval_source, train_source = cast(
        tuple[FeatureSource, FeatureSource], (dataset.eval, dataset.train)
    )
    indices_by_split = sample_split_indices(
        dataset, min(_SAMPLE_BATCH_COUNT * examples_per_device, MAX_SAMPLE_SIZE)
    )
    examples = []
    for source, indices in zip((eval_source, train_source), indices_by_split, strict=True):
        if not len(indices):
            continue
        rows = compute_example_outputs(function, source, sampler, indices, batch_size)
        for video_id, row in zip(source.get_ids(indices), rows, strict=True):
            top_class = row["probabilities"].argmax()
            if "rejected" in row:
                is_misclassified = top_class in row["rejected"]
            else:
                is_misclassified = top_class not in row["labels"]
            example = SampleVideo(
                id=video_id,
                labels=tuple(classes[index] for index in row["labels"] if index != PADDING_LABEL),
                is_held_out=source is eval_source,
                embedding=row["embedding"],
                predictions=get_top_labels(row["probabilities"], classes, PREDICTIONS_PER_EXAMPLE),
                is_misclassified=is_misclassified,
            )
            examples.append(example)
    note = (
        ""
        if train_source.rejected is None
        else "Only a class with a negative rating counts as an error."
    )
    return SamplePredictions(examples, note)
