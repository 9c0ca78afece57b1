"""Tests for DSM, the baseline pretraining methods and custom methods."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vidjax
from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.loader import training_batches
from tests.helpers.recipes import make_shallow_config, read_latest_weights, read_logged_metric
from vidjax.methods.dsm import make_triplet_views
from vidjax.methods.momentum import MomentumContrast

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
CUSTOM_RECIPE = '''\
"""Pretrains by classifying whether a clip's rows and columns were swapped."""

import jax.numpy as jnp

import vidjax
from vidjax.methods import video


def make_method(config, data):
    network = video.make_network(config, swapped=vidjax.HeadSpec(2))

    def loss(params, state, batch, key):
        views, _ = video.random_views(config, batch, key)
        views = jnp.concatenate([views, views.swapaxes(3, 4)], axis=1)
        outputs, state = video.training_outputs(network, params, state, views, key)
        value = vidjax.losses.classification_loss(outputs["swapped"], jnp.arange(2)).mean()
        return value, vidjax.Aux(state)

    return video.pretraining(config, data, network, sample=video.clip_sampler(network), loss=loss)


def get_config(variants=""):
    config = vidjax.base_config()
    config.method = make_method
    return vidjax.apply_variants(config, variants, small=vidjax.small_size)
'''


def train_shallow_model(recipe, videos, workdir, **overrides):
    overrides = {"steps": 150, "batch_size": 8, "model.width": 8, "eval.every": 0} | overrides
    config = make_shallow_config(recipe, optimizer__learning_rate=0.01, **overrides)
    return vidjax.train(config, videos, workdir)


def test_custom_method_learns_when_defined_outside_package_in_under_40_lines(
    moving_videos, tmp_path
):
    assert len(CUSTOM_RECIPE.splitlines()) < 40
    (tmp_path / "swap.py").write_text(CUSTOM_RECIPE)
    run = train_shallow_model(
        tmp_path / "swap.py", moving_videos / "train" / "across", tmp_path / "run"
    )
    assert read_logged_metric(run.path, "loss")[150] < 0.3  # Chance is 0.69.
    (tmp_path / "swap.py").unlink()
    assert vidjax.evaluate(run, moving_videos)["recall_at_1"] > 0.55  # Chance is 0.33.


def test_speednet_learns_playback_speed(moving_videos, tmp_path):
    run = train_shallow_model("speednet", moving_videos / "train" / "across", tmp_path)
    assert vidjax.evaluate(run, moving_videos / "test" / "across")["ranking_accuracy"] > 0.9


def test_rotnet_learns_motion_direction(moving_videos, tmp_path):
    run = train_shallow_model("rotnet", moving_videos / "train" / "down", tmp_path)
    assert run.results["rotation_accuracy"] > 0.7


@pytest.mark.parametrize("recipe", ["moco", "simsiam", "dsm"])
def test_instance_discrimination_method_learns_without_collapse(recipe, moving_videos, tmp_path):
    weak_augmentation = {"augment.colour": 0.0, "augment.grey": 0.0, "input.modality": "rgb"}
    run = train_shallow_model(recipe, moving_videos, tmp_path, **weak_augmentation)
    assert read_logged_metric(run.path, "neighbour_accuracy")[150] > 0.3
    assert read_logged_metric(run.path, "embedding_spread")[150] > 0.5
    assert run.results["neighbour_accuracy"] > 0.25  # Chance is 1/12.
    if recipe != "simsiam":
        queued_indices = read_latest_weights(run)["state"]["queue"]["videos"]
        assert len(queued_indices) == 12
        assert queued_indices.min() >= 0


@pytest.fixture
def contrast():
    config = make_shallow_config("moco", contrast__dimensions=2, contrast__temperature=1.0)
    config.contrast.update(queue=3, momentum=0.75)
    return MomentumContrast.from_config(
        config, vidjax.DataInfo(classes=(), train_size=100, eval_size=0, labelled=False)
    )


def test_momentum_contrast_uses_other_videos_in_batch_and_queue_as_negatives(contrast):
    queue = {"keys": jnp.array([[-1.0, 0], [1, 0], [0, 0]]), "videos": jnp.array([5, 7, -1])}
    vectors = jnp.eye(2)
    video_indices = jnp.array([7, 8])
    e = np.e
    state = {"queue": queue}
    loss, metrics = contrast.compute_loss(state, vectors, vectors, video_indices)
    assert loss == pytest.approx(-np.log([e / (e + 1 + 1 / e), e / (e + 3)]).mean())
    assert metrics["neighbour_accuracy"].all()
    loss, _ = contrast.compute_loss(state, vectors, vectors, video_indices, hard_negatives=vectors)
    assert loss == pytest.approx(-np.log([e / (2 * e + 1 + 1 / e), e / (2 * e + 3)]).mean())


def test_momentum_contrast_update_moves_teacher_and_drops_oldest_keys(contrast):
    state = {"teacher": {"w": 0.0}, "queue": {"videos": jnp.array([1, 2, 3])}}
    params, state = contrast.update_state({"w": 8.0}, state, {"videos": jnp.array([4, 5])})
    assert (params["w"], state["teacher"]["w"]) == (8, 2)
    assert state["queue"]["videos"].tolist() == [4, 5, 1]


def make_dsm_inputs(videos, **overrides):
    """Returns a DSM config without random augmentation, its method and one batch."""
    config = make_shallow_config("dsm")
    config.augment.update(min_area=1, max_aspect=1, colour=0, flip=0, grey=0)
    config.dsm.update(overrides)
    dataset = open_dataset(videos / "train" / "across", 20)
    method = config.method(config, dataset.info)
    batch = next(training_batches(dataset.train, method.sample, batch_size=4, steps=range(1)))
    return config, method, batch


@pytest.mark.parametrize("augmentation", ["warp", "shift", "flow"])
def test_dsm_augmentation_changes_only_its_target_view(moving_videos, augmentation):
    overrides = {name: name == augmentation for name in ("warp", "shift", "flow")}
    config, _, batch = make_dsm_inputs(moving_videos, **overrides)
    anchors, *other_views = jax.jit(lambda batch: make_triplet_views(config, batch, KEY))(batch)
    is_changed = [
        bool(np.abs(view - anchors).max((1, 2, 3, 4)).min() > 0.02) for view in other_views
    ]
    assert is_changed == ([True] if augmentation == "warp" else [False, True])


@pytest.mark.parametrize(
    ("loss_type", "expected_terms"),
    [("triplet", ["triplet_loss"]), ("sum", ["contrastive_loss", "triplet_loss"])],
)
def test_dsm_loss_is_sum_of_configured_terms(moving_videos, loss_type, expected_terms):
    _, method, batch = make_dsm_inputs(moving_videos, loss=loss_type, flow=False)
    loss, aux = jax.jit(lambda batch: method.loss(*method.init(KEY, batch), batch, KEY))(batch)
    assert sorted(name for name in aux.metrics if name.endswith("_loss")) == expected_terms
    assert loss == pytest.approx(sum(float(aux.metrics[name]) for name in expected_terms))
    assert ("teacher" in aux.state) == (loss_type == "sum")
