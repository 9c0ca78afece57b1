"""Tests that the images and tables of a report's sections are correct."""

import functools
import itertools

import jax
import numpy as np
import pytest
from etils import epath

from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.loader import training_batches
from data_pipelines.storage import serialization
from tests.helpers.recipes import SHALLOW_BACKBONE, make_shallow_config
from vidjax.models import HeadSpec, InputSpec, ModelSpec, VideoNetwork
from vidjax.reporting.html import render_template
from vidjax.reporting.sections import classification, curves
from vidjax.reporting.sections.activation_maps import compute_layer_cam
from vidjax.reporting.sections.augmentations import make_views_section
from vidjax.reporting.sections.embeddings import compute_tsne


def make_zero_variables(init, *arguments):
    shapes = jax.eval_shape(init, jax.random.key(0), *arguments)
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


def test_views_section_shows_inputs_of_loss(moving_videos):
    config = make_shallow_config("rotnet", input__modality="diff")
    dataset = open_dataset(moving_videos, config.input.short_side)
    method = config.method(config, dataset.info)
    batch = next(training_batches(dataset.train, method.sample, 4, range(1), config.seed))
    section = make_views_section(
        config, method, dataset.train, *make_zero_variables(method.init, batch)
    )
    columns = dict(section["columns"])
    assert list(columns) == ["original", "0°", "90°", "180°", "270°"]
    assert np.array_equal(columns["original"], batch["frames"][:, 0])
    assert columns["0°"].shape == (4, 5, 16, 16, 3)
    assert np.array_equal(columns["90°"], np.rot90(columns["0°"], axes=(2, 3)))
    differences = np.diff(columns["0°"].astype(float), axis=1)
    assert np.abs(section["differences"][0] - (127.5 + 2 * differences).clip(0, 255)).max() <= 1


def test_layer_cam_highlights_region_of_requested_class():
    """The weights pass red and green through, and each class reads one of the two."""
    input_spec = InputSpec(2, 0.1, 32, 32, "rgb")
    network = VideoNetwork(
        ModelSpec(SHALLOW_BACKBONE, {"width": 2}, input_spec, {"classes": HeadSpec(2)}, ("r", "g"))
    )
    clips = np.zeros((2, 2, 32, 32, 3), np.float32)
    clips[:, :, 2:10, 2:10, 0] = clips[:, :, 20:28, 20:28, 1] = 1

    def set_identity_weights(path, x):
        if path[-1].key == "kernel":
            x[tuple(side // 2 for side in x.shape[:-2])][[0, 1], [0, 1]] = 1
        return x + (path[-1].key in ("scale", "var"))

    variables = jax.tree.map_with_path(
        set_identity_weights, make_zero_variables(network.init, clips)
    )
    compute_maps = jax.jit(functools.partial(compute_layer_cam, network))
    red, green = np.array(compute_maps(variables["params"], variables, clips, np.arange(2)))
    assert red.shape == (1, 8, 8)
    assert red.max() == green.max() == 1
    assert red[:, :3, :3].sum() == pytest.approx(red.sum())
    assert green[:, 5:7, 5:7].sum() == pytest.approx(green.sum())


def test_tsne_preserves_clusters_and_stays_finite_when_inputs_collapse():
    rng = np.random.default_rng(0)
    cluster_ids = np.arange(120) % 6
    positions = compute_tsne(
        rng.normal(size=(6, 64))[cluster_ids] + 0.7 * rng.normal(size=(120, 64))
    )
    distances = np.linalg.norm(positions[:, None] - positions, axis=2)
    assert (cluster_ids[distances.argsort(1)[:, :10]] == cluster_ids[:, None]).mean() > 0.98
    assert np.isfinite(compute_tsne(np.ones((5, 8)))).all()


def test_sections_stay_small_when_classes_and_steps_are_many(tmp_path):
    directory = epath.Path(tmp_path)
    names = [f"class {index}" for index in range(400)]
    counts = 9 * np.eye(400, dtype=int)
    counts[333, 17] = 5
    serialization.write_csv(
        directory / "confusion.csv",
        ["", *names],
        ([index, *x] for index, x in zip(names, counts, strict=True)),
    )
    serialization.write_csv(
        directory / "t.csv", "abc", ([name, 9, 1 - index / 400] for index, name in enumerate(names))
    )
    matrix = classification.read_confusion_matrix(directory, names)
    table = classification.read_per_class_table(directory / "t.csv")
    assert (
        matrix["counts"][matrix["names"].index("class 333")][matrix["names"].index("class 17")] == 5
    )
    assert table["rows"][0][0] == "class 399"
    assert len(render_template("run_classes", confusion=matrix, table=table)) < 20_000

    losses = itertools.cycle(["1.5", "0.5", "0.7"])
    lines = [
        f'{{"step": {index}, "loss": {next(losses)}, "$\\\\x": NaN}}\n' for index in range(20_000)
    ]
    (directory / "metrics.jsonl").write_text("".join(lines) + '{"step": 20000, "lo')
    assert len(render_template("run_curves", **curves.make_curves_section(directory, {}))) < 50_000
